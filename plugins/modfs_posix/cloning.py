"""A second name for a file's blocks: a reflink where the mount has those, or else a hard link."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import sys
from contextlib import suppress

from modfs.errors import Unimplemented
from modfs_posix import ancestors, system, versions
from modfs_posix.files import is_stream, staging_beside

_FICLONE = 0x40049409


def clone(fd: int, source_path: str, path: str, old: os.stat_result | None) -> None:
    """Durably put the open file at `path`, where `old` is, sharing its blocks."""
    if not stat.S_ISREG(os.fstat(fd).st_mode) or (old is not None and is_stream(old)):
        raise Unimplemented("a device or a pipe cannot be cloned, nor replaced by a clone")
    staging = staging_beside(path)
    try:
        if not _reflink(fd, staging):
            _link(os.path.realpath(source_path), staging)
        system.sync_path(staging)
        ancestors.sync_way_to(os.path.dirname(path))
        os.rename(staging, path)
    finally:
        # A rename between two links to one file succeeds, and leaves both.
        with suppress(FileNotFoundError):
            os.unlink(staging)
    system.sync_path(os.path.dirname(path))


def _reflink(source: int, path: str) -> bool:
    """Unlike a link, this has its own date, and stays as it is if the source is changed."""
    if sys.platform != "linux":
        return False
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        fcntl.ioctl(fd, _FICLONE, source)
        versions.stamp(fd)
    except OSError:
        os.unlink(path)
        return False
    finally:
        os.close(fd)
    return True


def _link(source_path: str, path: str) -> None:
    try:
        os.link(source_path, path)
    except OSError as error:
        if error.errno not in (*system.NO_HARD_LINKS, errno.EXDEV):
            raise
        raise Unimplemented(f"the file cannot be linked here ({error.strerror})") from error
