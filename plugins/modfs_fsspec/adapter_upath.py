"""Where stored pickles of a `UPath` look for its class."""

from modfs_fsspec.adapter.upath import ModfsPath

__all__ = ["ModfsPath"]
