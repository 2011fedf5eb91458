"""What users put into their own Stable-Baselines3 scripts."""
