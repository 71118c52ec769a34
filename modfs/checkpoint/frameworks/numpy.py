"""NumPy's arrays, in which form all others cross to and from the store."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.tensors import CHUNK_SIZE, SMALL, Box, Shape, bytes_of
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.dtypes import DTYPES, Array, dtype_name, unpacked
from modfs.errors import InvalidArgument


class NumPyKind(ArrayKind):
    name = "numpy"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray)

    def describe(self, array: Array) -> tuple[str, Shape]:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise ValueError("a masked array would lose its mask; save its data and mask apart")
        return dtype_name(array.dtype), array.shape

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def from_numpy(self, array: Array, device: Any) -> Array:
        if device is not None and str(device) != "cpu":
            raise InvalidArgument(f"NumPy arrays cannot go to {device}; pass framework= as well")
        return unpacked(array)

    def identity(self, array: Array) -> Hashable:
        if array.flags.c_contiguous and array.dtype.isnative:
            return _address(array)  # A tuple for each of very many arrays would busy the collector.
        return _address(array), array.strides, array.dtype.isnative

    def is_mutable(self, array: Array) -> bool:
        flags = array.flags
        return flags.carray or (flags.writeable and not is_broadcast(array.shape, array.strides))

    def memory(self, array: Array) -> Array | None:
        return np.asarray(array) if array.dtype.isnative else None

    def assign(self, array: Array, values: Array) -> Array:
        if not self.is_mutable(array):
            return values
        array[...] = values
        return array


NUMPY = NumPyKind()
_first_byte: Any = ctypes.c_char.from_buffer


def array_chunks(array: Array) -> Iterable[bytes | memoryview]:
    """Return an array's bytes as they are stored: its own memory, or else one chunk at a time."""
    if array.dtype.isnative and array.nbytes < SMALL:
        return (array.tobytes(),)
    if array.dtype.isnative and array.flags.c_contiguous:
        return (bytes_of(array).data,)
    part = functools.partial(boxes.part, array)
    return gather_chunks(dtype_name(array.dtype), array.shape, part, CHUNK_SIZE)


def gather_chunks(
    dtype: str, shape: Shape, part: Callable[[Box], Array], size: int
) -> Iterator[memoryview]:
    """Yield a tensor's bytes through one buffer of this size, which is filled box by box."""
    nbytes = math.prod(shape) * DTYPES[dtype].itemsize
    scratch = memoryview(bytearray(min(nbytes, size)))
    for start in range(0, nbytes, size):
        chunk = scratch[: nbytes - start]
        for box, view in boxes.view_range(chunk, DTYPES[dtype], shape, start):
            view[...] = part(box)
        yield chunk


def _address(array: Array) -> int:
    try:  # Several times faster than NumPy's way, which counts when the arrays are many.
        return ctypes.addressof(_first_byte(array))
    except (BufferError, TypeError, ValueError):  # Read-only, strided, or not NumPy's own dtype.
        return array.ctypes.data


def is_broadcast(shape: Shape, strides: Shape) -> bool:
    """Whether several elements lie at one address, so that they cannot take different values."""
    if 0 not in strides or 0 in shape:
        return False
    return any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
