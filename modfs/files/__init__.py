"""The calls that users make. They are exported from `modfs` itself."""
