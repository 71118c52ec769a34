"""Identity, and reading and changing variables."""

from __future__ import annotations

from typing import Any

import numpy as np

from modfs.runtime.op import OPS, Example, Op, define
from modfs.runtime.specs import Spec

_VALUES = np.arange(6.0).reshape(2, 3)


def _assigned(variable: Spec, value: Spec) -> Spec:
    if not variable.admits(value):
        raise ValueError("a variable keeps its dtype and its shape")
    return variable


def _updated(variable: Spec, change: Spec) -> Spec:
    if variable.dtype.kind == "b":
        raise ValueError("booleans have no arithmetic")
    return _assigned(variable, change._replace(shape=None) if change.shape == () else change)


def _unchanged(grad: Any, result: Any, x: Any) -> list[Any]:
    return [grad]


IDENTITY = define(Op("Identity", lambda xp, x: x, lambda x: x, _unchanged, [Example([_VALUES])]))
# An op runs where its first input is, so this copies to a device that a graph does not know yet.
define(
    Op(
        "CopyLike",
        lambda xp, like, x: x,
        lambda like, x: x,
        lambda grad, result, like, x: [None, OPS["CopyLike"](x, grad)],
        [Example([_VALUES, _VALUES + 1])],
    )
)
define(
    Op(
        "ReadVariable",
        lambda xp, x: x,
        lambda x: x,
        _unchanged,
        [Example([_VALUES])],
        variable="read",
    )
)
_CHANGES = [Example([_VALUES, _VALUES + 1])]
define(Op("AssignVariable", lambda xp, old, new: new, _assigned, None, _CHANGES, variable="assign"))
for _name, _ufunc in ("AssignAddVariable", "add"), ("AssignSubVariable", "subtract"):
    define(
        Op(
            _name,
            lambda xp, old, change, _ufunc=_ufunc, **out: getattr(xp, _ufunc)(old, change, **out),
            _updated,
            examples=_CHANGES,
            in_place=True,
            variable="update",
        )
    )
