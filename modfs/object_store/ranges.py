"""A part of an upload that stays on the disk until it is sent."""

from __future__ import annotations

from collections.abc import Iterator

from modfs.abi import RandomAccessFile
from modfs.errors import Changed
from modfs.object_store import crc32c

_PIECE_SIZE = 1024 * 1024


class FileRange:
    """Bytes of a local file, for one thread. Only modfs makes one.

    It has a length, and gives its bytes by slice or, when iterated, in pieces. Each is read from
    the file when it is taken, and is valid until the next. Taking one may raise `Changed`.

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

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, span: slice) -> memoryview:
        offsets = self._offsets[span]
        if len(self._buffer) < len(offsets):
            self._buffer = memoryview(bytearray(len(offsets)))
        if piece := self._buffer[: len(offsets)]:
            read_exactly(self._reader, offsets.start, piece, self._uri)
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


def read_exactly(reader: RandomAccessFile, offset: int, buffer: memoryview, uri: str) -> None:
    if reader.read_into(offset, buffer) < len(buffer):
        raise Changed("the file shrank while it was copied", uri)
