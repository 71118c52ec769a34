"""A `FileSystem` over a plugin's tables. Where a slot is empty, the base class's default serves."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from posixpath import dirname
from typing import Any, ClassVar

from modfs.abi import (
    Capability,
    Entry,
    FileStat,
    FileSystem,
    RandomAccessFile,
    WritableFile,
    WriteMode,
    WriteOptions,
)
from modfs.errors import (
    Changed,
    DirectoryNotEmpty,
    Error,
    FailedPrecondition,
    InvalidArgument,
    IsADirectory,
    NotADirectory,
    NotFound,
)
from modfs.native import ffi
from modfs_c import reading, writing
from modfs_c.store import Store, child, parents
from modfs_c.tables import Tables
from modfs_posix import is_staging

_DIFFERENCES = (
    Capability.FILES_HIDE_DIRECTORIES
    | Capability.LASTING_DIRECTORIES
    | Capability.RESTRICTED_NAMES
    | Capability.COMMITS_DISCARD_UPLOADS
)


def class_for(tables: Tables) -> type[FileSystem]:
    """Return the class for one scheme of a library."""

    @dataclasses.dataclass(frozen=True)
    class Options:
        capabilities: Capability | str = tables.declared
        """What is true of the store, in place of what the plugin declares."""
        concurrency: int = max(tables.extension.concurrency, 1)

        def __post_init__(self) -> None:
            object.__setattr__(self, "capabilities", declared := _parse(self.capabilities))
            if reason := tables.lacks(declared):
                raise InvalidArgument(f"{tables.scheme}:// cannot have that capability: {reason}")
            if self.concurrency < 1:
                raise InvalidArgument("concurrency must be 1 or more")

    possible = [each for each in ~_DIFFERENCES if not tables.lacks(each)]
    members = {
        "abi_revision": 2,
        "capabilities": functools.reduce(operator.or_, possible),
        "Options": Options,
        "_tables": tables,
    }
    return type(LibraryFileSystem.__name__, (LibraryFileSystem,), members)


def _parse(given: Capability | str) -> Capability:
    if isinstance(given, Capability):
        return given
    names = re.findall(r"[^\s,|]+", given.upper())
    if unknown := [name for name in names if name not in Capability.__members__]:
        known = ", ".join(Capability.__members__)
        raise InvalidArgument(f"{unknown[0]} is not a capability; they are {known}")
    return functools.reduce(operator.or_, map(Capability.__getitem__, names), Capability(0))


class LibraryFileSystem(FileSystem):
    """A subclass's `capabilities` are all that its slots allow. An instance has its options'."""

    abi_version = 1
    _tables: ClassVar[Tables]

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        if authority and not self._tables.filesystem.translate_name:
            raise InvalidArgument(
                f"the plugin has no translate_name, so it would never see {authority!r}; a path "
                f"takes three slashes, as in {scheme}:///{authority}"
            )
        super().__init__(scheme, authority, options)
        self.capabilities, self.concurrency = options.capabilities, options.concurrency
        self._is_flat = Capability.IMPLICIT_DIRECTORIES in self.capabilities
        # Only by a version can a forked child tell that it has reopened the same file.
        self._store = Store(self._tables, self.uri(""), Capability.PINNED_READ in self.capabilities)
        self._ops, self._extension = self._tables.filesystem, self._tables.extension

    def stat(self, path: str) -> FileStat:
        return self._store.stat(path)

    def list_dir(self, path: str) -> list[Entry]:
        return [entry for entry in self._store.entries(path) if not is_staging(entry.name)]

    def open_read(self, path: str) -> RandomAccessFile:
        return reading.Reader(self._store, path)

    def open_region(self, path: str, copy_on_write: bool) -> memoryview:
        region = reading.open_region(self._store, path)
        return memoryview(bytearray(region)) if copy_on_write else region

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        _check_file_name(path)
        if self._extension.begin:
            return writing.CommittedWriter(self._store, path, options)
        if self._ops.rename_file:
            return writing.StagedWriter(self._store, path, options)
        return writing.SpooledWriter(self._store, path, options.durable)

    def open_append(self, path: str) -> WritableFile:
        _check_file_name(path)
        return writing.Appender(self._store, path, self._is_flat)

    def copy_from(
        self,
        source: FileSystem,
        source_path: str,
        path: str,
        options: WriteOptions,
        progress: Callable[[int], None],
    ) -> None:
        # The plugin's copy may be seen half done, so it is staged, and its rename must be atomic.
        can_stage = self._ops.copy_file and Capability.ATOMIC_RENAME in self.capabilities
        is_plain = options.mode is WriteMode.REPLACE and options.if_version is None
        is_native = source is self and can_stage and is_plain and not options.durable
        # Only `begin` knows what must be kept of a file that is replaced, such as its mode.
        if not is_native or (self._extension.begin and self._exists(path)):
            super().copy_from(source, source_path, path, options, progress)
            return
        _check_file_name(path)
        store, staging = self._store, writing.staging_beside(path)
        size = self._size_of_file(source_path)
        try:
            with store.expecting_file(staging):
                store.call(self._ops.copy_file, source_path, store.name(staging))
            if (copied := store.stat(staging).size) < size:
                raise Changed("the file shrank while it was copied", self.uri(source_path))
            progress(copied)  # It may cancel, so it comes before the file is published.
            self.rename(staging, path, durable=False)
        except BaseException:
            with suppress(Error):
                writing.discard(store, staging)
            raise

    def _exists(self, path: str) -> bool:
        with suppress(NotFound, NotADirectory):
            return self.stat(path) is not None
        return False

    def _size_of_file(self, path: str) -> int:
        try:
            if (stat := self.stat(path)).is_dir:
                raise IsADirectory("is a directory")
        except Error as error:
            error.uri = self.uri(path)
            raise
        return stat.size

    def rename(self, source_path: str, path: str, durable: bool) -> None:
        if not self._ops.rename_file:
            super().rename(source_path, path, durable)
            return
        _check_file_name(path)
        store = self._store
        self._size_of_file(source_path)
        if durable:
            writing.sync_path(store, source_path)
        with store.expecting_file(path):
            store.call(self._ops.rename_file, source_path, store.name(path))
        if durable:
            # The new name first: were the old one's end synced before it, both could be lost.
            writing.sync_way_to(store, path)
            writing.sync_path(store, dirname(source_path))

    def create_dir(self, path: str) -> None:
        _check_name(path)
        with self._store.expecting_directory(path):
            self._store.call(self._ops.create_dir, path)

    def create_dirs(self, path: str, durable: bool) -> None:
        if self._ops.recursively_create_dir:
            for directory in path, *parents(path):
                _check_name(directory)
            with self._store.expecting_directory(path):
                self._store.call(self._ops.recursively_create_dir, path)
        else:
            super().create_dirs(path, durable=False)
        if durable:
            writing.sync_way_to(self._store, path)

    def delete_file(self, path: str) -> None:
        with self._store.expecting_file(path):
            self._store.call(self._ops.delete_file, path)

    def delete_version(self, path: str, version: Hashable) -> None:
        with self._store.expecting_file(path):
            self._store.call(self._extension.delete_version, path, writing.version_text(version))

    def delete_dir(self, path: str) -> None:
        if path != "/":
            self._store.delete_dir(path)
        elif self._store.names(path):
            raise DirectoryNotEmpty("the root is not empty")
        else:
            raise FailedPrecondition("the root cannot be deleted")

    def delete_tree(self, path: str) -> None:
        """Unlike the default, this deletes staging too, and need not be told what is a link."""
        if not self._unlink(path):
            return
        if self._ops.delete_recursively and path != "/":
            self._delete_recursively(path)
            return
        failures: list[tuple[Error, bool]] = []
        pending = [(path, False)]
        while pending:
            directory, is_emptied = pending.pop()
            with _noting(failures, is_dir=True):
                if not is_emptied:
                    names = self._store.names(directory)
                    pending.append((directory, True))
                    for inner in (child(directory, name) for name in names):
                        with _noting(failures, is_dir=False):
                            pending += [(inner, False)] * self._unlink(inner)
                elif directory != "/":
                    self.delete_dir(directory)
        if failures:
            directories = sum(is_dir for _, is_dir in failures)
            raise self.partly_deleted(
                path, len(failures) - directories, directories, failures[0][0]
            )

    def _unlink(self, path: str) -> bool:
        """Delete the file or link of this name, and return whether a directory has the name."""
        if path == "/":
            return True
        try:
            self.delete_file(path)
        except IsADirectory:
            return True
        except NotFound:
            if self._is_flat and self.stat(path).is_dir:
                return True
            raise
        with suppress(NotFound, NotADirectory):
            return self._is_flat and self.stat(path).is_dir
        return False

    def _delete_recursively(self, path: str) -> None:
        left = ffi.new("uint64_t[2]")
        try:
            self._store.call(self._ops.delete_recursively, path, left, left + 1)
        except NotFound:
            raise
        except Error as error:
            raise self.partly_deleted(path, left[0], left[1], error) from error

    def sync_dir(self, path: str) -> None:
        writing.sync_path(self._store, path)

    def sweep(self, path: str, min_age: float, dry_run: bool) -> Iterator[Entry]:
        for name in filter(is_staging, self._store.names(path)):
            with suppress(NotFound):
                stat = self.stat(child(path, name))
                if time.time() - stat.mtime_ns / 1e9 >= min_age:
                    if not dry_run:
                        self.delete_file(child(path, name))
                    yield Entry(name, is_dir=False, stat=stat)

    def flush_caches(self) -> None:
        self._store.flush_caches()

    def close(self) -> None:
        self._store.close()


@contextmanager
def _noting(failures: list[tuple[Error, bool]], is_dir: bool) -> Iterator[None]:
    """Go on past a deletion that fails. What is missing needs none."""
    try:
        yield
    except NotFound:
        pass
    except Error as error:
        failures.append((error, is_dir))


def _check_name(path: str) -> None:
    if is_staging(path.rpartition("/")[2]):
        raise InvalidArgument("names of this form are kept for unfinished files, and never listed")


def _check_file_name(path: str) -> None:
    if path == "/":
        raise IsADirectory("the root is a directory")
    _check_name(path)
