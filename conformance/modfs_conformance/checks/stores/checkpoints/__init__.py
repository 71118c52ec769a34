"""Checkpoints on the store."""
