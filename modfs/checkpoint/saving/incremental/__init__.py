"""Saving only what has changed. A piece is *still* if it is as the newest good step has it."""
