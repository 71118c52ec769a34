"""Probes: what the suite cannot do to a store through its plugin, and an author can."""
