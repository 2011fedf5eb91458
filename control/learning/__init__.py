"""Stable-Baselines3 algorithms with fast updates, and the loop that trains them."""
