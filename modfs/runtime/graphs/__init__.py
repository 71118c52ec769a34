"""Ops that are recorded to be run later: graphs, functions, sessions and XLA."""
