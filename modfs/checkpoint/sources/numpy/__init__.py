"""NumPy's own files: `.npy`, and the zip archives of them that are called `.npz`."""
