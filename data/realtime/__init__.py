"""Keeping one real env safe: its clock, its limits and its neutral action."""
