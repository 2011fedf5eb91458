"""Driving one real env, by a policy or from the keyboard."""
