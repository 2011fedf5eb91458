"""Many runs of one task: seeds, trials of settings, and baselines."""
