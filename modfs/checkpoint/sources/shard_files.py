"""The open files of one checkpoint."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import xxhash

from modfs.abi import RandomAccessFile
from modfs.checkpoint.format import diagnosis
from modfs.errors import DataLoss, IsADirectory, NotADirectory, NotFound
from modfs.files.location import Location
from modfs.files.rereading import read_settled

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

    def read_again(self, name: str, start: int, size: int, digest: bytes) -> bytes | None:
        """Return a range that has failed its checksum once, or None if it is damaged in the store.

        An open file may keep what it has read, so this goes to the store anew.
        """

        def is_sound(data: bytes) -> bool:
            return len(data) == size and xxhash.xxh3_64_digest(data) == digest

        file = self.directory.child(name)
        try:
            data = read_settled(lambda: file.read_bytes(start, size), is_sound, file.uri)
        except NotFound as error:
            raise self.missing(name) from error
        return data if is_sound(data) else None

    def missing(self, name: str) -> DataLoss:
        return self.damage(name, "the file is missing: deleted, or never copied or downloaded")

    def damage(self, name: str, message: str) -> DataLoss:
        return DataLoss(message, self.directory.child(name).uri)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()


def read_into(file: RandomAccessFile, start: int, out: memoryview) -> int:
    try:
        return file.read_into(start, out)
    except DataLoss:  # By the store's own checksum, which one bad transfer fails too.
        return file.read_into(start, out)


def read_range(file: RandomAccessFile, start: int, size: int) -> bytes:
    buffer = memoryview(bytearray(max(0, min(size, file.stat.size - start))))
    return bytes(buffer[: read_into(file, start, buffer)]) if buffer else b""


def explain_size(file: RandomAccessFile, expected: int) -> str:
    """Say why a file is not as long as it should be."""
    if what := diagnosis.identify(read_range(file, 0, diagnosis.PREFIX_SIZE)):
        return f"the file is {what}"
    size = file.stat.size
    if size > expected:
        return f"the file has {size} bytes, and should have only {expected}"
    return f"the file is cut short or only partly downloaded: it has {size} of {expected} bytes"
