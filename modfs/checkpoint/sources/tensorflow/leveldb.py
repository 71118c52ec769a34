"""LevelDB's table files and the protobuf wire format, as far as TensorFlow's index uses them.

Malformed input raises `ValueError`.
"""

from __future__ import annotations

from collections.abc import Iterator

import google_crc32c

from modfs.checkpoint.sources.tensorflow import snappy
from modfs.errors import DataLoss, Unimplemented

MAX_EXPANDED_INDEX = 1 << 28
_PLAIN, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 22  # Three bytes can stand for 64.
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48
_MAX_KEY_SIZE = 1 << 16
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def mask(crc: int) -> int:
    """Return a CRC32C as LevelDB and TensorFlow store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_table(data: bytes, *, verify: bool) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_SIZE or not data.endswith(_MAGIC):
        raise ValueError("it lacks a table's footer, as when it is cut short")
    footer = _Cursor(data[-_FOOTER_SIZE:])
    consumed = expanded = 0

    def block(handle: _Cursor) -> bytes:
        nonlocal consumed, expanded
        start, size = handle.varint(), handle.varint()
        consumed += size
        if max(start + size + 5, consumed) > len(data) - _FOOTER_SIZE:
            raise ValueError("its blocks do not fit in the file")
        stop = start + size
        stored = int.from_bytes(data[stop + 1 : stop + 5], "little")
        if verify and mask(google_crc32c.value(data[start : stop + 1])) != stored:
            raise ValueError(f"the block at byte {start} fails its checksum")
        if data[stop] == _PLAIN:
            return data[start:stop]
        if data[stop] != _SNAPPY:
            raise Unimplemented(f"the index is compressed by the unknown method {data[stop]}")
        packed = _Cursor(data[start:stop])
        claimed = packed.varint()
        if claimed > size * _MAX_SNAPPY_RATIO:
            raise ValueError(f"the block at byte {start} claims {claimed} bytes")
        expanded += claimed
        if expanded > MAX_EXPANDED_INDEX:
            raise DataLoss(f"the index expands past the limit of {MAX_EXPANDED_INDEX} bytes")
        return snappy.decompress(packed.rest(), claimed)

    block(footer)  # It would list filters. TensorFlow writes none.
    return {
        key: value
        for _, handle in _records(block(footer))
        for key, value in _records(block(_Cursor(handle)))
    }


def _records(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    restarts = int.from_bytes(block[-4:], "little")
    if 4 * (restarts + 1) > len(block):
        raise ValueError("a block is shorter than its list of restarts")
    cursor, key = _Cursor(block[: -4 * (restarts + 1)]), b""
    while cursor:
        shared, unshared, size = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key) or shared + unshared > _MAX_KEY_SIZE:
            raise ValueError(f"a key is malformed, or longer than {_MAX_KEY_SIZE} bytes")
        key = key[:shared] + cursor.take(unshared)
        yield key, cursor.take(size)


class Message:
    """A protobuf message, whose fields are asked for by number."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._parts: dict[int, list[bytes]] = {}
        cursor = _Cursor(data)
        while cursor:
            field, wire = divmod(cursor.varint(), 8)
            if wire == _VARINT:
                self._numbers[field] = cursor.varint()
            elif wire == _DELIMITED:
                self._parts.setdefault(field, []).append(cursor.take(cursor.varint()))
            elif wire in _FIXED_SIZES:
                self._numbers[field] = int.from_bytes(cursor.take(_FIXED_SIZES[wire]), "little")
            else:
                raise ValueError(f"a field has the unknown wire type {wire}")

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, default)

    def messages(self, field: int) -> list[Message]:
        return [Message(part) for part in self._parts.get(field, ())]

    def message(self, field: int) -> Message:
        return Message(b"".join(self._parts.get(field, ())))


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise ValueError("a record is cut short")
        return self._data[start : self._at]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self._at)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is longer than 64 bits")
