"""A part of an upload that stays on the disk until it is sent."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from modfs.abi import RandomAccessFile
from modfs.errors import Changed, Error, NotFound
from modfs.object_store import crc32c

_T = TypeVar("_T")

_PIECE_SIZE = 1024 * 1024


class _Unreadable(Exception):
    """Ends an attempt. It is no `OSError`, which an HTTP client would take for its socket's."""


class FileRange:
    """Bytes of a local file, for one thread. Only modfs makes one.

    It has a length, and gives its bytes by slice or, when iterated, in pieces. Each is read from
    the file when it is taken, and is valid until the next. If that fails, the attempt ends, and
    modfs raises the file's own error, whatever the store's client has made of it.

    Args:
        reader: The file.
        offset: Where the range starts.
        size: Its length.
        uri: The file's URI, for errors.
    """

    def __init__(self, reader: RandomAccessFile, offset: int, size: int, uri: str) -> None:
        self._reader = reader
        self._offsets = range(offset, offset + size)
        self._uri = uri
        self._buffer = memoryview(b"")
        self._crc: int | None = None
        self._failure: Error | None = None

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, span: slice) -> memoryview:
        offsets = self._offsets[span]
        if len(self._buffer) < len(offsets):
            self._buffer = memoryview(bytearray(len(offsets)))
        if piece := self._buffer[: len(offsets)]:
            try:
                read_exactly(self._reader, offsets.start, piece, self._uri)
            except Error as error:
                self._failure = error
                raise _Unreadable(str(error)) from None
        return piece

    def __iter__(self) -> Iterator[memoryview]:
        return (self[start : start + _PIECE_SIZE] for start in range(0, len(self), _PIECE_SIZE))

    def crc32c(self) -> int:
        """Read the range, and return its checksum. Call this for each attempt at sending it.

        Raises:
            Changed: An earlier call found other bytes, which is why the server refused them.
        """
        crc = 0
        for piece in self:
            crc = crc32c.extend(crc, piece)
        if self._crc not in (None, crc):
            raise Changed("the file was written to while it was copied", self._uri)
        self._crc = crc
        return crc


def send_blaming_file(part: FileRange, send: Callable[[], _T]) -> _T:
    """Call `send`. If it failed because `part` could not be read, raise the reason for that."""
    try:
        return send()
    except Exception:
        if part._failure is None:
            raise
    failure, part._failure = part._failure, None
    raise failure


def read_exactly(reader: RandomAccessFile, offset: int, buffer: memoryview, uri: str) -> None:
    with deletion_as_change(uri):
        count = reader.read_into(offset, buffer)
    if count < len(buffer):
        raise Changed("the file shrank while it was copied", uri)


@contextmanager
def deletion_as_change(uri: str) -> Iterator[None]:
    """From a part's thread, `NotFound` would mean that the upload is gone."""
    try:
        yield
    except NotFound as error:
        raise Changed("the file was deleted while it was copied", uri) from error
