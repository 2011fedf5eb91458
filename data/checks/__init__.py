"""Trying an env, and naming its faults."""
