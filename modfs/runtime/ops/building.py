"""Ops that build a value from parts or from nothing, and that take one apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from modfs.runtime.op import Example, define
from modfs.runtime.ops import rules
from modfs.runtime.ops.indexing import SLICE, along
from modfs.runtime.ops.rules import sample
from modfs.runtime.specs import Shape, Spec


def _stack_rule(*parts: Spec, axis: int = 0) -> Spec:
    if not parts:
        raise ValueError("there is nothing to stack")
    dtype = rules.ANYTHING.of(*parts)
    shape: Shape = None
    for part in parts:
        shape = rules.merged(shape, part.shape, "the parts")
    axis = rules.checked_axis(axis, None if shape is None else (*shape, len(parts)))
    if shape is None:
        return Spec(dtype, None)
    if not shape and any(part.value for part in parts):
        return Spec(dtype, (len(parts),), tuple((part.value or (None,))[0] for part in parts))
    return Spec(dtype, (*shape[:axis], len(parts), *shape[axis:]))


def _stack_gradient(grad: Any, result: Any, *parts: Any, axis: int = 0) -> list[Any]:
    return [lambda i=i: SLICE(grad, index=along(axis, i)) for i in range(len(parts))]


STACK = define(
    "Stack",
    lambda xp, *parts, axis=0: xp.stack(parts, axis),
    _stack_rule,
    _stack_gradient,
    [
        Example([sample(), sample(seed=1)]),
        Example([sample(2, 3), sample(2, 3, seed=1), sample(2, 3, seed=2)], {"axis": -2}),
    ],
)


def stack(values: Sequence[Any], axis: int = 0) -> Any:
    """Join values along a new axis.

    Args:
        values: One or more, of one dtype and one shape.
        axis: Where the new axis is in the result. A negative one counts from the end.

    Raises:
        InvalidArgument: There are no values, their dtypes or shapes differ, or the axis is out of
            range.
    """
    return STACK(*values, axis=rules.plain(axis))
