"""Turning blocks of bytes into runs of elements, and putting those in their places."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.tensors import Box
from modfs.checkpoint.sources.decoded.extents import Extent, ExtentFiles
from modfs.dtypes import Array

Run: TypeAlias = tuple[int, Array]
"""Neighbouring elements of a part, as the place of the first and a flat array."""
Decoder: TypeAlias = Callable[[int, int], Iterator[Run]]
"""Yields runs, in order, that cover at least the elements `start:stop` of a part.

One that cannot begin in the middle, or has a checksum to compare at the end, yields them all.
"""


class Part(NamedTuple):
    """A box of a tensor that is stored, and decoded, in one go."""

    box: Box
    """It may overhang the tensor's edge."""
    decode: Decoder
    is_column_major: bool = False


def runs_of(
    blocks: Iterable[bytes], dtype: np.dtype[Any], first: int = 0, swaps: bool = False
) -> Iterator[Run]:
    """View blocks, which may end within an element, as runs. `swaps` reverses the byte order."""
    rest = b""
    for block in blocks:
        data = rest + block
        count = len(data) // dtype.itemsize
        rest = data[count * dtype.itemsize :]
        if count:
            values = np.frombuffer(data, np.uint8, count * dtype.itemsize)
            if swaps:
                width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
                values = values.view(f"u{width}").byteswap()
            yield first, values.view(dtype)
            first += count


def plain(
    files: ExtentFiles, extents: Sequence[Extent], dtype: np.dtype[Any], swaps: bool = False
) -> Decoder:
    """Return the decoder of elements that lie as they are, in one range after another."""

    def blocks(start: int, stop: int) -> Iterator[bytes]:
        for extent in extents:
            yield from files.blocks(extent.within(start, stop))
            start, stop = start - extent.size, stop - extent.size

    size = dtype.itemsize
    return lambda start, stop: runs_of(blocks(start * size, stop * size), dtype, start, swaps)


class Cursor:
    """A part that is being decoded. Each region that it fills must come after the one before."""

    def __init__(self, part: Part, wanted: Box) -> None:
        self._turns = part.is_column_major
        self._box = self._oriented(part.box)
        self._runs = part.decode(*boxes.span(self._oriented(wanted), self._box))
        self._run: Run = 0, np.empty(0)

    def fill(self, out: Array, region: Box) -> None:
        """Copy what the part has of `region` into the array that stands for it."""
        out, region = out.T if self._turns else out, self._oriented(region)
        common = boxes.intersect(self._box, region)
        assert common
        start, stop = boxes.span(common, self._box)
        while True:
            first, values = self._run
            at = max(first, start)
            flat = values[at - first : max(0, stop - first)]
            for box in boxes.boxes_of_range(self._box.shape, at, at + len(flat)):
                placed, size = boxes.shift(box, self._box.offsets), math.prod(box.shape)
                held, flat = flat[:size].reshape(box.shape), flat[size:]
                if shared := boxes.intersect(placed, common):
                    found = boxes.part(held, shared, placed.offsets)
                    boxes.part(out, shared, region.offsets)[...] = found
            if first + len(values) >= stop:
                return
            self._run = next(self._runs)

    def finish(self) -> None:
        """Decode the rest, if a checksum needs it."""
        for _ in self._runs:
            pass

    def _oriented(self, box: Box) -> Box:
        return Box(box.offsets[::-1], box.shape[::-1]) if self._turns else box
