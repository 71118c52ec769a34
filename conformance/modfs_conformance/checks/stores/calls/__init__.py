"""Each family of calls, by itself."""
