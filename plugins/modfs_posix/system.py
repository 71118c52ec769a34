"""System calls, in the forms that the plugin needs."""

from __future__ import annotations

import errno
import functools
import os
import stat
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from modfs.abi import FileStat
from modfs.errors import Error, InvalidArgument, PermissionDenied, Unimplemented, from_os_error

# Linux moves under 2 GiB in one call, and macOS refuses more.
MAX_TRANSFER = 1 << 30
NO_HARD_LINKS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK

# Twice as fast as calling a named tuple's class, which matters beside cheap system calls.
new_tuple = tuple.__new__

_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_SYNC_FILE_RANGE_WRITE = 2


class translated:
    """Turns what a system call raises in a `with` block into the modfs error for `uri`."""

    __slots__ = ("_uri",)

    def __init__(self, uri: str) -> None:
        self._uri = uri

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, OSError) and not isinstance(error, Error):
            raise from_os_error(error, self._uri) from error
        if isinstance(error, UnicodeEncodeError):
            raise InvalidArgument(f"the name cannot be encoded: {error}", self._uri) from error


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def file_stat(result: os.stat_result) -> FileStat:
    """Describe a local file, with the version and the identity that `file://` gives it.

    Args:
        result: What `os.stat`, `os.lstat` or `os.fstat` returned.
    """
    size, mtime, inode = result.st_size, result.st_mtime_ns, result.st_ino
    is_dir = stat.S_ISDIR(result.st_mode)
    fields = size, mtime, is_dir, (inode, mtime, size), (result.st_dev, inode), None
    return new_tuple(FileStat, fields)


def check_replaceable(path: str, old: os.stat_result) -> None:
    """Refuse what a rename would replace, though it could not be opened for writing."""
    if stat.S_ISDIR(old.st_mode):
        raise os_error(errno.EISDIR)
    # `access` also says no of a file that has just been deleted.
    may_write = os.access(path, os.W_OK, effective_ids=True) or not _is_there(path, old)
    if not (old.st_mode & 0o222 and may_write):
        raise PermissionDenied("the file is read-only")


def _is_there(path: str, old: os.stat_result) -> bool:
    try:
        return file_stat(os.stat(path)).version == file_stat(old).version
    except FileNotFoundError:
        return False


def write_all(fd: int, data: memoryview) -> None:
    while data:
        data = data[os.write(fd, data[:MAX_TRANSFER]) :]


def sync_file(fd: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # There fsync stops at the drive's cache.
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL):
                raise
    os.fsync(fd)


def sync_path(path: str, dir_fd: int | None = None) -> None:
    """Make a file durable, or the names in a directory: until then, power loss undoes a rename."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=dir_fd)
    try:
        sync_file(fd)
    except OSError as error:
        # Some network and FUSE mounts cannot sync a directory: their server keeps the names.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


def start_writeback(fd: int, offset: int, length: int) -> None:
    """Have the disk start on bytes that will be synced. Only a hint: fsync reports any error."""
    if function := _libc("sync_file_range"):
        import ctypes

        function(fd, ctypes.c_int64(offset), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


def rename_exclusively(source: str, path: str) -> None:
    """Rename a file, unless the name is taken."""
    try:
        os.link(source, path)
    except OSError as error:
        if error.errno not in NO_HARD_LINKS:
            raise
        _rename_noreplace(source, path)
    else:
        os.unlink(source)


def _rename_noreplace(source: str, path: str) -> None:
    import ctypes

    number = errno.ENOSYS
    if function := _libc("renameat2"):
        old, new = os.fsencode(source), os.fsencode(path)
        if function(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_NOREPLACE) == 0:
            return
        number = ctypes.get_errno()
    if number in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise Unimplemented(
            "this mount has neither hard links nor RENAME_NOREPLACE, so it cannot create a file "
            "exclusively; use mode 'w'"
        )
    raise os_error(number)


@functools.cache
def _libc(name: str) -> Callable[..., Any] | None:
    import ctypes

    return getattr(ctypes.CDLL(None, use_errno=True), name, None)
