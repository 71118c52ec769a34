"""What the kinds of PyTorch and JAX do beyond `ArrayKind`, for arrays that lie on devices."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeGuard

from modfs.checkpoint.format.tensors import Box
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.dtypes import Array


class QueuedKind(ArrayKind):
    """Its devices work through a queue for each thread. Its arrays can be sliced there."""

    @abstractmethod
    def settle(self, arrays: Sequence[Any]) -> None:
        """Wait for the work that this thread has queued, so that any thread may read the arrays."""


class SpreadKind(ArrayKind):
    """A process may hold any number of an array's boxes, and other processes the rest."""

    @abstractmethod
    def boxes(self, array: Any) -> Sequence[Box] | None:
        """Return this process's distinct boxes, or None if the array is this process's alone."""

    @abstractmethod
    def parts(self, array: Any) -> dict[Box, Any]:
        """Return an array for each of those."""

    @abstractmethod
    def place(self, array: Any, box: Box, values: Array) -> Any:
        """Put fresh values wherever the array has this box."""

    @abstractmethod
    def assemble(self, array: Any, placed: Sequence[Any]) -> Any:
        """Return an array like this one, from what `place` returned for every box."""


# Asked once for each array. `isinstance` is several times slower, since the classes are abstract.


def is_queued(kind: ArrayKind) -> TypeGuard[QueuedKind]:
    return QueuedKind in type(kind).__mro__


def is_spread(kind: ArrayKind) -> TypeGuard[SpreadKind]:
    return SpreadKind in type(kind).__mro__
