"""`file://` and plain paths: the local filesystem."""

from __future__ import annotations

from collections.abc import Mapping

import modfs
from modfs.abi import FileSystem
from modfs_posix.filesystem import PosixFileSystem

__all__ = ["PosixFileSystem", "modfs_filesystems"]


@modfs.hookimpl
def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
    return {"file": PosixFileSystem}
