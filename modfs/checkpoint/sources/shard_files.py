"""The open files of one checkpoint."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from modfs.abi import RandomAccessFile
from modfs.checkpoint.format import diagnosis
from modfs.errors import DataLoss, IsADirectory, NotADirectory, NotFound
from modfs.files.location import Location

MAX_OPEN_FILES = 128


class ShardFiles:
    """Opens files on first use, and holds them, so that a local one outlives its deletion."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self._held: dict[str, RandomAccessFile] = {}
        self._lock = threading.Lock()

    @contextmanager
    def open(self, name: str) -> Iterator[RandomAccessFile]:
        try:
            if file := self._held.get(name):
                yield file
                return
            file = self.directory.child(name).open_read()
            with self._lock:
                is_held = len(self._held) < MAX_OPEN_FILES and name not in self._held
                if is_held:
                    self._held[name] = file
            if is_held:
                yield file
            else:
                with closing(file):
                    yield file
        except (NotFound, NotADirectory, IsADirectory) as error:
            raise self.missing(name) from error

    def missing(self, name: str) -> DataLoss:
        return self.damage(name, "the file is missing: deleted, or never copied or downloaded")

    def damage(self, name: str, message: str) -> DataLoss:
        return DataLoss(message, self.directory.child(name).uri)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()


def read_range(file: RandomAccessFile, start: int, size: int) -> bytes:
    buffer = memoryview(bytearray(max(0, min(size, file.stat.size - start))))
    return bytes(buffer[: file.read_into(start, buffer)]) if buffer else b""


def explain_size(file: RandomAccessFile, expected: int) -> str:
    """Say why a file is not as long as it should be."""
    if what := diagnosis.identify(read_range(file, 0, diagnosis.PREFIX_SIZE)):
        return f"the file is {what}"
    size = file.stat.size
    if size > expected:
        return f"the file has {size} bytes, and should have only {expected}"
    return f"the file is cut short or only partly downloaded: it has {size} of {expected} bytes"
