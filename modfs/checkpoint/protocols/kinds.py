"""What a library implements to have its arrays saved and loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from modfs.checkpoint.format.tensors import Shape
from modfs.checkpoint.protocols.hosts import Host
from modfs.dtypes import Array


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
        """Return the array's contents on the host, with any strides, and uncopied if possible."""

    @abstractmethod
    def from_numpy(self, array: Array, device: Any) -> Any:
        """Take over a fresh, writable array. `device` is the user's, and None for the host."""

    def identity(self, array: Any) -> Hashable:
        """Return what is equal for an array and those tied to it, among one dtype and shape."""
        return id(array)

    def variant(self, array: Any) -> ArrayKind:
        """Return the kind for one array, where its class does not settle that."""
        return self

    def region(self, array: Any) -> tuple[Shape | None, Any]:
        """Return the offsets of this process's part of the array (None for all), and that part.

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

    def on_accelerator(self, array: Any) -> bool:
        """Whether an asynchronous save copies the array with `download`, not with `to_numpy`.

        A kind that says so overrides `pinned_memory` and `download` too.
        """
        return False

    def pinned_memory(self, size: int) -> Array:
        """Return `size` bytes of host memory that `download` fills quickly, as a uint8 vector.

        Raise `MemoryError` if there is none. The memory is kept for later saves.
        """
        raise NotImplementedError

    def download(self, copies: Sequence[tuple[Any, Array]]) -> None:
        """Make the copies, each from an array to a uint8 vector in row-major order, and wait."""
        raise NotImplementedError

    def host(self, array: Any) -> Host | None:
        """Return the other process that holds the array, if any, to write and read it there.

        A kind that returns one overrides `to_handle` and `assign_handle` too.
        """
        return None

    def to_handle(self, array: Any) -> Any:
        """Return the host's handle to the array's contents as they are now, which never change."""
        raise NotImplementedError

    def assign_handle(self, array: Any, handle: Any) -> Any:
        """Do as `assign` does, with the values of a handle, which are on the array's host."""
        raise NotImplementedError
