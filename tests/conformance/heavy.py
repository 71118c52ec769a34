"""The areas that take longest. `make test` runs them once, and `make test-large` everywhere."""

HEAVY_AREAS = (
    "descriptors",
    "failures",
    "freshness",
    "kills",
    "leaks",
    "litter",
    "mounts",
    "overtaking",
    "pages",
    "races",
    "sizes",
    "wear",
)
LIGHT = f"not ({' or '.join(HEAVY_AREAS)})"
"""A `-k` expression for all the others."""
