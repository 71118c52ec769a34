"""modfs in fsspec."""

from modfs_fsspec.adapter.filesystem import (
    Adapter,
    FileAdapter,
    GSAdapter,
    MemoryAdapter,
    _rebuild,
    register,
)

__all__ = ["register"]

# Pickles, fsspec's JSON and entry points look for them here, wherever they are defined.
for _stored in Adapter, FileAdapter, GSAdapter, MemoryAdapter, _rebuild:
    _stored.__module__ = __name__
