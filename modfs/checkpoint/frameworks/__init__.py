"""What checkpoints know of each library's arrays and objects."""
