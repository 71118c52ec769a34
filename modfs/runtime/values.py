"""What ops take and give: Python's operators, for tensors, variables and a graph's symbols."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable
from typing import Any, Self

from modfs.caller import warn
from modfs.errors import InvalidArgument
from modfs.runtime.execution.context import device
from modfs.runtime.op import OPS, Op
from modfs.runtime.ops.indexing import getitem
from modfs.runtime.ops.shapes import reshape, transpose
from modfs.runtime.specs import DType, Shape, Spec


def _unary(name: str) -> Callable[[Value], Any]:
    return lambda self: Op._apply(OPS[name], (self,), {})


def _binary(name: str) -> Callable[[Value, Any], Any]:
    return lambda self, other: Op._apply(OPS[name], (self, other), {})


def _reflected(name: str) -> Callable[[Value, Any], Any]:
    return lambda self, other: Op._apply(OPS[name], (other, self), {})


def _by_identity(operator: str, cure: str, if_same: bool) -> Callable[[Value, Any], Any]:
    def compare(self: Value, other: Any) -> Any:
        if isinstance(other, Value):
            return if_same if self is other else NotImplemented
        if isinstance(other, numbers.Number | list | tuple) or hasattr(other, "__array__"):
            warn(
                f"`{operator}` compares a {type(self).__name__} by identity, so this is always "
                f"{not if_same}; to compare its elements, use {cure}",
                UserWarning,
            )
        return NotImplemented

    return compare


class Value:
    """A tensor, a variable or a symbol. `==` is identity, so that it can be a key; see `equal`."""

    __slots__ = ("__weakref__", "_key", "spec")
    __array_ufunc__ = None  # So that `array + value` comes here.

    spec: Spec
    _key: Hashable | None
    """What a tape knows it by. Handles that stand for one value share it."""

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        """The sizes. A symbol has None for one that is unknown, or for an unknown rank."""
        return self.spec.shape

    @property
    def ndim(self) -> int | None:
        """The number of axes. A symbol has None if that is unknown."""
        return None if self.spec.shape is None else len(self.spec.shape)

    @property
    def T(self) -> Any:
        """This value with its axes reversed, as `rt.transpose` gives it."""
        return transpose(self)

    def reshape(self, *shape: Any) -> Any:
        """Return the same elements in another shape, as `rt.reshape` does.

        Args:
            *shape: The sizes, one by one or as one sequence. One may be -1, for whatever is left.

        Raises:
            InvalidArgument: The elements do not fit the shape, or its sizes are not valid.
        """
        if not shape:
            raise InvalidArgument("reshape needs a shape; that of a scalar is ()")
        is_whole = len(shape) == 1 and getattr(shape[0], "shape", None) != ()
        return reshape(self, shape[0] if is_whole else shape)

    def to(self, name: str) -> Any:
        """Return this value on a device. No placement policy refuses the copy.

        Args:
            name: The device's name, such as `/cpu:1`.

        Raises:
            InvalidArgument: That is not the name of a device.
            NotFound: The context has no such device.
            Unavailable: The device was removed from the context.
        """
        with device(name):
            return OPS["Identity"](self)

    def _alias(self) -> Self:
        """Return a handle to this value that no `move` of this one affects."""
        return self

    __add__, __radd__ = _binary("Add"), _reflected("Add")
    __sub__, __rsub__ = _binary("Subtract"), _reflected("Subtract")
    __mul__, __rmul__ = _binary("Multiply"), _reflected("Multiply")
    __truediv__, __rtruediv__ = _binary("Divide"), _reflected("Divide")
    __pow__, __rpow__ = _binary("Power"), _reflected("Power")
    __matmul__, __rmatmul__ = _binary("MatMul"), _reflected("MatMul")
    __and__, __rand__ = _binary("LogicalAnd"), _reflected("LogicalAnd")
    __or__, __ror__ = _binary("LogicalOr"), _reflected("LogicalOr")
    __lt__, __gt__ = _binary("Less"), _reflected("Less")
    __le__, __ge__ = _binary("LessEqual"), _reflected("LessEqual")
    __neg__, __abs__, __invert__ = _unary("Negative"), _unary("Abs"), _unary("LogicalNot")
    __eq__ = _by_identity("==", "rt.equal", if_same=True)
    __ne__ = _by_identity("!=", "rt.not_equal", if_same=False)
    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Any:
        return getitem(self, index)
