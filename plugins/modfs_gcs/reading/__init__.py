"""Reading an object."""
