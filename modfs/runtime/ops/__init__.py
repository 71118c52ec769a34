"""The rows of the op table, and the functions by which users call them."""
