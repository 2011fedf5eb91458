"""The training loop, and what it does between steps."""
