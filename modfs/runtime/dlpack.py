"""Tensors of memory that the runtime did not allocate. `Tensor.__dlpack__` is the way back."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from modfs.errors import InvalidArgument, Unimplemented
from modfs.runtime.devices import capsules
from modfs.runtime.devices.base import CPU, Device, cpu
from modfs.runtime.execution.buffers import Buffer
from modfs.runtime.execution.context import scopes
from modfs.runtime.specs import Array, as_dtype
from modfs.runtime.tensors import Tensor, adopt


def from_dlpack(source: Any, *, copy: bool | None = None) -> Tensor:
    """Return a tensor that shares another library's memory. The runtime never writes to it.

    Args:
        source: An object with `__dlpack__`, or a DLPack capsule, which is consumed.
        copy: With True nothing is shared. With None, a layout that is not compact and row-major is
            copied, and so is host memory if another device than a CPU is chosen. With False these
            are refused.

    Raises:
        InvalidArgument: The source does not support DLPack or refuses to export, the capsule is
            consumed already, the runtime lacks the dtype, or `copy` is False and a copy is needed.
        Unimplemented: No device of the context imports from where the memory is.
    """
    place = _place(source)
    if place[0] not in capsules.HOST_KINDS:
        return _from_device(source, place, copy)
    device = _host_device(copy=copy)  # Refuse while a capsule is still of use to the caller.
    return _from_host(capsules.unpack(capsules.capsule_of(source, copy=copy)), device, copy=copy)


def _place(source: Any) -> tuple[int, int]:
    if capsules.is_capsule(source):
        header = capsules.header_of(source)
        return header.device_kind, header.device_index
    if not (hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__")):
        raise InvalidArgument(f"a {type(source).__name__} does not support DLPack; see rt.tensor")
    kind, index = source.__dlpack_device__()
    return int(kind), int(index)


def _from_device(source: Any, place: tuple[int, int], copy: bool | None) -> Tensor:
    context = scopes.context
    for device in map(context._find, context.devices()):
        if device.dlpack_device == place:
            data, spec = device.from_dlpack(source, copy=copy)
            return Tensor(Buffer(device, spec, data))
    raise Unimplemented(f"the context has no device for DLPack's device {place}")


class _BorrowedMemory:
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
    """Return a tensor of host memory, without a copy. The runtime never writes to it.

    Args:
        memory: An address, or an object with a buffer, such as an `mmap`. It is row-major.
        dtype: A name or a NumPy dtype, in this machine's byte order.
        shape: The sizes.
        deallocator: Called with no arguments, exactly once: when the last tensor, view, export and
            pending op that uses the memory has gone, or at once if this call fails.

    Raises:
        InvalidArgument: The buffer is too small, the address, dtype or shape is not valid, the
            deallocator cannot be called, or the chosen device is not a CPU.
    """
    if deallocator is not None and not callable(deallocator):
        raise InvalidArgument(f"the deallocator {deallocator!r:.60} cannot be called")
    borrowed = _BorrowedMemory(deallocator)
    try:
        device = _host_device(copy=False)
        return _from_host(_array(borrowed, memory, dtype, shape), device, copy=False)
    except BaseException:
        borrowed.end()
        raise


def _array(borrowed: _BorrowedMemory, memory: Any, dtype: Any, shape: Iterable[int]) -> Array:
    known = as_dtype(dtype)
    try:
        if not np.dtype(dtype).isnative:
            raise ValueError("its bytes are not in this machine's order")
        sizes = tuple(map(operator.index, shape))
        if min(sizes, default=0) < 0:
            raise ValueError("a dimension is negative")
        return (
            borrowed.bytes_of(memory, math.prod(sizes) * known.itemsize).view(known).reshape(sizes)
        )
    except (BufferError, OverflowError, TypeError, ValueError) as error:
        given = f"this {type(memory).__name__} as {known} of shape {shape}"
        raise InvalidArgument(f"cannot wrap {given}: {error}") from None


def _from_host(array: Array, device: Device, *, copy: bool | None) -> Tensor:
    """Return a tensor of somebody else's array."""
    if not copy and isinstance(device, CPU) and array.flags.c_contiguous:
        return adopt(array, device, owned=False)
    return adopt(np.array(array, order="C"), device)


def _host_device(*, copy: bool | None) -> Device:
    """Return the device to which host memory is imported."""
    device = scopes.chosen_device() or cpu(0)
    if copy is False and not isinstance(device, CPU):
        raise InvalidArgument(f"host memory cannot reach {device.name} without a copy")
    return device
