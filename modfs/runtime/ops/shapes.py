"""Ops that rearrange elements, or read only a shape.

A gradient cannot ask Python for a shape, which a graph may not know. It uses a `Like` op, which
takes the shape from another input when it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import rules
from modfs.runtime.ops.numerics import narrowed, total
from modfs.runtime.ops.rules import sample
from modfs.runtime.specs import Shape, Spec


def _shape_rule(x: Spec) -> Spec:
    return Spec(rules.INT64, (None if x.shape is None else len(x.shape),), x.shape)


def _reshape_rule(x: Spec, *, shape: Shape) -> Spec:
    if shape is None:
        return Spec(x.dtype, None)
    if shape.count(-1) > 1 or any(size is not None and size < -1 for size in shape):
        raise ValueError("sizes cannot be negative, apart from a single -1")
    if -1 in shape and 0 in shape:
        raise ValueError("-1 beside a size of 0 could be any size")
    count = rules.size_of(x.shape)
    open_sizes = shape.count(-1) + shape.count(None)
    stated = rules.size_of(tuple(size for size in shape if size not in (-1, None))) or 0
    if count is not None and (count % stated if open_sizes and stated else count != stated):
        raise ValueError(f"{count} elements do not fit that shape")
    rest = count // stated if count is not None and stated and open_sizes == 1 else None
    sizes = tuple(rest if size in (-1, None) else size for size in shape)
    return Spec(x.dtype, sizes, x.value if len(sizes) <= 1 else None)


def _broadcast_rule(x: Spec, *, shape: Shape) -> Spec:
    if any(size is not None and size < 0 for size in shape or ()):
        raise ValueError("sizes cannot be negative")
    if x.shape is None or shape is None:
        return Spec(x.dtype, shape)
    if len(x.shape) > len(shape):
        raise ValueError("broadcasting cannot lower the rank")
    padded = (1,) * (len(shape) - len(x.shape)) + x.shape
    stretchable = tuple(None if size == 1 else size for size in padded)
    return Spec(x.dtype, rules.merged(stretchable, shape, "the input and the target"))


def _sum_like_rule(x: Spec, like: Spec) -> Spec:
    _broadcast_rule(like, shape=x.shape)
    return Spec(rules.NUMBERS.of(x), like.shape)


def _sum_like(xp: Any, x: Any, like: Any) -> Any:
    if x.shape == like.shape:
        return x
    extra = x.ndim - like.ndim
    stretched = (axis for axis, size in enumerate(like.shape, extra) if size == 1)
    sums = total(x, (*range(extra), *stretched)).reshape(like.shape)
    return narrowed(sums, x.dtype)


def _transpose_rule(x: Spec, *, axes: tuple[int, ...] | None = None) -> Spec:
    if axes is None:
        return Spec(x.dtype, None if x.shape is None else x.shape[::-1])
    if type(axes) is not tuple or (x.shape is not None and len(axes) != len(x.shape)):
        raise ValueError("axes must name each axis once")
    sizes = x.shape or (None,) * len(axes)
    return Spec(x.dtype, tuple(sizes[axis] for axis in rules.checked_axes(axes, sizes)))


def _transpose_gradient(grad: Any, result: Any, x: Any, axes: Any = None) -> list[Any]:
    inverse = axes and tuple(np.argsort([axis % len(axes) for axis in axes]).tolist())
    return [TRANSPOSE(grad, axes=inverse)]


def _concat_rule(*parts: Spec, axis: int = 0) -> Spec:
    if not parts:
        raise ValueError("there is nothing to join")
    dtype = rules.ANYTHING.of(*parts)
    shapes = [part.shape for part in parts if part.shape is not None]
    rules.agreed(map(len, shapes), "the ranks")
    axis = rules.checked_axis(axis, shapes[0] if shapes else None)
    if not shapes:
        return Spec(dtype, None)
    lengths = [None if part.shape is None else part.shape[axis] for part in parts]
    length = None if None in lengths else sum(filter(None, lengths))
    sizes = tuple(
        length if at == axis else rules.agreed(column, f"the sizes of axis {at}")
        for at, column in enumerate(zip(*shapes, strict=True))
    )
    if length is None or not any(part.value for part in parts):
        return Spec(dtype, sizes)
    known = [part.value or (None,) * (n or 0) for part, n in zip(parts, lengths, strict=True)]
    return Spec(dtype, sizes, tuple(element for elements in known for element in elements))


def _concat_gradient(grad: Any, result: Any, *parts: Any, axis: int = 0) -> list[Any]:
    return [lambda i=i: PART_LIKE(grad, *parts, axis=axis, part=i) for i in range(len(parts))]


def _part_rule(whole: Spec, *parts: Spec, axis: int, part: int) -> Spec:
    rules.merged(whole.shape, _concat_rule(*parts, axis=axis).shape, "the whole and its parts")
    if part not in range(len(parts)):
        raise ValueError(f"there is no part {part}")
    return Spec(whole.dtype, parts[part].shape)


def _part(xp: Any, whole: Any, *parts: Any, axis: int, part: int) -> Any:
    start = sum(earlier.shape[axis] for earlier in parts[:part])
    span = slice(start, start + parts[part].shape[axis])
    return whole[(*[slice(None)] * (axis % whole.ndim), span)]


def _part_gradient(grad: Any, result: Any, whole: Any, *parts: Any, axis: int, part: int) -> Any:
    padded = [grad if i == part else zeros_like(other) for i, other in enumerate(parts)]
    return [CONCAT(*padded, axis=axis), *[None] * len(parts)]


def _filled(name: str, kernel: Callable[..., Any]) -> Op:
    examples = [Example([sample(2, 3)])]
    return define(name, kernel, lambda x: Spec(*x[:2]), None, examples, stops_gradient=True)


SHAPE = define(
    "Shape",
    lambda xp, x: xp.asarray(x.shape, rules.INT64),
    _shape_rule,
    examples=[Example([sample(2, 3)]), Example([sample()])],
    shape_only=True,
)
RESHAPE = define(
    "Reshape",
    lambda xp, x, shape: x.reshape(shape),
    _reshape_rule,
    lambda grad, result, x, shape: [reshape_like(grad, x), None],
    [Example([sample(2, 3), np.array([3, 2])]), Example([sample(2, 3, 2), np.array([-1, 4])])],
    constants=("shape",),
)
RESHAPE_LIKE = define(
    "ReshapeLike",
    lambda xp, x, like: x.reshape(like.shape),
    lambda x, like: _reshape_rule(x, shape=like.shape),
    lambda grad, result, x, like: [reshape_like(grad, x), None],
    [Example([sample(2, 3), sample(6)])],
)
BROADCAST_TO = define(
    "BroadcastTo",
    lambda xp, x, shape: xp.broadcast_to(x, shape),
    _broadcast_rule,
    lambda grad, result, x, shape: [sum_like(grad, x), None],
    [Example([sample(3, 1), np.array([2, 3, 2])])],
    constants=("shape",),
)
BROADCAST_LIKE = define(
    "BroadcastLike",
    lambda xp, x, like: xp.broadcast_to(x, like.shape),
    lambda x, like: _broadcast_rule(x, shape=like.shape),
    lambda grad, result, x, like: [sum_like(grad, x), None],
    [Example([sample(3, 1), sample(2, 3, 2)])],
)
SUM_LIKE = define(
    "SumLike",
    _sum_like,
    _sum_like_rule,
    lambda grad, result, x, like: [BROADCAST_LIKE(grad, x), None],
    [Example([sample(2, 3, 2), sample(3, 1)]), Example([sample(3), sample()])],
)
TRANSPOSE = define(
    "Transpose",
    lambda xp, x, axes=None: xp.transpose(x, axes),
    _transpose_rule,
    _transpose_gradient,
    [Example([sample(2, 3)]), Example([sample(2, 3, 2)], {"axes": (1, -1, 0)})],
)
CONCAT = define(
    "Concat",
    lambda xp, *parts, axis=0: xp.concatenate(parts, axis),
    _concat_rule,
    _concat_gradient,
    [
        Example([sample(2, 3), sample(1, 3)]),
        Example([sample(2, 1), sample(2, 3), sample(2, 2)], {"axis": -1}),
    ],
)
PART_LIKE = define(
    "PartLike",
    _part,
    _part_rule,
    _part_gradient,
    [Example([sample(2, 3), sample(2, 1), sample(2, 2)], {"axis": -1, "part": 1})],
)
ZEROS_LIKE = _filled("ZerosLike", lambda xp, x: xp.zeros(x.shape, x.dtype))
ONES_LIKE = _filled("OnesLike", lambda xp, x: xp.ones(x.shape, x.dtype))


def sum_like(x: Any, like: Any) -> Any:
    """Undo broadcasting: sum `x` down to the shape of `like`."""
    return x if rules.same_shape(x, like) else SUM_LIKE(x, like)


def reshape_like(x: Any, like: Any) -> Any:
    return x if rules.same_shape(x, like) else RESHAPE_LIKE(x, like)


def as_vector(sizes: Any) -> Any:
    """Return a shape as one input. Some of its sizes may be scalars that are not computed yet."""
    if isinstance(sizes, int | np.integer):
        return (sizes,)
    if hasattr(sizes, "spec") and sizes.shape == ():
        return RESHAPE(sizes, (1,))
    if isinstance(sizes, list | tuple) and any(hasattr(size, "spec") for size in sizes):
        return CONCAT(*(RESHAPE(n, (1,)) if hasattr(n, "spec") else [n] for n in sizes))
    return sizes


def shape(x: Any) -> Any:
    """Return a shape as a vector of int64, for graphs in which `x.shape` is not fully known.

    Args:
        x: A value of any dtype.
    """
    return SHAPE(x)


def reshape(x: Any, shape: Any) -> Any:
    """Return the same elements in another shape.

    Args:
        x: The values.
        shape: The sizes, as integers, scalar values or a vector of integers. One may be -1, for
            whatever is left.

    Raises:
        InvalidArgument: The elements do not fit the shape, or its sizes are not valid.
    """
    return RESHAPE(x, as_vector(shape))


def broadcast_to(x: Any, shape: Any) -> Any:
    """Repeat values along new leading axes and along axes of size 1, without a copy.

    Args:
        x: The values.
        shape: The sizes, as integers, scalar values or a vector of integers.

    Raises:
        InvalidArgument: `x` does not broadcast to the shape, or its sizes are not valid.
    """
    return BROADCAST_TO(x, as_vector(shape))


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """Put the axes in another order.

    Args:
        x: The values.
        axes: The axis of `x` that each of the result's is. By default they are reversed.

    Raises:
        InvalidArgument: `axes` does not name each axis once.
    """
    return TRANSPOSE(x, axes=rules.plain(axes))


def concat(values: Sequence[Any], axis: int = 0) -> Any:
    """Join values along an axis that they have.

    Args:
        values: One or more, of one dtype, whose shapes differ only along the axis.
        axis: The axis. A negative one counts from the end.

    Raises:
        InvalidArgument: There are no values, their dtypes, ranks or other sizes differ, or the axis
            is out of range.
    """
    return CONCAT(*values, axis=rules.plain(axis))


def zeros_like(x: Any) -> Any:
    """Return zeros of the dtype and shape of `x`, as a constant to every tape."""
    return ZEROS_LIKE(x)


def ones_like(x: Any) -> Any:
    """Return ones of the dtype and shape of `x`, as a constant to every tape."""
    return ONES_LIKE(x)
