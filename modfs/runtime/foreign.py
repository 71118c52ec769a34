"""Tensors of memory that the runtime did not allocate."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.devices.base import CPU, Device, cpu
from modfs.runtime.execution.context import scopes
from modfs.runtime.specs import Array, as_dtype
from modfs.runtime.tensors import Tensor, adopt


class _Lease:
    """The base of every array over the memory, so it ends when the last view or export does."""

    def __init__(self, deallocator: Callable[[], object] | None) -> None:
        self._deallocator = deallocator
        self._pinned: Array | None = None

    def bytes_of(self, memory: Any, size: int) -> Array:
        if isinstance(memory, int):
            address = memory
            if isinstance(memory, bool) or not (1 if size else 0) <= address < 1 << 64:
                raise ValueError(f"{address} is not an address")
        else:
            self._pinned = np.frombuffer(memory, np.uint8)
            if self._pinned.size < size:
                raise ValueError(f"it has {self._pinned.size} bytes, and {size} are needed")
            address = self._pinned.ctypes.data
        # NumPy takes a null address for no array at all, even when there is nothing to read.
        layout = {"data": (address or 1, True), "shape": (size,), "typestr": "|u1", "version": 3}
        self.__array_interface__ = layout
        return np.asarray(self)

    def end(self) -> None:
        self._pinned = None  # First, or the deallocator could not close an `mmap`.
        deallocator, self._deallocator = self._deallocator, None
        if deallocator is not None:
            deallocator()

    __del__ = end


def wrap(
    memory: Any,
    dtype: Any,
    shape: Iterable[int],
    deallocator: Callable[[], object] | None = None,
) -> Tensor:
    """Return a tensor of row-major host memory: an address, or an object such as an `mmap`.

    The runtime never writes to it. `deallocator()` runs exactly once: when the last tensor, view,
    export and pending op that uses the memory has gone, or at once if this call fails.
    """
    if deallocator is not None and not callable(deallocator):
        raise InvalidArgument(f"the deallocator {deallocator!r:.60} cannot be called")
    lease = _Lease(deallocator)
    try:
        return from_host(_array(lease, memory, dtype, shape), copy=False)
    except BaseException:
        lease.end()
        raise


def _array(lease: _Lease, memory: Any, dtype: Any, shape: Iterable[int]) -> Array:
    known = as_dtype(dtype)
    try:
        if not np.dtype(dtype).isnative:
            raise ValueError("its bytes are not in this machine's order")
        sizes = tuple(map(operator.index, shape))
        if min(sizes, default=0) < 0:
            raise ValueError("a dimension is negative")
        return lease.bytes_of(memory, math.prod(sizes) * known.itemsize).view(known).reshape(sizes)
    except (BufferError, OverflowError, TypeError, ValueError) as error:
        given = f"this {type(memory).__name__} as {known} of shape {shape}"
        raise InvalidArgument(f"cannot wrap {given}: {error}") from None


def from_host(array: Array, *, copy: bool | None) -> Tensor:
    """Return a tensor of somebody else's array, on the chosen device."""
    device = host_device(copy=copy)
    if not copy and isinstance(device, CPU) and array.flags.c_contiguous:
        return adopt(array, device, owned=False)
    return adopt(np.array(array, order="C"), device)


def host_device(*, copy: bool | None) -> Device:
    """Return the device to which host memory is imported."""
    device = (scopes.chosen_device() if scopes.graph is None else None) or cpu(0)
    if copy is False and not isinstance(device, CPU):
        raise InvalidArgument(f"host memory cannot reach {device.name} without a copy")
    return device
