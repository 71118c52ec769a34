"""From any source to a folder that `from_pretrained` reads."""
