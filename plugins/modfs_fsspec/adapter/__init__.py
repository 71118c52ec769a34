"""modfs in fsspec."""

# Stored pickles look for `_rebuild` here, and installed entry points for the classes.
from modfs_fsspec.adapter.filesystem import (  # noqa: F401
    Adapter,
    FileAdapter,
    GSAdapter,
    MemoryAdapter,
    _rebuild,
    register,
)

__all__ = ["register"]
