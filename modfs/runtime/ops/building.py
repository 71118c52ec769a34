"""Ops that build a value from parts or from nothing, and that take one apart."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import numerics, rules
from modfs.runtime.ops.elementwise import cast, where
from modfs.runtime.ops.indexing import SLICE, along
from modfs.runtime.ops.rules import sample
from modfs.runtime.ops.shapes import (
    CONCAT,
    as_vector,
    broadcast_to,
    ones_like,
    sum_like,
    zeros_like,
)
from modfs.runtime.specs import Shape, Spec, as_dtype

_Widths = tuple[tuple[int, int], ...]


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


def _split(xp: Any, x: Any, sections: int, part: int, axis: int) -> Any:
    size = x.shape[axis] // sections
    return x[(*[slice(None)] * (axis % x.ndim), slice(part * size, (part + 1) * size))]


def _split_rule(x: Spec, *, sections: int, part: int, axis: int) -> Spec:
    axis = rules.checked_axis(axis, x.shape)
    if part not in range(sections):
        raise ValueError(f"there is no part {part}")
    size = None if x.shape is None else x.shape[axis]
    if x.shape is None or size is None:
        return Spec(x.dtype, x.shape)
    if size % sections:
        raise ValueError(f"{size} elements do not make {sections} equal sections")
    return Spec(x.dtype, (*x.shape[:axis], size // sections, *x.shape[axis + 1 :]))


def _split_gradient(grad: Any, result: Any, x: Any, sections: int, part: int, axis: int) -> Any:
    nothing = zeros_like(grad)
    return [CONCAT(*(grad if i == part else nothing for i in range(sections)), axis=axis)]


def _for_each_axis(widths: _Widths, rank: int) -> _Widths:
    if len(widths) not in (1, rank):
        raise ValueError(f"there are {len(widths)} pairs of widths for rank {rank}")
    return widths if len(widths) == rank else widths * rank


def _pad(xp: Any, x: Any, fill: Any, widths: _Widths) -> Any:
    kept, place, shape = [], [], []
    for size, (before, after) in zip(x.shape, _for_each_axis(widths, x.ndim), strict=True):
        shape.append(before + size + after)
        kept.append(slice(max(-before, 0), size - max(-after, 0)))
        place.append(slice(max(before, 0), shape[-1] - max(after, 0)))
    return numerics.written(xp.full(shape, fill, x.dtype), tuple(place), x[tuple(kept)])


def _pad_rule(x: Spec, fill: Spec, *, widths: _Widths) -> Spec:
    dtype = rules.ANYTHING.of(x, fill)
    if fill.shape:
        raise ValueError("the value to pad with must be a scalar")
    if not all(type(pair) is tuple and list(map(type, pair)) == [int, int] for pair in widths):
        raise ValueError("the widths must be an integer, a pair of them, or a pair for each axis")
    if x.shape is None:
        return Spec(dtype, None if len(widths) == 1 else (None,) * len(widths))
    sizes = []
    for size, pair in zip(x.shape, _for_each_axis(widths, len(x.shape)), strict=True):
        if size is not None and size + sum(min(width, 0) for width in pair) < 0:
            raise ValueError(f"the widths {pair} remove more than {size} elements")
        sizes.append(None if size is None else size + sum(pair))
    return Spec(dtype, tuple(sizes))


def _pad_gradient(grad: Any, result: Any, x: Any, fill: Any, widths: _Widths) -> list[Any]:
    def of_fill() -> Any:
        is_padding = PAD(cast(zeros_like(x), bool), True, widths=widths)
        return sum_like(where(is_padding, grad, 0), fill)

    undone = tuple((-before, -after) for before, after in widths)
    return [lambda: PAD(grad, np.zeros((), grad.dtype), widths=undone), of_fill]


def _arange_rule(*, bounds: Any) -> Spec:
    start, stop, step = (None,) * 3 if bounds is None else bounds
    if step == 0:
        raise ValueError("the step cannot be zero")
    if start is None or stop is None or step is None:
        return Spec(rules.INT64, (None,))
    return Spec(rules.INT64, (max(-((start - stop) // step), 0),))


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
SPLIT = define(
    "Split",
    _split,
    _split_rule,
    _split_gradient,
    [Example([sample(2, 6)], {"sections": 3, "part": 1, "axis": -1})],
)
PAD: Op = define(
    "Pad",
    _pad,
    _pad_rule,
    _pad_gradient,
    [
        Example([sample(2, 3), sample()], {"widths": ((0, 1), (2, -1))}),
        Example([sample(2, 1), sample()], {"widths": ((1, 0),)}),
    ],
)
ARANGE = define(
    "Arange",
    lambda xp, bounds: xp.arange(*bounds, dtype=rules.INT64),
    _arange_rule,
    examples=[Example([np.array([7, -1, -3])])],
    constants=("bounds",),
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


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    """Cut a value into a list of parts along an axis, as `numpy.split` does.

    Args:
        x: The values.
        indices_or_sections: How many equal parts to make, or the indices at which to cut. Unlike
            in `torch.split`, neither is a size.
        axis: The axis. A negative one counts from the end.

    Raises:
        InvalidArgument: The axis is out of range, the sections cannot be equal, or their number or
            the indices are not Python's or NumPy's integers.
    """
    is_array = isinstance(indices_or_sections, np.ndarray)
    cuts = rules.plain(
        np.asarray(indices_or_sections).tolist() if is_array else indices_or_sections
    )
    if type(cuts) is not tuple and (type(cuts) is not int or cuts < 1):
        raise InvalidArgument(f"split takes a count from 1 up, or a list of indices: {cuts!r:.60}")
    # The whole as one section: that checks the axis, and reads a variable only once.
    x = SPLIT(x, sections=1, part=0, axis=(axis := rules.plain(axis)))
    if not isinstance(cuts, tuple):
        return [SPLIT(x, sections=cuts, part=part, axis=axis) for part in range(cuts)]
    spans = zip((None, *cuts), (*cuts, None), strict=True)
    return [SLICE(x, index=along(axis, (*span, None))) for span in spans]


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """Put a constant before and after each axis, as `numpy.pad` does.

    Args:
        x: The values.
        pad_width: A pair `(before, after)` for each axis, first to last, or one pair or one integer
            for all of them. A negative width removes elements.
        mode: Only `constant`.
        constant_values: A number, or a scalar of the same dtype.

    Raises:
        InvalidArgument: The mode is another, the widths have another form or remove too much, or
            the constant is not a scalar of that dtype.
    """
    if mode != "constant":
        raise InvalidArgument(f"pad has only the mode 'constant', not {mode!r:.60}")
    widths = rules.plain(pad_width.tolist() if isinstance(pad_width, np.ndarray) else pad_width)
    if type(widths) is not tuple or (widths and type(widths[0]) is not tuple):
        widths = (widths if type(widths) is tuple else (widths,),)
    pairs = tuple(pair * 2 if type(pair) is tuple and len(pair) == 1 else pair for pair in widths)
    if not hasattr(x, "dtype"):
        x = SLICE(x, index=())  # A list gets its dtype first, for the constant to take.
    if x.dtype == rules.BOOL and type(constant_values) is int:
        constant_values = bool(constant_values)
    return PAD(x, constant_values, widths=pairs)


def zeros(shape: Any, dtype: Any = None) -> Any:
    """Return zeros.

    Args:
        shape: The sizes, as integers, scalar values or a vector of integers.
        dtype: A name or a NumPy dtype. By default float32.

    Raises:
        InvalidArgument: The sizes are not valid, or the runtime lacks the dtype.
    """
    return zeros_like(_template(shape, dtype))


def ones(shape: Any, dtype: Any = None) -> Any:
    """Return ones.

    Args:
        shape: The sizes, as integers, scalar values or a vector of integers.
        dtype: A name or a NumPy dtype. By default float32.

    Raises:
        InvalidArgument: The sizes are not valid, or the runtime lacks the dtype.
    """
    return ones_like(_template(shape, dtype))


def _template(shape: Any, dtype: Any) -> Any:
    return broadcast_to(np.zeros((), as_dtype("float32" if dtype is None else dtype)), shape)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """Return evenly spaced numbers, from `start` up to but not including `stop`.

    Args:
        start: The first, or `stop` if it is given alone, and then the first is 0.
        stop: Where to stop.
        step: The spacing. All three are numbers, or all are integers, and then any may be a scalar
            value, such as a size from `rt.shape`.
        dtype: A name or a NumPy dtype. By default int64, or float32 if a float is among the three.

    Raises:
        InvalidArgument: The step is zero, the three are not finite or not as above, or the numbers
            do not fit an integer dtype.
    """
    bounds = (0, start, step) if stop is None else (start, stop, step)
    is_plain = all(isinstance(bound, numbers.Real) for bound in bounds)
    is_whole = not is_plain or all(isinstance(bound, numbers.Integral) for bound in bounds)
    dtype = as_dtype(("int64" if is_whole else "float32") if dtype is None else dtype)
    if is_whole:
        if is_plain and step and dtype.kind in "iu":
            _check_fit(range(*bounds), dtype)
        values = ARANGE(as_vector(rules.plain(bounds)))
        return values if dtype == rules.INT64 else cast(values, dtype)
    start, stop, step = map(float, bounds)
    if dtype.kind in "biu" or not step or not math.isfinite(step + (stop - start) / step):
        raise InvalidArgument(f"arange cannot go from {start} to {stop} by {step} in {dtype}")
    return cast(arange(math.ceil((stop - start) / step), dtype="float64") * step + start, dtype)


def _check_fit(values: range, dtype: Any) -> None:
    limits = np.iinfo(dtype)
    for end in (values[0], values[-1]) if values else ():
        if not limits.min <= end <= limits.max:
            raise InvalidArgument(f"arange would give {end}, which does not fit {dtype}")
