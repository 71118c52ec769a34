"""Orbax's checkpoints, read without Orbax or JAX."""
