"""Copying, moving and syncing, between any two schemes."""
