"""Memory that bytes pass through on their way from a file to an array."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from modfs.checkpoint.format.tensors import SMALL, bytes_of
from modfs.dtypes import Array


class Scratch:
    """Buffers of one size, made as they are needed. With `count` lent, the next thread waits."""

    def __init__(self, size: int, count: int = 1) -> None:
        self._size = size
        self._turns = threading.Semaphore(count)
        self._spare: list[Array] = []

    @classmethod
    def for_device(cls, size: int, count: int) -> Self:
        """Make the buffers as one array, which gets huge pages: a device fills those faster."""
        scratch = cls(size, count)
        scratch._spare += list(np.empty((count, size + mmap.PAGESIZE), np.uint8))
        return scratch

    @contextmanager
    def lend(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield room for the bytes `start:stop` of a file, in line with them."""
        with self._turns:
            try:
                buffer = self._spare.pop()
            except IndexError:
                buffer = np.empty(self._size + mmap.PAGESIZE, np.uint8)
            at = _shift(buffer, start)
            yield buffer.data[at : at + stop - start]
            self._spare.append(buffer)


def is_in_line(memory: Array, offset: int) -> bool:
    """Whether memory lies in its page as a file's offset does, so that a disk can fill it."""
    return _shift(memory, offset) == 0


def _shift(memory: Array, offset: int) -> int:
    return (offset - memory.ctypes.data) % mmap.PAGESIZE


def copy_into(out: Array, data: memoryview) -> None:
    if len(data) >= SMALL:
        bytes_of(out)[:] = np.frombuffer(data, np.uint8)  # This lets other threads run meanwhile.
    elif out.dtype.isbuiltin == 1:  # Only NumPy's own dtypes have a memoryview.
        out.data.cast("B")[:] = data
    else:
        bytes_of(out).data[:] = data
