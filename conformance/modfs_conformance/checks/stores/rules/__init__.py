"""What holds for all calls, and between them."""
