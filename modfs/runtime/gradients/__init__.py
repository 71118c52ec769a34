"""Reverse-mode gradients, and a check of them."""
