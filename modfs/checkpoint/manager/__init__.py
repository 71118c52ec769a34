"""A run: one checkpoint for each step, with the rules for keeping, deleting and resuming."""
