"""What the readers share whose tensors must be inflated, reordered or dequantized on the way."""
