"""Identity, and reading and changing variables."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from modfs.runtime.op import Example, define
from modfs.runtime.ops.numerics import narrowed, stored
from modfs.runtime.specs import Spec

_VALUES = np.arange(6.0).reshape(2, 3)
_ONE, _TWO = [Example([_VALUES])], [Example([_VALUES, _VALUES + 1])]


def _assigned(variable: Spec, value: Spec) -> Spec:
    if not variable.admits(value):
        raise ValueError("a variable keeps its dtype and its shape")
    return variable


def _updated(variable: Spec, change: Spec, *, is_wider: bool = False) -> Spec:
    if variable.dtype.kind == "b":
        raise ValueError("booleans have no arithmetic")
    dtype = variable.dtype if is_wider else change.dtype
    return _assigned(variable, Spec(dtype, None if change.shape == () else change.shape))


def _update(ufunc: str, xp: Any, old: Any, change: Any, is_wider: bool = False, **out: Any) -> Any:
    """`is_wider` marks a change whose numbers are out of the range of the variable's dtype."""
    if not is_wider:
        return getattr(xp, ufunc)(old, change, **out)
    new = getattr(xp, ufunc)(old.astype(change.dtype), change)
    return stored(narrowed(new, old.dtype), out.get("out"))


def _unchanged(grad: Any, result: Any, x: Any) -> list[Any]:
    return [grad]


def _copied_back(grad: Any, result: Any, like: Any, x: Any) -> list[Any]:
    return [None, grad]  # The tape takes it to the device of `x`.


_transfer = functools.partial(define, transfers=True, returns_input=True)

IDENTITY = _transfer("Identity", lambda xp, x: x, lambda x: x, _unchanged, _ONE)
# An op runs where its first input is, so this copies to a device that a graph does not know yet.
COPY_LIKE = _transfer("CopyLike", lambda xp, like, x: x, lambda like, x: x, _copied_back, _TWO)
define("ReadVariable", lambda xp, x: x, lambda x: x, _unchanged, _ONE, variable="read")
define("AssignVariable", lambda xp, old, new: new, _assigned, None, _TWO, variable="assign")
for _name, _ufunc in ("AssignAddVariable", "add"), ("AssignSubVariable", "subtract"):
    define(
        _name,
        functools.partial(_update, _ufunc),
        _updated,
        examples=_TWO,
        in_place=True,
        variable="update",
    )
