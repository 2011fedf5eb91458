"""Environments: recipes, the worker pool and checks."""
