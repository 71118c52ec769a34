"""A plugin's filesystem table in Python's terms: paths, records and errors, a call for a call."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from posixpath import dirname
from typing import Any

from modfs.abi import Entry, FileStat
from modfs.errors import (
    DirectoryNotEmpty,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
)
from modfs.native import ffi
from modfs_c.handles import Handle
from modfs_c.host import Call, call
from modfs_c.tables import Tables
from modfs_posix import file_stat

# As in TensorFlow, a scheme has one filesystem at a time, whatever the authority.
_started: weakref.WeakValueDictionary[int, Handle]
_starting: threading.RLock


def _start_afresh() -> None:
    global _started, _starting
    _started, _starting = weakref.WeakValueDictionary(), threading.RLock()


_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)


class Store:
    """One authority of a scheme.

    Args:
        tables: The scheme's functions.
        origin: The URI of the store, without a path.
        dates_are_versions: Whether a file's date and size may stand in for a version that the
            plugin does not give. A coarse clock makes that untrue.
    """

    def __init__(self, tables: Tables, origin: str, dates_are_versions: bool) -> None:
        self.tables, self._origin, self._dates_are_versions = tables, origin, dates_are_versions
        self.ops, self.extension = tables.filesystem, tables.extension
        with _starting:
            if not (handle := _started.get(id(tables))):
                handle = Handle(self.ops.cleanup)
                handle.open(self.ops.init)
                _started[id(tables)] = handle
        self._handle: Handle = handle

    def close(self) -> None:
        """Let go of the filesystem, which is cleaned up once no store or file is left."""
        Call().run(setattr, self, "_handle", Handle(None))

    def name(self, path: str) -> bytes:
        """Return a path as the plugin spells it."""
        try:
            if not self.ops.translate_name:
                return os.fsencode(path)
            uri = os.fsencode(self._origin + path)
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"the name cannot be encoded: {error}") from error
        if not (name := Call().run(self.ops.translate_name, self._handle.pointer, uri)):
            raise Internal("the plugin's translate_name returned NULL")
        return self._take(name)

    def call(self, slot: Any, path: str, *args: Any) -> Any:
        """Call a slot that takes the filesystem, a path, these arguments and a status."""
        return call(slot, self._handle.pointer, self.name(path), *args)

    def handle_for(self, table: Any) -> Handle:
        """Return an empty handle for a file or a region, which this table serves."""
        return Handle(table.cleanup, self._handle)

    def open(self, handle: Handle, slot: Any, path: str, *args: Any) -> None:
        with self.expecting_file(path):
            handle.open(slot, self._handle.pointer, self.name(path), *args)

    def flush_caches(self) -> None:
        if self.ops.flush_caches:
            Call().run(self.ops.flush_caches, self._handle.pointer)

    def stat(self, path: str) -> FileStat:
        try:
            return self._stat(path)
        except FailedPrecondition as error:
            self._explain(error, path, is_dir_wanted=None)
            raise

    def _stat(self, path: str) -> FileStat:
        if self.extension.stat:
            self.call(self.extension.stat, path, result := ffi.new("modfs_stat*"))
            return self.file_stat(result)
        self.call(self.ops.stat, path, base := ffi.new("TF_FileStatistics*"))
        version = (base.mtime_nsec, base.length) if self._dates_are_versions else None
        stat = FileStat(base.length, base.mtime_nsec, base.is_directory, version)
        return stat._replace(identity=_local_identity(path, stat))

    def file_stat(self, result: Any) -> FileStat:
        """Convert a `modfs_stat`. A local file gets the identity that `file://` gives it."""
        base, inode = result.base, result.inode
        identity = (result.device or self._origin, inode) if inode else None
        version = ffi.string(result.version) or None
        return FileStat(base.length, base.mtime_nsec, base.is_directory, version, identity)

    def names(self, path: str) -> list[str]:
        """Return all that is in a directory, staging too."""
        return list(dict.fromkeys(name.removesuffix("/") for name in self._children(path)))

    def _children(self, path: str) -> list[str]:
        """A flat store may end a directory's name with a slash, and list the marker of this one."""
        with self._listing(self.ops.get_children, path, "char***") as rows:
            names = dict.fromkeys(os.fsdecode(self._take(row)) for row in rows)
        return [name for name in names if name.removesuffix("/") not in ("", ".", "..")]

    def entries(self, path: str) -> list[Entry]:
        """As `names`, with each one's type. A name of both types comes twice."""
        if not self.extension.list:
            entries = (self._entry(path, name) for name in self._children(path))
            return list({(entry.name, entry.is_dir): entry for entry in entries}.values())
        with self._listing(self.extension.list, path, "modfs_entry**") as rows:
            return [Entry(os.fsdecode(self._take(r.name)), r.is_directory, r.is_link) for r in rows]

    def _entry(self, directory: str, name: str) -> Entry:
        if name.endswith("/"):
            return Entry(name[:-1], is_dir=True)
        try:
            stat = self._stat(child(directory, name))
        except (NotFound, FailedPrecondition, InvalidArgument, PermissionDenied):
            return Entry(name, is_dir=False)  # Such as a link that leads nowhere.
        is_link = stat.identity is not None and os.path.islink(child(directory, name))
        return Entry(name, stat.is_dir, is_link, None if is_link else stat)

    @contextmanager
    def _listing(self, slot: Any, path: str, kind: str) -> Iterator[Any]:
        with self.expecting_directory(path):
            count = self.call(slot, path, array := ffi.new(kind))
        if count < 0 or (count and not array[0]):
            raise Internal(f"the plugin's listing returned {count} and no names, and set no status")
        try:
            yield array[0][0:count] if count else ()
        finally:
            if array[0]:
                self.tables.free(array[0])

    def _take(self, pointer: Any) -> bytes:
        """Return a string that the plugin has handed over, and free it."""
        text: bytes = ffi.string(pointer)
        self.tables.free(pointer)
        return text

    # The ABI has one code for all that is in the wrong place. If the plugin gave no errno, a look
    # at the path tells which it was.

    def expecting_file(self, path: str) -> _Expecting:
        return _Expecting(self, path, False)

    def expecting_directory(self, path: str) -> _Expecting:
        return _Expecting(self, path, True)

    def delete_dir(self, path: str) -> None:
        with self.expecting_directory(path):
            try:
                self.call(self.ops.delete_dir, path)
            except FailedPrecondition as error:
                # The listing is asked first, since in a flat store a file may have the name too.
                if type(error) is FailedPrecondition and self.names(path):
                    raise DirectoryNotEmpty(error.message) from None
                raise

    def _explain(self, error: BaseException | None, path: str, is_dir_wanted: bool | None) -> None:
        """Raise a more exact error than this one, if there is one."""
        if type(error) is not FailedPrecondition:
            return
        for place in path, *parents(path):
            try:
                is_dir = self._stat(place).is_dir
            except (NotFound, FailedPrecondition):
                continue
            except Error:
                return
            if not is_dir and (place != path or is_dir_wanted):
                raise NotADirectory(error.message) from None
            if is_dir and place == path and is_dir_wanted is False:
                raise IsADirectory(error.message) from None
            return


class _Expecting:
    __slots__ = ("_is_dir_wanted", "_path", "_store")

    def __init__(self, store: Store, path: str, is_dir_wanted: bool) -> None:
        self._store, self._path, self._is_dir_wanted = store, path, is_dir_wanted

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._store._explain(error, self._path, self._is_dir_wanted)


def child(directory: str, name: str) -> str:
    """Unlike `posixpath.join`, this stays below the directory if a plugin lists `/name`."""
    return f"{directory.rstrip('/')}/{name}"


def parents(path: str) -> Iterator[str]:
    """Yield the directories above a clean path, the nearest first."""
    while path != "/":
        yield (path := dirname(path))


def _local_identity(path: str, stat: FileStat) -> Hashable:
    """TensorFlow's ABI tells no link or alias, and a move through one would delete the only copy.

    So a file that the local disk has at the same path, of that size and time, is taken for that.
    """
    try:
        local = file_stat(os.stat(path))
    except (OSError, ValueError):
        return None
    is_as_old = stat.mtime_ns in (local.mtime_ns, local.mtime_ns // 10**9 * 10**9)
    is_alike = local.is_dir == stat.is_dir and (stat.is_dir or local.size == stat.size)
    return local.identity if is_as_old and is_alike else None
