"""The kinds of array that a checkpoint takes and gives back."""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from modfs.checkpoint.format.tensors import Shape
from modfs.checkpoint.protocols.hosts import Host
from modfs.dtypes import DTYPES, Array
from modfs.errors import InvalidArgument, Unimplemented
from modfs.registry.installed import entry_points

ENTRY_POINT_GROUP = "modfs.array_kinds"
JAX_KEY_PREFIX = "jax-key-"
"""With a generator's name after it, the kind of JAX's typed random keys."""


class ArrayKind(ABC):
    """One library's arrays. Offer a subclass under the entry-point group `modfs.array_kinds`."""

    name: str
    """Stored in checkpoints, and taken by `framework=`. It is also the entry point's name."""

    @abstractmethod
    def owns(self, cls: type) -> bool:
        """Whether instances of `cls` are arrays of this kind."""

    @abstractmethod
    def describe(self, array: Any) -> tuple[str, Shape]:
        """Return the dtype's NumPy name and the shape. Refuse an array with `ValueError`."""

    @abstractmethod
    def to_numpy(self, array: Any) -> Array:
        """Return the contents on the host, with any strides, and uncopied if possible."""

    @abstractmethod
    def from_numpy(self, array: Array, device: Any) -> Any:
        """Take over a fresh, writable array. `device` is the user's, and None for the host."""

    def identity(self, array: Any) -> Hashable:
        """Return what is equal for tied arrays, given that their dtypes and shapes are."""
        return id(array)

    def variant(self, array: Any) -> ArrayKind:
        """Return the kind for one array, where its class does not settle that."""
        return self

    def region(self, array: Any) -> tuple[Shape | None, Any]:
        """Return the offsets of the part that this process holds (None for all), and that part.

        `is_mutable`, `memory` and `assign` are given the part.
        """
        return None, array

    def is_mutable(self, array: Any) -> bool:
        """Whether `restore` fills the array in place. Otherwise it replaces it."""
        return False

    def memory(self, array: Any) -> Array | None:
        """Return a writable view of a mutable array's own memory, if the host can address it."""
        return None

    def mark_changed(self, array: Any) -> None:  # noqa: B027
        """Take note that the array is overwritten through `memory`."""

    def assign(self, array: Any, values: Array) -> Any:
        """Return the array filled with fresh `values`, or else a new one that is placed like it."""
        return self.from_numpy(values, None)

    def host(self, array: Any) -> Host | None:
        """Return the other process that holds the array, if any, to write and read it there.

        A kind that returns one overrides `to_handle` and `assign_handle` too.
        """
        return None

    def to_handle(self, array: Any) -> Any:
        """Return the host's handle to the contents as they are now, which must never change."""
        raise NotImplementedError

    def assign_handle(self, array: Any, handle: Any) -> Any:
        """Do as `assign` does, with values that are on the array's host already."""
        raise NotImplementedError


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
        return array

    def identity(self, array: Array) -> Hashable:
        return _address(array), array.strides, array.dtype.isnative

    def is_mutable(self, array: Array) -> bool:
        return array.flags.writeable and not is_broadcast(array.shape, array.strides)

    def memory(self, array: Array) -> Array | None:
        return np.asarray(array) if array.dtype.isnative else None

    def assign(self, array: Array, values: Array) -> Array:
        if not self.is_mutable(array):
            return values
        array[...] = values
        return array


NUMPY = NumPyKind()
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _address(array: Array) -> int:
    try:  # Several times faster than NumPy's way, which counts when the arrays are many.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (BufferError, TypeError, ValueError):  # Read-only, strided, or not NumPy's own dtype.
        return array.ctypes.data


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Name a dtype of either byte order. The name of an unsupported one serves for the error."""
    return _NAMES.get(dtype if dtype.isnative else dtype.newbyteorder("=")) or str(dtype)


def is_broadcast(shape: Shape, strides: Shape) -> bool:
    """Whether several elements lie at one address, so that they cannot take different values."""
    if 0 not in strides or 0 in shape:
        return False
    return any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))


def kind_of(cls: type) -> ArrayKind | None:
    """Return the kind that owns a class, if any does."""
    return next((kind for kind in _candidates() if kind.owns(cls)), None)


@functools.cache
def kind_named(name: str) -> ArrayKind:
    """Return a built-in or installed kind. The name only picks among those, and is not imported."""
    if name == NUMPY.name:
        return NUMPY
    installed = entry_points(ENTRY_POINT_GROUP)
    try:
        if name == "torch":
            from modfs.checkpoint.frameworks.torch.arrays import TorchKind

            return TorchKind()
        if name == "jax" or name.startswith(JAX_KEY_PREFIX):
            from modfs.checkpoint.frameworks.jax.arrays import JaxKeyKind, JaxKind

            return JaxKind() if name == "jax" else JaxKeyKind(name)
        if name in installed:
            kind: ArrayKind = installed[name][0].load()()
            return kind
    except Exception as error:
        raise Unimplemented(
            f"{name} arrays are unavailable ({type(error).__name__}: {error}); "
            'framework="numpy" loads any checkpoint'
        ) from error
    known = ", ".join(sorted({"jax", "numpy", "torch", *installed}))
    raise Unimplemented(f"{name!r} is no installed kind of array; pass framework= one of {known}")


def _candidates() -> Iterator[ArrayKind]:
    yield NUMPY
    if sys.modules.get("torch"):  # Otherwise nobody holds a tensor, and importing takes seconds.
        yield kind_named("torch")
    if sys.modules.get("jax"):
        yield kind_named("jax")
    for name in sorted(entry_points(ENTRY_POINT_GROUP)):
        try:
            yield kind_named(name)
        except Unimplemented as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)
