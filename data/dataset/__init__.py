"""Datasets on disk: recording, writing and reading them."""
