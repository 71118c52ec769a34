"""The JSON and XML APIs, which turn requests into operations on the store."""
