"""fsspec's stores in modfs."""
