"""What is stored, apart from any library and from who writes or reads it."""
