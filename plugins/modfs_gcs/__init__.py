"""Google Cloud Storage, as `gs://bucket/name`."""

from __future__ import annotations

from collections.abc import Mapping

import modfs
from modfs.abi import FileSystem

__all__ = ["modfs_filesystems"]


@modfs.hookimpl
def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
    # Imported here so that the local server, a subpackage, runs without the client's libraries.
    from modfs_gcs.filesystem import GCSFileSystem

    return {"gs": GCSFileSystem}
