"""`file://` and plain paths: the local filesystem."""

from __future__ import annotations

from collections.abc import Mapping

import modfs
from modfs.abi import FileSystem
from modfs_posix.files import is_staging
from modfs_posix.filesystem import PosixFileSystem
from modfs_posix.system import file_stat

__all__ = ["PosixFileSystem", "file_stat", "is_staging", "modfs_filesystems"]


@modfs.hookimpl
def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
    """Offer `file://` to modfs, which calls this hook when it loads the plugin."""
    return {"file": PosixFileSystem}
