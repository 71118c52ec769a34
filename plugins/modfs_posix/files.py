"""Open files. They hold bare descriptors, so that nothing is flushed by being collected."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from modfs.abi import RandomAccessFile, WritableFile, WriteMode, WriteOptions
from modfs.errors import Error, FailedPrecondition
from modfs_posix import ancestors, system, versions
from modfs_posix.system import MAX_TRANSFER, os_error, translated

# Of fixed length, so that a name of the greatest length can be staged too.
_STAGING_NAME = re.compile(r"\.modfs-[0-9a-f]{16}\.tmp")
_WRITEBACK_SIZE = 8 << 20
_KERNEL_COPY_SIZE = 32 << 20
_APPEND_MEMORY = 8 << 20


def is_staging(name: str) -> bool:
    """Whether a name is of the form that unfinished files have, and that listings hide.

    Args:
        name: The last name of a path.
    """
    return _STAGING_NAME.fullmatch(name) is not None


def staging_beside(path: str) -> str:
    return f"{path.rpartition('/')[0]}/.modfs-{os.urandom(8).hex()}.tmp"


def destination(path: str) -> tuple[str, os.stat_result | None]:
    """Return the name that a write to `path` changes, through any links, and what is there."""
    try:
        old = os.lstat(path)
        if not stat.S_ISLNK(old.st_mode):
            return path, old
    except FileNotFoundError:
        if path.endswith("/"):
            raise os_error(errno.EISDIR) from None
        return path, None
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return os.path.realpath(path), None
    # Links such as /dev/stdout lead to pipes, which have no other name.
    return (os.path.realpath(path) if stat.S_ISREG(old.st_mode) else path), old


def is_stream(old: os.stat_result) -> bool:
    return not (stat.S_ISREG(old.st_mode) or stat.S_ISDIR(old.st_mode))


def read_exactly(path: str, size: int) -> bytes | None:
    """Return a file's content, if one read gives it and it has this size."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.pread(fd, size + 1, 0)
        finally:
            os.close(fd)
    except (OSError, UnicodeEncodeError):
        return None
    return data if len(data) == size else None


def write_new(path: str, data: bytes, progress: Callable[[int], None]) -> None:
    """Stage and rename as `StagedWriter` does, for a file that replaces none and is not synced."""
    staging = staging_beside(path)
    try:
        fd = os.open(staging, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if (count := os.write(fd, data)) < len(data):
                system.write_all(fd, memoryview(data)[count:])
            versions.stamp(fd)
        finally:
            os.close(fd)
        progress(len(data))  # It may cancel, so it comes before the file is published.
        os.rename(staging, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(staging)
        raise


class Reader(RandomAccessFile):
    def __init__(self, path: str, uri: str) -> None:
        self._uri, self._errors = uri, translated(uri)
        with self._errors:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait for a writer.
            try:
                result = os.fstat(self.fd)
                if stat.S_ISDIR(result.st_mode):
                    raise os_error(errno.EISDIR)
                if stat.S_ISFIFO(result.st_mode):
                    raise FailedPrecondition("is a pipe, which cannot be read by offset", uri)
            except BaseException:
                os.close(self.fd)
                raise
        self.stat = system.file_stat(result)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done = 0
        with self._errors:
            while done < len(buffer) and offset + len(buffer) < 1 << 63:
                count = os.preadv(self.fd, [buffer[done : done + MAX_TRANSFER]], offset + done)
                if not count:
                    break
                done += count
        return done

    def open_direct(self, offset: int, length: int) -> RandomAccessFile | None:
        from modfs_posix import direct  # It needs ctypes, which is slow to import.

        if direct.is_worthwhile(self.fd, offset, min(length, self.stat.size - offset)):
            with suppress(OSError, Error):  # The file's own name may be another's by now.
                same_file = f"/proc/self/fd/{self.fd}"
                return direct.DirectReader(same_file, lambda path: Reader(path, self._uri))
        return None

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class _DescriptorWriter(WritableFile):
    """What the three kinds of writer share: a descriptor that closes once, and a position."""

    def __init__(self, uri: str) -> None:
        self._errors = translated(uri)
        self._fd = -1
        self._position = 0

    def tell(self) -> int:
        return self._position

    def abort(self) -> None:
        with suppress(OSError):
            self._close()

    def _close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class StreamWriter(_DescriptorWriter):
    """Writes a device or a pipe in place, since a rename would replace it with a file."""

    def __init__(self, path: str, uri: str) -> None:
        super().__init__(uri)
        self._fd = os.open(path, os.O_WRONLY)

    def write(self, data: memoryview) -> None:
        with self._errors:
            system.write_all(self._fd, data)
        self._position += len(data)

    def commit(self) -> None:
        with self._errors:
            self._close()


class StagedWriter(_DescriptorWriter):
    """Writes beside the destination, then renames."""

    def __init__(
        self, path: str, old: os.stat_result | None, options: WriteOptions, uri: str
    ) -> None:
        super().__init__(uri)
        self._path = path
        self._options = options
        self._written_back = 0
        self._staging = staging_beside(path)
        mode = 0o666 if old is None else stat.S_IMODE(old.st_mode) & 0o777
        self._fd = os.open(self._staging, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        if old is not None:
            # Only root may give a file away, and some mounts have no modes.
            with suppress(OSError):
                os.fchown(self._fd, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            with suppress(OSError):
                os.fchmod(self._fd, stat.S_IMODE(old.st_mode))

    def write(self, data: memoryview) -> None:
        run_size = _WRITEBACK_SIZE if self._options.durable else MAX_TRANSFER
        with self._errors:
            for start in range(0, len(data), run_size):
                part = data[start : start + run_size]
                system.write_all(self._fd, part)
                self._advance(len(part))

    def copy_in_kernel(self, source: Reader, progress: Callable[[int], None]) -> None:
        """Copy as much of `source` as the kernel will. `tell` then says how much that was."""
        while self._position < source.stat.size and hasattr(os, "copy_file_range"):
            try:
                count = os.copy_file_range(source.fd, self._fd, _KERNEL_COPY_SIZE)
            except OSError:
                return  # If the trouble is real, the plain loop meets it, and knows whose it is.
            if not count:
                return
            self._advance(count)
            progress(count)

    def sync(self) -> None:
        with self._errors:
            system.sync_file(self._fd)

    def commit(self) -> None:
        with self._errors:
            self._stamp()
            if self._options.durable:
                system.sync_file(self._fd)
            self._close()  # A network mount may report a full disk only now.
            if self._options.durable:
                ancestors.sync_way_to(os.path.dirname(self._path))
            self._publish()
            if self._options.durable:
                system.sync_path(os.path.dirname(self._path))

    def abort(self) -> None:
        super().abort()
        with self._errors, suppress(FileNotFoundError):
            os.unlink(self._staging)

    def _stamp(self) -> None:
        versions.stamp(self._fd)

    def _publish(self) -> None:
        if self._options.mode is WriteMode.CREATE:
            system.rename_exclusively(self._staging, self._path)
        else:
            os.rename(self._staging, self._path)

    def _advance(self, count: int) -> None:
        self._position += count
        waiting = self._position - self._written_back
        if self._options.durable and waiting >= _WRITEBACK_SIZE:
            system.start_writeback(self._fd, self._written_back, waiting)
            self._written_back = self._position


class ConditionalWriter(StagedWriter):
    """Renames over one version of a file, or over a link to it, and over nothing else."""

    def __init__(self, path: str, options: WriteOptions, uri: str) -> None:
        with versions.required():
            self._old = versions.expect(path, options.if_version)
            is_link = os.path.islink(path)
            if not is_link:
                system.check_replaceable(path, self._old)
        super().__init__(path, None if is_link else self._old, options, uri)

    def _stamp(self) -> None:
        versions.stamp_apart(self._fd, self._old)

    def _publish(self) -> None:
        with ExitStack() as stack:
            with versions.required():
                stack.enter_context(versions.held(self._path, self._options.if_version))
            os.rename(self._staging, self._path)


class Appender(_DescriptorWriter):
    """Holds bytes back until `flush`, so that an abort can still discard them."""

    def __init__(self, path: str, old: os.stat_result | None, uri: str) -> None:
        super().__init__(uri)
        self._path = path
        self._pending = bytearray()
        self._overflow = -1  # A nameless file for what does not fit in memory.
        self._name_is_durable = False
        self._is_new = old is None  # An old file gets a new version by growing.
        if old is None:
            os.stat(os.path.dirname(path))
        else:
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND)
            self._position = old.st_size

    def write(self, data: memoryview) -> None:
        if len(self._pending) + len(data) <= _APPEND_MEMORY:
            self._pending += data
        else:
            with self._errors:
                if self._overflow < 0:
                    staging = staging_beside(self._path)
                    self._overflow = os.open(staging, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                    os.unlink(staging)
                system.write_all(self._overflow, memoryview(self._pending))
                system.write_all(self._overflow, data)
            self._pending = bytearray()
        self._position += len(data)

    def flush(self) -> None:
        with self._errors:
            if self._fd < 0:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            if self._overflow >= 0:
                os.lseek(self._overflow, 0, os.SEEK_SET)
                while part := os.read(self._overflow, _APPEND_MEMORY):
                    system.write_all(self._fd, memoryview(part))
            system.write_all(self._fd, memoryview(self._pending))
            if self._is_new and (self._pending or self._overflow >= 0 or not self._position):
                versions.stamp(self._fd)
            self._discard()

    def sync(self) -> None:
        self.flush()
        with self._errors:
            system.sync_file(self._fd)
            if not self._name_is_durable:
                ancestors.sync_way_to(os.path.dirname(self._path))
                system.sync_path(os.path.dirname(self._path))
                self._name_is_durable = True

    def commit(self) -> None:
        self.flush()
        with self._errors:
            self._close()

    def abort(self) -> None:
        self._discard()
        super().abort()

    def _discard(self) -> None:
        self._pending = bytearray()
        overflow, self._overflow = self._overflow, -1
        if overflow >= 0:
            os.close(overflow)
