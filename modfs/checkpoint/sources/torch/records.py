"""The records of a zip archive, which may be a part of a larger file.

`zipfile` forgives what must be noticed here: it drops entries that a damaged length swallows, and
takes the last of several archives for the whole file. Nor does it say where a record's bytes lie.
"""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from modfs.checkpoint.sources.torch.ranges import BLOCK_SIZE, Reader, Span
from modfs.errors import DataLoss, Unimplemented

ZIP_SIGN = b"PK\x03\x04"
MAX_DIRECTORY_SIZE = 256 << 20

_HEADER = struct.Struct("<4s2xHH16xHH")
_ENTRY = struct.Struct("<4s6xH4xIIIHHH8xI")
_END = struct.Struct("<4s6xHII2x")
_END64 = struct.Struct("<4s28xQQQ4s16x")  # With the locator that follows it.
_IN_ZIP64 = 0xFFFFFFFF
_STORED, _DEFLATED = 0, 8
_ENCRYPTED = 1
_MAX_DEFLATE_RATIO = 1032
_TAILS = 2048, (1 << 16) + _END64.size + _END.size


@dataclass(eq=False, slots=True)
class ZipRecord:
    """Bytes that lie together in a file, after a header."""

    file: str
    header: int
    end: int
    """Where the next record begins."""
    size: int
    packed: int
    crc: int | None = None
    method: int = _STORED
    name: bytes = b""
    archive: Span | None = None
    """None before PyTorch 1.6, when the header was a count of elements, here kept in `name`."""

    @property
    def is_stored(self) -> bool:
        return self.method == _STORED

    @property
    def span(self) -> Span:
        """What to fetch beforehand: all of a small record, and nothing of a large one."""
        is_small = self.end - self.header <= BLOCK_SIZE
        return Span(self.file, self.header, self.end if is_small else self.header)

    def locate(self, reader: Reader) -> int:
        """Check the header, and return where the bytes begin."""
        if self.archive is None:
            if reader.read(self.header, len(self.name)) != self.name:
                raise _damaged("a storage is not of the size that the pickle gives")
            return self.header + len(self.name)
        header = reader.read(self.header, _HEADER.size + len(self.name))
        sign, flags, method, name_size, extra_size = _HEADER.unpack_from(header)
        start: int = self.header + len(header) + extra_size
        if (
            (sign, method, name_size) != (ZIP_SIGN, self.method, len(self.name))
            or header[_HEADER.size :] != self.name
            or start + self.packed > self.end
        ):
            raise _damaged(f"the header of {self} disagrees with the zip directory")
        if method not in (_STORED, _DEFLATED):
            raise Unimplemented(f"this zip archive is compressed by method {method}, not deflate")
        if flags & _ENCRYPTED and self.packed > self.size:
            raise Unimplemented("this zip archive is encrypted")
        return start

    def refresh(self, reader: Reader) -> None:
        """Consult the directory again, since the bad read may have been of that."""
        if reader.is_second and self.archive:
            fresh = read_directory(reader, self.archive).get(self.name)
            if fresh is None or fresh.size != self.size:
                raise _damaged(f"the zip directory lacks {self}")
            self.header, self.end, self.packed = fresh.header, fresh.end, fresh.packed
            self.crc, self.method = fresh.crc, fresh.method

    def blocks(self, reader: Reader) -> Iterator[memoryview]:
        """Yield the contents, `BLOCK_SIZE` at a time."""
        start = self.locate(reader)
        pieces = (
            reader.read(start + at, min(BLOCK_SIZE, self.packed - at))
            for at in range(0, self.packed, BLOCK_SIZE)
        )
        return pieces if self.is_stored else self._inflate(pieces)

    def contents(self, reader: Reader, verify: bool) -> bytes:
        data = b"".join(self.blocks(reader))
        if verify:
            self.check(data)
        return data

    def check(self, data: bytes | memoryview) -> None:
        if self.crc not in (None, zlib.crc32(data)):
            raise _damaged(f"{self} fails its CRC")

    def _inflate(self, pieces: Iterator[memoryview]) -> Iterator[memoryview]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        for at in range(0, self.size, BLOCK_SIZE):
            block, size = bytearray(), min(BLOCK_SIZE, self.size - at)
            while len(block) < size:
                piece = inflater.unconsumed_tail or next(pieces, b"")
                try:
                    part = inflater.decompress(piece, size - len(block))
                except zlib.error as error:
                    raise _damaged(f"{self} cannot be inflated ({error})") from None
                if not part and (inflater.eof or not piece):
                    raise _damaged(f"{self} inflates to less than its size")
                block += part
            yield memoryview(block)

    def __str__(self) -> str:
        return f"the record {self.name.decode(errors='replace')!r:.120}"


def read_directory(reader: Reader, archive: Span) -> dict[bytes, ZipRecord]:
    """Return an archive's records by name, in the order in which they lie."""
    number, start, size = _find_directory(reader, archive)
    if size > MAX_DIRECTORY_SIZE:
        raise DataLoss(
            f"the zip directory has {size} bytes, over the limit of {MAX_DIRECTORY_SIZE}"
        )
    try:
        listed = list(_entries(bytes(reader.read(start, size)), archive, start))
    except struct.error:
        raise _damaged("the zip directory is malformed") from None
    listed.sort(key=lambda record: record.header)
    records = {record.name: record for record in listed}
    if not len(listed) == len(records) == number:
        raise _damaged(f"the zip directory does not hold the {number} names that it counts")
    for record, following in pairwise(listed):
        record.end = following.header
    has_crcs = any(record.crc for record in listed)  # Saving can leave them out.
    for record in listed:
        if record.header + _HEADER.size + len(record.name) + record.packed > record.end:
            raise _damaged(f"{record} overlaps the next")
        if record.is_stored and record.size > record.packed:
            raise _damaged(f"{record} claims more bytes than it has")
        if record.method == _DEFLATED and record.size > record.packed * _MAX_DEFLATE_RATIO:
            raise _damaged(f"{record} claims more bytes than it can inflate to")
        if not has_crcs:
            record.crc = None
    return records


def _find_directory(reader: Reader, archive: Span) -> tuple[int, int, int]:
    """Return the number of entries, and the start and size of the directory."""
    for length in _TAILS:
        base = max(archive.start, archive.stop - length)
        reader.hold(base, archive.stop)
        tail = bytes(reader.read(base, archive.stop - base))
        at = tail.rfind(b"PK\x05\x06", 0, max(0, len(tail) - _END.size + 4))
        if at >= (0 if base == archive.start else _END64.size):
            break
    else:
        raise DataLoss("the file is damaged, cut short or only partly downloaded: no zip directory")
    _, number, size, offset = _END.unpack_from(tail, at)
    if at >= _END64.size:
        sign, *wide, locator = _END64.unpack_from(tail, at - _END64.size)
        if (sign, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            (number, size, offset), at = wide, at - _END64.size
    if archive.start + offset + size != base + at:
        raise _damaged("its zip directory is out of place, as when it holds several archives")
    return number, archive.start + offset, size


def _entries(directory: bytes, archive: Span, end: int) -> Iterator[ZipRecord]:
    at = 0
    while at < len(directory):
        sign, method, crc, packed, size, *lengths, offset = _ENTRY.unpack_from(directory, at)
        if sign != b"PK\x01\x02":
            raise struct.error
        extra = at + _ENTRY.size + lengths[0]
        name = directory[at + _ENTRY.size : extra]
        if _IN_ZIP64 in (size, packed, offset):
            size, packed, offset = _widen(
                directory[extra : extra + lengths[1]], size, packed, offset
            )
        at += _ENTRY.size + sum(lengths)
        header = archive.start + offset
        yield ZipRecord(archive.file, header, end, size, packed, crc, method, name, archive)


def _widen(extra: bytes, *values: int) -> list[int]:
    """Replace the values that did not fit in 32 bits with those of the zip64 field."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(_IN_ZIP64)}Q", extra, at + 4))
    return [next(wide) if value == _IN_ZIP64 else value for value in values]


def _damaged(reason: str) -> DataLoss:
    return DataLoss(f"the file is damaged: {reason}")


def join_crcs(crcs: Iterable[int], size: int) -> int:
    """Return the CRC of `size` bytes, from those of their blocks. Threads can then share them."""
    total = 0
    for at, crc in zip(range(0, size, BLOCK_SIZE), crcs, strict=True):
        total = _multiply(total, _x_to_the(8 * min(BLOCK_SIZE, size - at))) ^ crc
    return total


@functools.lru_cache(1024)
def _x_to_the(power: int) -> int:
    if power < 32:
        return 1 << 31 - power
    return _multiply(_x_to_the(power // 2), _x_to_the(power - power // 2))


def _multiply(a: int, b: int) -> int:
    """Multiply polynomials modulo CRC-32's. The highest bit is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ 0xEDB88320 * (b & 1)
    return product
