"""One store, shared by threads and by processes."""
