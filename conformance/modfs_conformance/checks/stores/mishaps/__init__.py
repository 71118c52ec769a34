"""A store in trouble: failing calls, power cuts, leaks and litter."""
