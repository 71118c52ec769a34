"""Wrappers that make any filesystem fail, or die, at its Nth call.

    with faults.inject("gs://bucket", faults.Fail(at=3)) as calls:
        ...

Calls are those of the plugin ABI, on the filesystem and on its files, counted from 1. Those that
are not counted, and never fail, are `normalize`, `flush_caches`, `tell` and the `close` of a reader
or the filesystem.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from modfs.abi import (
    Capability,
    Entry,
    FileStat,
    FileSystem,
    RandomAccessFile,
    WritableFile,
    WriteOptions,
)
from modfs.errors import Error, InvalidArgument, Unavailable
from modfs.files.location import locate
from modfs.files.mounts import Mount, mounts
from modfs.registry.revisions import is_revised, usable_capabilities
from modfs.uri import URILike
from modfs_conformance.children import die

__all__ = ["Call", "Die", "Fail", "FaultyFileSystem", "inject"]

_T = TypeVar("_T")


class Call(NamedTuple):
    """One call that reached a filesystem, or was meant to.

    Attributes:
        method: The name of the ABI's method, such as `stat` or `commit`.
        path: The path that it was given, or its file's. For a rename or a clone, the source's.
    """

    method: str
    path: str


@dataclass(frozen=True, kw_only=True)
class Fail:
    """Raise an error from one call.

    Args:
        at: The call's number, from 1.
        error: The class of error to raise.
        after: Let the call take effect first, as when a reply is lost.
        forever: Refuse every later call too. To the store, that is the death of its client.
    """

    at: int
    error: type[Error] = Unavailable
    after: bool = False
    forever: bool = False


@dataclass(frozen=True, kw_only=True)
class Die:
    """Kill this process with SIGKILL at one call.

    Args:
        at: The call's number, from 1.
        after: Let the call take effect first.
    """

    at: int
    after: bool = False


@contextmanager
def inject(uri: URILike, fault: Fail | Die | None = None) -> Iterator[list[Call]]:
    """Wrap the filesystem that serves `uri`, for all threads, and yield the log of its calls.

    Files that were opened before the block are not affected.

    Args:
        uri: Any URI of the filesystem. All URIs with its scheme and authority are affected.
        fault: What goes wrong, and at which call. With None, this only logs.

    Raises:
        InvalidArgument: The URI is malformed, or the fault's `at` is below 1.
        Unimplemented: No plugin serves the scheme.
    """
    sound = locate(uri).mount
    faulty = FaultyFileSystem(sound.fs, fault)
    wrapped = mounts[sound.key] = Mount(sound.key, faulty, sound.cache)
    try:
        yield faulty.calls
    finally:
        if mounts.get(sound.key) is wrapped:
            mounts[sound.key] = sound


class FaultyFileSystem(FileSystem):
    """Passes every call on to `inner`, logs it in `calls`, and injects one fault.

    Its methods mean what they do in `modfs.abi.FileSystem`. `inject` puts one behind a URI.

    Args:
        inner: The filesystem that does the work. This one declares its capabilities.
        fault: What goes wrong, and at which call. With None, this only logs.

    Attributes:
        calls: The calls so far, in order, including those that failed.

    Raises:
        InvalidArgument: The fault's `at` is below 1.
    """

    abi_version = 1
    abi_revision = 2

    def __init__(self, inner: FileSystem, fault: Fail | Die | None = None) -> None:
        if fault is not None and fault.at < 1:
            raise InvalidArgument(f"calls are counted from 1, so there is no call {fault.at}")
        super().__init__(inner.scheme, inner.authority, inner.options)
        self.capabilities = usable_capabilities(inner)
        self.concurrency = inner.concurrency
        self.is_remote = inner.is_remote
        self.calls: list[Call] = []
        self._inner = inner
        self._fault = fault
        self._lock = threading.Lock()

    def _call(self, method: str, path: str, action: Callable[[], _T]) -> _T:
        with self._lock:
            self.calls.append(Call(method, path))
            number = len(self.calls)
        fault = self._fault
        is_stuck = isinstance(fault, Fail) and fault.forever and number > fault.at
        if fault is None or not (number == fault.at or is_stuck):
            return action()
        result: Any = None
        if fault.after and not is_stuck:
            with suppress(Error):  # That is a reply too, and is lost like any other.
                result = action()
        if isinstance(fault, Die):
            die()
        # Nobody else will ever hold a file that this call opened.
        if isinstance(result, WritableFile):
            result.abort()
        elif isinstance(result, RandomAccessFile):
            result.close()
        raise fault.error(f"a fault was injected at call {number}, {method}", self.uri(path))

    def _pass(self, method: str, path: str, *args: object) -> Any:
        return self._call(method, path, lambda: getattr(self._inner, method)(path, *args))

    def _list(self, method: str, path: str, *args: object) -> list[Entry]:
        return self._call(method, path, lambda: list(getattr(self._inner, method)(path, *args)))

    def confirm_capabilities(self, wanted: Capability, path: str) -> Capability:
        return self._inner.confirm_capabilities(wanted, path)

    def normalize(self, path: str) -> str:
        return self._inner.normalize(path)

    def stat(self, path: str) -> FileStat:
        return self._call("stat", path, lambda: self._inner.stat(path))

    def list_dir(self, path: str) -> Iterable[Entry]:
        return self._list("list_dir", path)

    def list_tree(self, path: str) -> Iterable[Entry]:
        return self._list("list_tree", path)

    def sweep(self, path: str, min_age: float, dry_run: bool) -> Iterable[Entry]:
        return self._list("sweep", path, min_age, dry_run)

    def open_read(self, path: str) -> RandomAccessFile:
        return _FaultyReader(self, path, self._pass("open_read", path))

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        return _FaultyWriter(self, path, self._pass("open_write", path, options))

    def open_append(self, path: str) -> WritableFile:
        return _FaultyWriter(self, path, self._pass("open_append", path))

    def open_region(self, path: str, copy_on_write: bool) -> memoryview:
        return memoryview(self._pass("open_region", path, copy_on_write))

    def read_bytes(self, path: str, offset: int, length: int | None) -> bytes:
        return bytes(self._pass("read_bytes", path, offset, length))

    # `copy_from` is left to its default, so that each step of a copy is a call that can fail.

    def clone(self, source_path: str, path: str) -> None:
        self._pass("clone", source_path, path)

    def rename(self, source_path: str, path: str, durable: bool) -> None:
        self._pass("rename", source_path, path, durable)

    def rename_dir(self, source_path: str, path: str, durable: bool) -> None:
        self._pass("rename_dir", source_path, path, durable)

    def create_dir(self, path: str) -> None:
        self._pass("create_dir", path)

    def create_dirs(self, path: str, durable: bool) -> None:
        self._pass("create_dirs", path, durable)

    def delete_file(self, path: str) -> None:
        self._pass("delete_file", path)

    def delete_version(self, path: str, version: Hashable) -> None:
        self._pass("delete_version", path, version)

    def sync_dir(self, path: str) -> None:
        if is_revised(self._inner):
            self._pass("sync_dir", path)

    def delete_dir(self, path: str) -> None:
        self._pass("delete_dir", path)

    def delete_tree(self, path: str) -> None:
        self._pass("delete_tree", path)

    def flush_caches(self) -> None:
        self._inner.flush_caches()


class _FaultyReader(RandomAccessFile):
    def __init__(self, fs: FaultyFileSystem, path: str, file: RandomAccessFile) -> None:
        self._fs, self._path, self._file = fs, path, file
        self.stat = file.stat

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._fs._call("read_into", self._path, lambda: self._file.read_into(offset, buffer))

    def close(self) -> None:
        self._file.close()


class _FaultyWriter(WritableFile):
    def __init__(self, fs: FaultyFileSystem, path: str, file: WritableFile) -> None:
        self._fs, self._path, self._file = fs, path, file
        self._committed = False

    def write(self, data: memoryview) -> None:
        self._fs._call("write", self._path, lambda: self._file.write(data))

    def tell(self) -> int:
        return self._file.tell()

    def flush(self) -> None:
        self._fs._call("flush", self._path, self._file.flush)

    def sync(self) -> None:
        self._fs._call("sync", self._path, self._file.sync)

    def commit(self) -> None:
        def commit() -> None:
            self._file.commit()
            self._committed = True

        self._fs._call("commit", self._path, commit)

    def abort(self) -> None:
        if not self._committed:  # The plugin never sees an abort after a commit that worked.
            self._fs._call("abort", self._path, self._file.abort)
