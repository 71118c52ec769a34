"""fsspec's memory back end, whose one store is shared with every other user of fsspec."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modfs.abi import Capability, FileStat, RandomAccessFile
from modfs_fsspec.bridge.filesystem import Bridge
from modfs_fsspec.bridge.readers import RangeReader

# The back end has no lock, and its listings fail if another thread adds or deletes a file.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class MemoryBridge(Bridge):
    """An authority is a top directory of the store, made on first use."""

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        super().__init__(scheme, authority, options)
        with self.at("/") as root:
            self.fs.makedirs(root, exist_ok=True)

    def guarantees(self) -> Capability:
        # Its exclusive mode looks and then writes, so two racers can both win.
        more = Capability.ATOMIC_REPLACE | Capability.PINNED_READ | Capability.FORK_SAFE
        return super().guarantees() | more

    @contextmanager
    def at(self, path: str) -> Iterator[str]:
        with _lock, super().at(path) as name:
            yield name

    def native(self, path: str) -> str:
        return (f"/{self.authority}".rstrip("/") + path).rstrip("/")

    def describe(self, path: str, info: Mapping[str, Any]) -> FileStat:
        identity = "fsspec-memory", id(self.fs.store), self.native(path)
        return super().describe(path, info)._replace(version=info.get("created"), identity=identity)

    def publish(self, spool: str, name: str) -> None:
        # Opening would publish an empty file, and then fill it.
        self.fs.pipe_file(name, Path(spool).read_bytes())

    def open_read(self, path: str) -> RandomAccessFile:
        self.require_file(path)
        # Every opener gets the one stored object, so its position is not ours to use.
        with self.at(path) as name:
            file = self.fs.open(name, "rb")
        data = file.getvalue()
        stat = self.describe(path, {"type": "file", "size": len(data), "created": file.created})
        return RangeReader(stat, lambda start, end: data[start:end])
