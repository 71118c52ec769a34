"""`memory://`: a flat store in this process's memory, for tests and scratch work."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import modfs
from modfs.abi import Capability, Entry, FileStat, FileSystem, WritableFile, WriteMode, WriteOptions
from modfs.errors import AlreadyExists, Changed, InvalidArgument, NotFound
from modfs.object_store import ObjectStore

__all__ = ["MemoryFileSystem", "modfs_filesystems"]

# By scheme and authority. The objects outlive a filesystem instance, which `configure` replaces.
_stores: dict[tuple[str, str], dict[str, tuple[bytes, FileStat]]] = {}
_versions = itertools.count(1)
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class MemoryFileSystem(ObjectStore):
    """Each authority is a store of its own. A forked child goes on with a private copy.

    Its methods take the arguments, and raise the errors, that `ObjectStore` describes.

    Args:
        scheme: The scheme that it serves.
        authority: The store's name. Instances with the same scheme and authority share their files.
        options: It has none of its own.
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
        | Capability.IMPLICIT_DIRECTORIES
        | Capability.FORK_SAFE
        | Capability.CONDITIONAL_WRITE
        | Capability.CLONE
    )

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        super().__init__(scheme, authority, options)
        self._objects = _stores.setdefault((scheme, authority), {})

    def head(self, key: str) -> FileStat:
        return self._get(key)[1]

    def list_objects(self, prefix: str, shallow: bool) -> Iterator[Entry]:
        with _lock:
            objects = self._objects.copy()
        for key, (_, stat) in objects.items():
            if key.startswith(prefix):
                yield Entry(key, is_dir=False, stat=stat)

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        data, now = self._objects.get(key, (b"", None))
        if now is not stat:
            raise Changed("the file was replaced or deleted after it was opened")
        buffer[:] = memoryview(data)[offset : offset + len(buffer)]
        return len(buffer)

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        content = bytes(data)
        with _lock:
            if options.mode is WriteMode.CREATE and key in self._objects:
                raise AlreadyExists("the file exists")
            if options.if_version is not None:
                if key not in self._objects:
                    raise Changed("the file was deleted after its version was read")
                self._expect(key, options.if_version)
            self._set(key, content)

    def delete(self, key: str) -> None:
        with _lock:
            self._get(key)
            del self._objects[key]

    def directory_identity(self, prefix: str) -> Hashable:
        return self.uri(f"/{prefix}")

    def read_bytes(self, path: str, offset: int, length: int | None) -> bytes:
        with self.expecting_file(path) as key:
            return self._get(key)[0][offset : None if length is None else offset + length]

    def open_append(self, path: str) -> WritableFile:
        return _Appender(self, self.file_key(path))

    def delete_version(self, path: str, version: Hashable) -> None:
        with _lock, self.expecting_file(path) as key:
            self._expect(key, version)
            del self._objects[key]

    def open_region(self, path: str, copy_on_write: bool) -> memoryview:
        data = self.read_bytes(path, 0, None)
        if not data:
            raise InvalidArgument("an empty file cannot be mapped")
        return memoryview(bytearray(data) if copy_on_write else data)

    def clone(self, source_path: str, path: str) -> None:
        with _lock, self.expecting_file(source_path) as key:
            self._set(self.file_key(path), self._get(key)[0])

    def rename(self, source_path: str, path: str, durable: bool) -> None:
        with _lock, self.expecting_file(source_path) as key:
            self._set(self.file_key(path), self._get(key)[0])
            del self._objects[key]

    def _get(self, key: str) -> tuple[bytes, FileStat]:
        with _lock:
            if key not in self._objects:
                raise NotFound("no such file", self.uri(f"/{key}"))
            return self._objects[key]

    def _expect(self, key: str, version: Hashable) -> None:
        if self._get(key)[1].version != version:
            raise Changed("the file was changed after its version was read")

    def _set(self, key: str, data: bytes) -> None:
        identity = self.uri(f"/{key}")
        stat = FileStat(len(data), time.time_ns(), False, next(_versions), identity)
        self._objects[key] = data, stat


class _Appender(WritableFile):
    def __init__(self, fs: MemoryFileSystem, key: str) -> None:
        self._fs = fs
        self._key = key
        self._pending = bytearray()
        self._position = len(self._content())

    def write(self, data: memoryview) -> None:
        self._pending += data
        self._position += len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        with _lock:
            if self._pending or self._key not in self._fs._objects:
                self._fs._set(self._key, self._content() + self._pending)
        self._pending.clear()

    def commit(self) -> None:
        self.flush()

    def abort(self) -> None:
        self._pending.clear()

    def _content(self) -> bytes:
        return self._fs._objects.get(self._key, (b"", None))[0]


@modfs.hookimpl
def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
    """Offer `memory://` to modfs, which calls this hook when it loads the plugin."""
    return {"memory": MemoryFileSystem}
