"""Slices and gathers, and the scatters that are their gradients.

A slice's `index` attribute holds integers, None for a new axis, "..." and `(start, stop, step)`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import numerics, rules
from modfs.runtime.ops.numerics import narrowed
from modfs.runtime.ops.rules import sample
from modfs.runtime.ops.shapes import reshape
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
    return numerics.written(xp.zeros(like.shape, x.dtype), _decoded(index), x)


def _unslice_rule(x: Spec, like: Spec, *, index: tuple[Any, ...]) -> Spec:
    rules.merged(x.shape, _slice_rule(like, index=index).shape, "the input and the slice")
    return Spec(x.dtype, like.shape)


def _strays(xp: Any, x: Any, indices: Any, like: Any = None, axis: int = 0) -> Any:
    """Return which indices are outside the axis of `x`, or in a scatter that of `like`."""
    size = (x if like is None else like).shape[axis]
    return numerics.outside(indices, -size, size)


def _checked(xp: Any, x: Any, indices: Any, axis: int) -> Any:
    """Return indices as int64. CuPy would wrap a stray one, as NumPy would a huge unsigned one."""
    reason = f"index {{}} is out of range for size {x.shape[axis]}"
    numerics.refuse(indices, _strays(xp, x, indices, axis=axis), reason)
    return narrowed(indices, rules.INT64)


def _gather(xp: Any, x: Any, indices: Any, axis: int = 0) -> Any:
    return xp.take(x, _checked(xp, x, indices, axis), axis)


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


def _added(xp: Any, shape: tuple[int, ...], places: tuple[Any, ...], x: Any) -> Any:
    """Return zeros to which each element of `x` has been added at its place."""
    dtype = numerics.accumulator(x.dtype)
    sums = xp.zeros(shape, dtype)
    if numerics.is_traced(sums):
        sums = sums.at[places].add(narrowed(x, dtype))
    else:
        xp.add.at(sums, places, narrowed(x, dtype))
    return narrowed(sums, x.dtype)


def _scatter(xp: Any, x: Any, indices: Any, like: Any, axis: int = 0) -> Any:
    indices, axis = _checked(xp, like, indices, axis), axis % like.ndim
    before = (slice(None),) * axis
    if numerics.is_traced(indices) or indices.size >= like.shape[axis]:
        return _added(xp, like.shape, (*before, indices), x)
    # A batch touches few of an embedding's rows, so only those get a wide accumulator.
    used, places = xp.unique(indices.ravel() % like.shape[axis], return_inverse=True)
    shape = (*like.shape[:axis], len(used), *like.shape[axis + 1 :])
    sums = _added(xp, shape, (*before, places.reshape(indices.shape)), x)
    return numerics.written(xp.zeros(like.shape, x.dtype), (*before, used), sums)


def _scatter_rule(x: Spec, indices: Spec, like: Spec, *, axis: int = 0) -> Spec:
    gathered = _gather_rule(like, indices, axis=axis)
    rules.merged(x.shape, gathered.shape, "the input and the gather")
    return Spec(rules.NUMBERS.of(x), like.shape)


def _places_along(xp: Any, x: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    places = list(xp.ix_(*map(xp.arange, x.shape)))
    places[axis] = _checked(xp, x, indices, axis)
    return tuple(places)


def _take_along_rule(x: Spec, indices: Spec, *, axis: int) -> Spec:
    rules.INDICES.of(indices)
    ranks = (len(spec.shape) for spec in (x, indices) if spec.shape is not None)
    rank = rules.agreed(ranks, "the ranks of the values and the indices")
    if rank is None:
        rules.checked_axis(axis, None)
        return Spec(x.dtype, None)
    unknown = (None,) * rank
    sizes = list(x.shape or unknown)
    sizes[rules.checked_axis(axis, unknown)] = 1
    return Spec(x.dtype, rules.broadcast(tuple(sizes), indices.shape or unknown))


def _scatter_along(xp: Any, x: Any, indices: Any, like: Any, axis: int) -> Any:
    return _added(xp, like.shape, _places_along(xp, like, indices, axis), x)


def _scatter_along_rule(x: Spec, indices: Spec, like: Spec, *, axis: int) -> Spec:
    taken = _take_along_rule(like, indices, axis=axis)
    rules.merged(x.shape, taken.shape, "the input and what was taken")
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
    refuses=_strays,
)
SCATTER_LIKE: Op = define(
    "ScatterLike",
    _scatter,
    _scatter_rule,
    lambda grad, result, x, at, like, axis=0: [GATHER(grad, at, axis=axis), None, None],
    [Example([sample(3, 2), np.array([2, 0, 2]), sample(4, 2)])],
    scatters=True,
    refuses=_strays,
)
TAKE_ALONG_AXIS: Op = define(
    "TakeAlongAxis",
    lambda xp, x, indices, axis: x[_places_along(xp, x, indices, axis)],
    _take_along_rule,
    lambda grad, result, x, at, axis: [SCATTER_ALONG_LIKE(grad, at, x, axis=axis), None],
    [
        Example([sample(2, 3), np.array([[2, -1], [0, 1]])], {"axis": -1}),
        Example([sample(3, 1, 2), np.array([[[2], [0]]])], {"axis": 0}),
    ],
    refuses=_strays,
)
SCATTER_ALONG_LIKE: Op = define(
    "ScatterAlongLike",
    _scatter_along,
    _scatter_along_rule,
    lambda grad, result, x, at, like, axis: [TAKE_ALONG_AXIS(grad, at, axis=axis), None, None],
    [Example([sample(2, 2), np.array([[2, -1], [0, 1]]), sample(2, 3)], {"axis": 1})],
    scatters=True,
    refuses=_strays,
)


def gather(x: Any, indices: Any, axis: int = 0) -> Any:
    """Pick entries along an axis, as `numpy.take` does.

    Args:
        x: The values.
        indices: Integers in any shape, which replaces the axis. A negative one counts from the end.
        axis: The axis of `x` that they index.

    Raises:
        InvalidArgument: The indices are not integers, or the axis or an index is out of range.
    """
    return GATHER(x, rules.indices(indices), axis=rules.plain(axis))


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Any:
    """Pick other elements from each row along an axis, as `numpy.take_along_axis` does.

    Args:
        x: The values.
        indices: Integers of the same rank, whose other axes broadcast with those of `x`. A negative
            one counts from the end.
        axis: The axis of `x` that they index, or None for the flattened value.

    Raises:
        InvalidArgument: The indices are not integers, the ranks differ, the other axes do not
            broadcast, or the axis or an index is out of range.
    """
    if axis is None:
        x, axis = reshape(x, -1), 0
    return TAKE_ALONG_AXIS(x, rules.indices(indices), axis=rules.plain(axis))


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
