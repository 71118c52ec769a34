"""What a library implements to have its arrays and processes take part in a checkpoint."""
