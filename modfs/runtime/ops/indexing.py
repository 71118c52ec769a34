"""Slices and gathers, and the scatters that are their gradients.

A slice's `index` attribute holds integers, None for a new axis, "..." and `(start, stop, step)`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import rules
from modfs.runtime.ops.rules import sample
from modfs.runtime.specs import Spec

_WHOLE = (None, None, None)


def _decoded(index: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(slice(*i) if type(i) is tuple else ... if i == "..." else i for i in index)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """Return the `index` that applies one item to an axis, whatever the rank."""
    return (*[_WHOLE] * axis, item) if axis >= 0 else ("...", item, *[_WHOLE] * (-axis - 1))


def _check_index(index: tuple[Any, ...]) -> None:
    for item in index:
        if type(item) is tuple and len(item) == 3:
            if not all(bound is None or type(bound) is int for bound in item):
                raise ValueError("a slice's bounds must be Python's integers")
            if item[2] == 0:
                raise ValueError("a slice's step cannot be zero")
        elif not (item is None or type(item) is int or item == "..."):
            raise ValueError(f"{item!r} is not an integer, a slice, None or ...")
    if index.count("...") > 1:
        raise ValueError("an index can have only one ...")


def _slice_rule(x: Spec, *, index: tuple[Any, ...]) -> Spec:
    _check_index(index)
    if x.shape is None:
        return Spec(x.dtype, None)
    spare = len(x.shape) - (len(index) - index.count(None) - index.count("..."))
    if spare < 0:
        raise ValueError(f"there are too many indices for rank {len(x.shape)}")
    at = index.index("...") if "..." in index else len(index)
    items = _decoded((*index[:at], *[_WHOLE] * spare, *index[at + 1 :]))
    sizes = iter(x.shape)
    shape: list[int | None] = []
    for item in items:
        size = 1 if item is None else next(sizes)
        if type(item) is not int:
            shape.append(size if item is None or size is None else len(range(size)[item]))
        elif size is not None and not -size <= item < size:
            raise ValueError(f"index {item} is out of range for size {size}")
    if x.value is None or len(items) != 1 or len(x.shape) != 1:
        return Spec(x.dtype, tuple(shape))
    known = x.value[items[0]]
    return Spec(x.dtype, tuple(shape), known if shape else (known,))


def _unslice(xp: Any, x: Any, like: Any, index: tuple[Any, ...]) -> Any:
    whole = xp.zeros(like.shape, x.dtype)
    if hasattr(whole, "at"):  # JAX's arrays cannot be written to.
        return whole.at[_decoded(index)].set(x)
    whole[_decoded(index)] = x
    return whole


def _unslice_rule(x: Spec, like: Spec, *, index: tuple[Any, ...]) -> Spec:
    rules.merged(x.shape, _slice_rule(like, index=index).shape, "the input and the slice")
    return Spec(x.dtype, like.shape)


def _check_range(indices: Any, size: int) -> None:
    """Refuse what CuPy would wrap around, as NumPy would a huge unsigned index."""
    if indices.size and not hasattr(indices, "at"):  # JAX's arrays may have no values yet.
        for index in int(indices.min()), int(indices.max()):
            if not -size <= index < size:
                raise IndexError(f"index {index} is out of range for size {size}")


def _gather(xp: Any, x: Any, indices: Any, axis: int = 0) -> Any:
    _check_range(indices, x.shape[axis])
    return xp.take(x, rules.narrowed(indices, rules.INT64), axis)


def _gather_rule(x: Spec, indices: Spec, *, axis: int = 0) -> Spec:
    rules.INDICES.of(indices)
    axis = rules.checked_axis(axis, x.shape)
    if x.shape is None or indices.shape is None:
        return Spec(x.dtype, None)
    size = x.shape[axis]
    for index in indices.value or ():
        if index is not None and size is not None and not -size <= index < size:
            raise ValueError(f"index {index} is out of range for size {size}")
    return Spec(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _scatter(xp: Any, x: Any, indices: Any, like: Any, axis: int = 0) -> Any:
    _check_range(indices, like.shape[axis])
    wide = rules.widened(x)
    total = xp.zeros(like.shape, wide.dtype)
    places = (*[slice(None)] * (axis % like.ndim), indices)
    if hasattr(total, "at"):
        total = total.at[places].add(wide)
    else:
        xp.add.at(total, places, wide)
    return rules.narrowed(total, x.dtype)


def _scatter_rule(x: Spec, indices: Spec, like: Spec, *, axis: int = 0) -> Spec:
    gathered = _gather_rule(like, indices, axis=axis)
    rules.merged(x.shape, gathered.shape, "the input and the gather")
    return Spec(rules.NUMBERS.of(x), like.shape)


SLICE: Op = define(
    "Slice",
    lambda xp, x, index: x[_decoded(index)],
    _slice_rule,
    lambda grad, result, x, index: [UNSLICE_LIKE(grad, x, index=index)],
    [
        Example([sample(3, 4)], {"index": ((1, None, None), (None, None, 2))}),
        Example([sample(2, 3, 2)], {"index": (None, "...", -1)}),
    ],
)
UNSLICE_LIKE: Op = define(
    "UnsliceLike",
    _unslice,
    _unslice_rule,
    lambda grad, result, x, like, index: [SLICE(grad, index=index), None],
    [Example([sample(2), sample(2, 3)], {"index": (1, (1, None, None))})],
)
GATHER: Op = define(
    "Gather",
    _gather,
    _gather_rule,
    lambda grad, result, x, at, axis=0: [SCATTER_LIKE(grad, at, x, axis=axis), None],
    [
        Example([sample(3, 2), np.array([2, 0, 2])]),
        Example([sample(2, 3), np.array([[0, -1], [1, 1]])], {"axis": -1}),
    ],
)
SCATTER_LIKE: Op = define(
    "ScatterLike",
    _scatter,
    _scatter_rule,
    lambda grad, result, x, at, like, axis=0: [GATHER(grad, at, axis=axis), None, None],
    [Example([sample(3, 2), np.array([2, 0, 2]), sample(4, 2)])],
    scatters=True,
)


def gather(x: Any, indices: Any, axis: int = 0) -> Any:
    """Pick entries along an axis, as `numpy.take` does.

    Args:
        x: The values.
        indices: Integers in any shape, which replaces the axis. A negative one counts from the end.
        axis: The axis of `x` that they index.

    Raises:
        InvalidArgument: The indices are not integers, or the axis or an index is out of range. XLA
            does not check indices as it runs.
    """
    return GATHER(x, rules.indices(indices), axis=rules.plain(axis))


def getitem(x: Any, index: Any) -> Any:
    """Return `x[index]`: a slice, or a gather if one item is an array of integers."""
    items = [_encoded(item) for item in (index if type(index) is tuple else (index,))]
    arrays = [at for at, item in enumerate(items) if hasattr(item, "dtype")]
    if not arrays:
        return SLICE(x, index=tuple(items))
    if len(arrays) > 1 or any(type(item) is int for item in items):
        raise InvalidArgument(
            f"cannot index {x.spec} by an array together with an integer or another array; "
            "index in two steps"
        )
    (at,) = arrays
    indices, items[at] = items[at], _WHOLE
    if len(items) > 1:
        x = SLICE(x, index=tuple(items))
    return GATHER(x, indices, axis=at - len(items) if "..." in items[:at] else at)


def _encoded(item: Any) -> Any:
    if type(item) is slice:
        return rules.plain((item.start, item.stop, item.step))
    if isinstance(item, list | tuple | range | bool):
        return rules.indices(item)
    return "..." if item is ... else rules.plain(item)
