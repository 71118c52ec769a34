"""What the rows share: checks of dtypes and axes, and arithmetic on partly known shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from modfs.runtime.op import OPS
from modfs.runtime.specs import Array, DType, Shape, Spec, is_floating

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)


class DTypeSet(NamedTuple):
    """The dtypes that an op takes."""

    name: str
    includes: Callable[[DType], bool]

    def of(self, *specs: Spec) -> DType:
        """Return the one dtype of these inputs, which must be in this set."""
        dtype = specs[0].dtype
        for other in specs:
            if other.dtype != dtype:
                raise ValueError(f"the dtypes {dtype} and {other.dtype} differ; use rt.cast")
        if not self.includes(dtype):
            raise ValueError(f"it takes {self.name}, not {dtype}; use rt.cast")
        return dtype


ANYTHING = DTypeSet("anything", lambda dtype: True)
NUMBERS = DTypeSet("numbers", lambda dtype: dtype.kind != "b")
REALS = DTypeSet("real numbers", lambda dtype: dtype.kind not in "bc")
FLOATS = DTypeSet("floating-point numbers", is_floating)
INDICES = DTypeSet("integers as indices", lambda dtype: dtype.kind in "iu")
BOOLEANS = DTypeSet("booleans", lambda dtype: dtype.kind == "b")


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that these broadcast to."""
    known = [shape[::-1] for shape in shapes if shape is not None]
    result = []
    for sizes in itertools.zip_longest(*known, fillvalue=1):
        stated = {size for size in sizes if size is not None and size != 1}
        if len(stated) > 1:
            raise ValueError(f"the sizes {' and '.join(map(str, sorted(stated)))} do not broadcast")
        result.append(stated.pop() if stated else None if None in sizes else 1)
    return tuple(result[::-1]) if len(known) == len(shapes) else None


def agreed(sizes: Iterable[int | None], what: str) -> int | None:
    """Return what is known of a size that several inputs must share."""
    stated = sorted({size for size in sizes if size is not None})
    if len(stated) > 1:
        raise ValueError(f"{what} differ: {' and '.join(map(str, stated))}")
    return stated[0] if stated else None


def merged(first: Shape, second: Shape, what: str) -> Shape:
    """Return what is known of a shape that two inputs must share."""
    if first is None or second is None:
        return second if first is None else first
    agreed([len(first), len(second)], f"the ranks of {what}")
    return tuple(agreed(pair, f"the sizes of {what}") for pair in zip(first, second, strict=True))


def size_of(shape: Shape) -> int | None:
    if shape is None or None in shape:
        return 0 if shape and 0 in shape else None
    return math.prod(size or 0 for size in shape)


def same_shape(x: Any, y: Any) -> bool:
    """Whether two values are known to have one shape."""
    shape = x.spec.shape
    return shape is not None and shape == y.spec.shape and None not in shape


def checked_axis(axis: Any, shape: Shape) -> int:
    """Return an axis, counted from the front if the rank is known."""
    if type(axis) is not int:
        raise ValueError(f"an axis must be an integer, not {axis!r}")
    if shape is None:
        return axis
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} is out of range for rank {len(shape)}")
    return axis % len(shape)


def checked_axes(axis: Any, shape: Shape) -> tuple[int, ...]:
    axes = tuple(checked_axis(one, shape) for one in (axis if type(axis) is tuple else (axis,)))
    if len(set(axes)) < len(axes):
        raise ValueError("an axis is repeated")
    return axes


def check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if flag not in (True, False):
            raise ValueError(f"{name} must be True or False, not {flag!r}")


def plain(axis: Any) -> Any:
    """Turn lists and NumPy's integers into what an attribute may hold."""
    if isinstance(axis, list | tuple | range):
        return tuple(map(plain, axis))
    return int(axis) if isinstance(axis, np.integer) else axis


def sample(*shape: int, seed: int = 0) -> Array:
    """Return an example's input: distinct values of both signs, none of them near zero."""
    steps = np.arange(1, math.prod(shape) + 1) + 37 * seed
    sizes = 0.3 + 1.5 * (steps * math.sqrt(2) % 1)
    return np.array((sizes * np.where(steps % 3, 1, -1)).reshape(shape))


def _holds_values(items: Any) -> bool:
    """Whether these are lists or tuples with a tensor, a variable or a symbol somewhere in them."""
    if not isinstance(items, list | tuple):
        return False
    others = () if set(map(type, items)) == {int} else items  # Which is six times as quick.
    return any(hasattr(item, "spec") or _holds_values(item) for item in others)


def indices(value: Any) -> Any:
    """Keep Python's integers from taking the dtype of the floats that they index."""
    if hasattr(value, "dtype"):
        return value
    if _holds_values(value):
        return OPS["Identity"](value)  # The dispatcher stacks them.
    try:
        array = np.asarray(value)
    except ValueError:
        return value  # The dispatcher says what is wrong with it.
    return array if array.size else array.astype(INT64)
