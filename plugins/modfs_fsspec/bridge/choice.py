"""Which class serves a back end."""

from __future__ import annotations

import pkgutil
from typing import Any

from modfs_fsspec.bridge.backend import class_for
from modfs_fsspec.bridge.filesystem import Bridge

# By exact class: what is true of a back end need not be true of one derived from it.
_SPECIALISTS = {
    "fsspec.implementations.http.HTTPFileSystem": "modfs_fsspec.bridge.web:WebBridge",
    "fsspec.implementations.local.LocalFileSystem": "modfs_fsspec.bridge.local:LocalBridge",
    "fsspec.implementations.memory.MemoryFileSystem": "modfs_fsspec.bridge.memory:MemoryBridge",
    "s3fs.core.S3FileSystem": "modfs_fsspec.bridge.s3:S3Bridge",
}


class ChosenBridge(Bridge):
    """The class that modfs is given. Calling it makes the back end's specialist, or a `Bridge`."""

    def __new__(cls, scheme: str, authority: str, options: Any) -> Any:
        backend = class_for(scheme)
        name = _SPECIALISTS.get(f"{backend.__module__}.{backend.__name__}")
        return (pkgutil.resolve_name(name) if name else Bridge)(scheme, authority, options)
