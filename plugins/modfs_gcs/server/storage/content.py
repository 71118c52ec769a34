"""An object's bytes, kept in the buffers that they arrived in and never copied."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import google_crc32c

# CRC32C is arithmetic on polynomials over GF(2), with the bits reversed: the top bit is x**0.
_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31


@dataclass(frozen=True, eq=False)
class Content:
    """Immutable bytes and their checksums. Copies and compositions share the chunks."""

    chunks: tuple[memoryview, ...] = ()
    size: int = 0
    crc: int = 0

    @staticmethod
    def join(parts: Iterable["Content"]) -> "Content":
        """Concatenate without reading a byte."""
        chunks: list[memoryview] = []
        size = crc = 0
        for part in parts:
            chunks += part.chunks
            size += part.size
            crc = _append_zeros(crc, part.size) ^ part.crc
        return Content(tuple(chunks), size, crc)

    def extended(self, chunk: memoryview) -> "Content":
        if not chunk:
            return self
        crc = google_crc32c.extend(self.crc, chunk)
        return Content((*self.chunks, chunk), self.size + len(chunk), crc)

    def between(self, start: int, stop: int) -> Iterator[memoryview]:
        offset = 0
        for chunk in self.chunks:
            if offset >= stop:
                return
            if offset + len(chunk) > start:
                yield chunk[max(start - offset, 0) : stop - offset]
            offset += len(chunk)

    @property
    def crc32c(self) -> str:
        return base64.b64encode(self.crc.to_bytes(4, "big")).decode()

    @cached_property
    def md5(self) -> str:
        digest = hashlib.md5(usedforsecurity=False)
        for chunk in self.chunks:
            digest.update(chunk)
        return base64.b64encode(digest.digest()).decode()


def _append_zeros(crc: int, count: int) -> int:
    """What `crc` contributes to the checksum of a message that runs on for `count` bytes."""
    for bit in range(count.bit_length()):
        if count >> bit & 1:
            crc = _multiply(crc, _x_to_the(8 << bit))
    return crc


@cache
def _x_to_the(power_of_two: int) -> int:
    if power_of_two == 1:
        return _ONE >> 1
    root = _x_to_the(power_of_two // 2)
    return _multiply(root, root)


def _multiply(a: int, b: int) -> int:
    product = 0
    for degree in range(32):
        if a & _ONE >> degree:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
