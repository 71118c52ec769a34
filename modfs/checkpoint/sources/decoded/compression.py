"""Decompressing a little at a time, so that no claim in a file decides how much is held.

Malformed input raises `ValueError`.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any

from modfs.checkpoint.sources.decoded.extents import RUN_SIZE
from modfs.checkpoint.sources.decoded.extras import library

MAX_RATIO = 1 << 16
"""More than any of these codecs can shrink its input by."""
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class _Feed:
    """Gives zstandard blocks as a file would."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks

    def read(self, size: int) -> bytes:
        return next(self._blocks, b"")


def unzstd(blocks: Iterator[bytes]) -> Iterator[bytes]:
    zstandard = library("zstandard", "Zstandard, as in Orbax checkpoints,", "orbax")
    reader = zstandard.ZstdDecompressor().stream_reader(_Feed(blocks), read_across_frames=True)
    try:
        while data := reader.read(RUN_SIZE):
            yield data
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


def inflate(blocks: Iterator[bytes], wbits: int = _GZIP_OR_ZLIB) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits)
    try:
        for block in blocks:
            while data := inflater.decompress(block, RUN_SIZE):
                yield data
                block = inflater.unconsumed_tail
    except zlib.error as error:
        raise ValueError(error) from None
    if not inflater.eof:
        raise ValueError("the compressed bytes are cut short")


CODECS: dict[Any, Callable[[Iterator[bytes]], Iterator[bytes]]] = {
    None: iter,
    "zstd": unzstd,
    "gzip": inflate,
    "zlib": inflate,
}
