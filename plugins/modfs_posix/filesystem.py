"""The local filesystem."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, suppress
from typing import Any

from modfs.abi import (
    Capability,
    Entry,
    FileStat,
    FileSystem,
    RandomAccessFile,
    WritableFile,
    WriteMode,
    WriteOptions,
    copy_rest,
)
from modfs.errors import Changed, InvalidArgument, NotADirectory, from_os_error
from modfs_posix import ancestors, cloning, system, trees, versions
from modfs_posix.files import (
    Appender,
    ConditionalWriter,
    Reader,
    StagedWriter,
    StreamWriter,
    destination,
    is_staging,
    is_stream,
    read_exactly,
    write_new,
)
from modfs_posix.system import file_stat, new_tuple, os_error, translated

_SMALL_SIZE = 128 * 1024


class PosixFileSystem(FileSystem):
    """Whatever the kernel has mounted. A file is written under a hidden name, then renamed.

    Its methods take the arguments, and raise the errors, that `FileSystem` describes.

    Args:
        scheme: The scheme that it serves.
        authority: Empty, or `localhost`.
        options: It has none of its own.

    Raises:
        InvalidArgument: The authority names another host.
    """

    abi_version = 1
    abi_revision = 2
    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.EXCLUSIVE_CREATE
        | Capability.APPEND
        | Capability.ATOMIC_RENAME
        | Capability.MEMORY_MAP
        | Capability.PINNED_READ
        | Capability.CROSS_PROCESS
        | Capability.FORK_SAFE
        | Capability.CONDITIONAL_WRITE
        | Capability.CLONE
    )

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        if authority not in ("", "localhost"):
            raise InvalidArgument(
                f"{authority!r} stands where a host would; a local path takes three slashes, "
                f"as in {scheme}:///{authority}"
            )
        super().__init__(scheme, authority, options)

    def normalize(self, path: str) -> str:
        return path  # Only the kernel knows where ".." leads after a link.

    def stat(self, path: str) -> FileStat:
        try:
            return file_stat(os.stat(path))
        except (OSError, UnicodeEncodeError):
            with self._errors(path):
                raise

    def list_dir(self, path: str) -> list[Entry]:
        with self._errors(path), os.scandir(path) as entries:
            return [
                Entry(entry.name, os.path.isdir(entry), is_link=True)
                if entry.is_symlink()
                else new_tuple(Entry, (entry.name, entry.is_dir(), False, None))
                for entry in entries
                if entry.name[0] != "." or not is_staging(entry.name)
            ]

    def open_read(self, path: str) -> RandomAccessFile:
        return Reader(path, self.uri(path))

    def read_bytes(self, path: str, offset: int, length: int | None) -> bytes:
        with suppress(Changed), closing(Reader(path, self.uri(path))) as reader, self._errors(path):
            size = reader.stat.size  # Zero for the files in /proc, whatever they hold.
            if size and offset >= size:
                return b""
            with open(reader.fd, "rb", closefd=False) as file:
                file.seek(offset)
                if size or length is None:
                    return file.read(length and min(length, size - offset))
                # No size bounds the length, and `read` allocates all that it is asked for.
                data = bytearray()
                while block := file.read(min(length - len(data), _SMALL_SIZE)):
                    data += block
                return bytes(data)
        return super().read_bytes(path, offset, length)  # On NFS, replacing a file ends its reads.

    def open_region(self, path: str, copy_on_write: bool) -> memoryview:
        import mmap

        with closing(Reader(path, self.uri(path))) as reader, self._errors(path):
            if not reader.stat.size:
                raise InvalidArgument("an empty file cannot be mapped")
            access = mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_READ
            return memoryview(mmap.mmap(reader.fd, 0, access=access))

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        uri = self.uri(path)
        with translated(uri):
            if options.if_version is not None:
                return ConditionalWriter(_unreserved(path), options, uri)
            path, old = destination(_unreserved(path))
            if old is not None:
                if options.mode is WriteMode.CREATE and not stat.S_ISDIR(old.st_mode):
                    raise os_error(errno.EEXIST)
                if is_stream(old):
                    return StreamWriter(path, uri)
                system.check_replaceable(path, old)
            return StagedWriter(path, old, options, uri)

    def open_append(self, path: str) -> WritableFile:
        uri = self.uri(path)
        with translated(uri):
            path, old = destination(_unreserved(path))
            if old is not None:
                if is_stream(old):
                    return StreamWriter(path, uri)
                system.check_replaceable(path, old)
            return Appender(path, old, uri)

    def copy_from(
        self,
        source: FileSystem,
        source_path: str,
        path: str,
        options: WriteOptions,
        progress: Callable[[int], None],
    ) -> None:
        if type(source) is not type(self):
            super().copy_from(source, source_path, path, options, progress)
            return
        if self._copied_whole(source_path, path, options, progress):
            return
        with (
            closing(source.open_read(source_path)) as reader,
            self.open_write(path, options) as file,
        ):
            if isinstance(reader, Reader) and isinstance(file, StagedWriter):
                file.copy_in_kernel(reader, progress)
            if file.tell() < reader.stat.size or not reader.stat.size:
                copy_rest(reader, file, progress, source.uri(source_path))

    def _copied_whole(
        self, source_path: str, path: str, options: WriteOptions, progress: Callable[[int], None]
    ) -> bool:
        """Copy a small file to a new name, where file objects would cost more than the copy.

        Anything unusual is left untouched, for the general way to handle or to explain. So is
        everything in a subclass, which may open files differently.
        """
        size = options.size_hint
        if not size or not 0 < size <= _SMALL_SIZE or type(self) is not PosixFileSystem:
            return False
        is_plain = options.mode is WriteMode.REPLACE and options.if_version is None
        if options.durable or not is_plain or not _is_unused(path):
            return False
        if (data := read_exactly(source_path, size)) is None:
            return False
        try:
            write_new(path, data, progress)
        except OSError:
            with self._errors(path):
                raise
        return True

    def clone(self, source_path: str, path: str) -> None:
        with closing(Reader(source_path, self.uri(source_path))) as source, self._errors(path):
            real, old = destination(_unreserved(path))
            if old is not None:
                system.check_replaceable(real, old)
            cloning.clone(source.fd, source_path, real, old)

    def rename(self, source_path: str, path: str, durable: bool) -> None:
        with self._errors(source_path):
            source = os.lstat(source_path)
            if stat.S_ISDIR(source.st_mode):
                raise os_error(errno.EISDIR)
        with self._errors(path):
            real, old = destination(_unreserved(path))
            # A relative link would dangle in another directory, and a device must stay a device.
            if stat.S_ISLNK(source.st_mode) or (old is not None and is_stream(old)):
                super().rename(source_path, path, durable)
                return
            if old is not None:
                system.check_replaceable(real, old)
            self._rename(source_path, real, durable)

    def rename_dir(self, source_path: str, path: str, durable: bool) -> None:
        if os.path.islink(source_path.rstrip("/")):
            super().rename_dir(source_path, path, durable)
        with self._errors(path):
            self._rename(source_path.rstrip("/"), _unreserved(path.rstrip("/")), durable)

    def _rename(self, source_path: str, path: str, durable: bool) -> None:
        if durable:
            (trees.sync_tree if os.path.isdir(source_path) else system.sync_path)(source_path)
        try:
            os.rename(source_path, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            across = InvalidArgument("a rename cannot cross mounts; use modfs.move")
            across.errno = errno.EXDEV
            raise across from error
        if durable:
            # The new name first: were the old one's end synced before it, both could be lost.
            new, old = os.path.dirname(path), os.path.dirname(source_path)
            ancestors.sync_way_to(new)
            system.sync_path(new)
            if old != new:
                system.sync_path(old)

    def create_dir(self, path: str) -> None:
        with self._errors(path):
            os.mkdir(_unreserved(path))

    def create_dirs(self, path: str, durable: bool) -> None:
        with self._errors(path):
            missing = [path.rstrip("/") or "/"]
            while not _is_taken(parent := os.path.dirname(missing[-1])):
                missing.append(parent)
            for directory in reversed(missing):
                is_ours = _make_dir(directory)
                if durable and is_ours:
                    if directory == missing[-1]:
                        ancestors.sync_way_to(parent)
                    ancestors.sync_name(directory)
                elif durable:
                    ancestors.sync_way_to(directory)

    def delete_file(self, path: str) -> None:
        with self._errors(path):
            try:
                os.unlink(path)
            except PermissionError:  # What POSIX allows for a directory; Linux says EISDIR.
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    raise os_error(errno.EISDIR) from None
                raise

    def delete_version(self, path: str, version: Hashable) -> None:
        with self._errors(path), versions.held(path, version):
            os.unlink(path)

    def sync_dir(self, path: str) -> None:
        with self._errors(path):
            system.sync_path(os.path.join(path, ""))  # The slash refuses a file.

    def delete_dir(self, path: str) -> None:
        with self._errors(path):
            try:
                os.rmdir(path)
            except FileExistsError:
                raise os_error(errno.ENOTEMPTY) from None

    def delete_tree(self, path: str) -> None:
        with self._errors(path):
            os.lstat(path)
            # With its final slash, the name of a link would mean the link's target.
            name = path.rstrip("/") or "/"
            if os.path.basename(name) in (".", ".."):
                raise InvalidArgument("name the directory itself to delete it, not '.' or '..'")
            left = trees.remove_tree(name)
        if left:
            directories = sum(failure.is_dir for failure in left)
            first = from_os_error(left[0].error, left[0].path)
            raise self.partly_deleted(path, len(left) - directories, directories, first)

    def sweep(self, path: str, min_age: float, dry_run: bool) -> Iterator[Entry]:
        with self._errors(path):
            for name in filter(is_staging, os.listdir(path)):
                with suppress(FileNotFoundError):
                    result = os.lstat(os.path.join(path, name))
                    if time.time() - result.st_mtime >= min_age:
                        if not dry_run:
                            os.unlink(os.path.join(path, name))
                        yield Entry(name, is_dir=False, stat=file_stat(result))

    def flush_caches(self) -> None:
        ancestors.forget()

    def _errors(self, path: str) -> translated:
        return translated(self.uri(path))


def _is_taken(path: str) -> bool:
    """Whether a path leads somewhere. One that is too long raises, before anything is made."""
    try:
        os.stat(path or ".")
    except FileNotFoundError:
        return False
    return True


def _make_dir(path: str) -> bool:
    """Make a directory, or return False if it is there."""
    try:
        os.mkdir(_unreserved(path))
    except OSError as error:
        if os.path.isdir(path):
            return False
        if error.errno == errno.EEXIST:
            raise NotADirectory(f"{path} is not a directory") from error
        raise
    return True


def _is_unused(path: str) -> bool:
    """Whether nothing has this name, and a file may take it."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        name = path.rpartition("/")[2]
        return name != "" and (name[0] != "." or not is_staging(name))
    except (OSError, UnicodeEncodeError):
        pass
    return False


def _unreserved(path: str) -> str:
    if is_staging(path.rpartition("/")[2]):
        raise InvalidArgument("names of this form are kept for unfinished files, and never listed")
    return path
