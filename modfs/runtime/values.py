"""What ops take and give: Python's operators, for tensors, variables and a graph's symbols."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Self

from modfs.runtime.execution.context import device
from modfs.runtime.op import OPS
from modfs.runtime.ops.indexing import getitem
from modfs.runtime.specs import DType, Shape, Spec


def _unary(name: str) -> Callable[[Value], Any]:
    return lambda self: OPS[name]._apply((self,), {})


def _binary(name: str) -> Callable[[Value, Any], Any]:
    return lambda self, other: OPS[name]._apply((self, other), {})


def _reflected(name: str) -> Callable[[Value, Any], Any]:
    return lambda self, other: OPS[name]._apply((other, self), {})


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

    def __getitem__(self, index: Any) -> Any:
        return getitem(self, index)
