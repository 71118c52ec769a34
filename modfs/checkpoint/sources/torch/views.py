"""Tensors as PyTorch stores them: strided views of a storage."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from modfs.checkpoint.format.tensors import Box, Shape
from modfs.checkpoint.sources.torch.records import ZipRecord
from modfs.dtypes import DTYPES, Array


class View(NamedTuple):
    """Where a tensor's elements lie. The offset and the strides are in bytes."""

    storage: ZipRecord | bytes
    """Bytes for a NumPy array, which lies inside the pickle."""
    dtype: str
    offset: int
    shape: Shape
    strides: Shape
    is_swapped: bool = False
    is_conjugate: bool = False
    is_negative: bool = False

    @property
    def stop(self) -> int:
        """The end of the last element."""
        if 0 in self.shape:
            return self.offset
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + DTYPES[self.dtype].itemsize

    @property
    def is_verbatim(self) -> bool:
        """Whether the bytes `offset:stop` are the tensor's own, in row-major order."""
        if self.is_swapped or self.is_conjugate or self.is_negative:
            return False
        dense = row_major(self.shape, DTYPES[self.dtype].itemsize)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def part(self, box: Box) -> View:
        skipped = sum(at * step for at, step in zip(box.offsets, self.strides, strict=True))
        return self._replace(offset=self.offset + skipped, shape=box.shape)

    def scatter(self, block: memoryview, start: int, out: Array) -> None:
        """Copy to `out` the elements that lie in a block, which begins at `start` of the storage.

        A view that crosses an edge of the block is halved until its parts do not.
        """
        stop, end = self.stop, start + len(block)
        if stop <= start or self.offset >= end:
            return
        if start <= self.offset and stop <= end:
            out[...] = self._values(block, self.offset - start)
            return
        _, axis = max((self.strides[axis], axis) for axis, n in enumerate(self.shape) if n > 1)
        offset = self.offset
        for half in np.array_split(out, 2, axis):
            self._replace(offset=offset, shape=half.shape).scatter(block, start, half)
            offset += half.shape[axis] * self.strides[axis]

    def _values(self, block: memoryview, offset: int) -> Array:
        dtype = DTYPES[self.dtype]
        values: Array = np.ndarray(self.shape, dtype, block, offset, self.strides)
        if self.is_swapped:
            width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
            values = values.ravel().view(f"u{width}").byteswap().view(dtype).reshape(self.shape)
        if self.is_conjugate:
            values = np.conjugate(values)
        return np.negative(values) if self.is_negative else values


def row_major(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))
