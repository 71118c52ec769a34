"""What Python's numbers and lists mean as operands: their dtype, and the values inside them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from modfs.caller import warn
from modfs.dtypes import RUNTIME_DTYPES
from modfs.errors import InvalidArgument
from modfs.runtime.ops.building import stack
from modfs.runtime.ops.elementwise import cast
from modfs.runtime.ops.numerics import converted
from modfs.runtime.specs import Array, DType, is_floating, limits
from modfs.runtime.values import Value

_LISTS = list, tuple
_MOST_AXES = 64
_KINDS = "bifc"  # Each can stand for those before it.
_PYTHON_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}
DEFAULT_DTYPES = dict(zip(_KINDS, map(np.dtype, ["?", "i8", "f4", "c8"]), strict=True))
_WIDER_DTYPES = {"i": ["int64"], "f": ["float32", "float64"], "c": ["complex128"]}
_NORMAL_RANGES = {
    dtype: (float(limits(dtype).smallest_normal), float(limits(dtype).max))
    for name, dtype in RUNTIME_DTYPES.items()
    if name == "complex64" or (is_floating(dtype) and name != "float64")
}


def values_in(data: Any) -> list[Value]:
    """Return the tensors, variables and symbols in nested lists and tuples, or `data` itself."""
    if isinstance(data, _LISTS):
        return [part for part in _parts(data) if isinstance(part, Value)]
    return [data] if isinstance(data, Value) else []


def map_values(change: Callable[[Value], Any], data: Any) -> Any:
    if isinstance(data, _LISTS):
        return [map_values(change, item) for item in data]
    return change(data) if isinstance(data, Value) else data


def _parts(data: Any, depth: int = 0) -> Iterator[Any]:
    """Give the items of nested lists. A list or a matrix of numbers or arrays is one item."""
    if depth > _MOST_AXES:
        raise InvalidArgument(f"cannot make a tensor of lists nested over {_MOST_AXES} deep")
    types = set(map(type, data)) if isinstance(data, _LISTS) else set()
    if types and types.issubset(_LISTS):  # A call for each short row would be ten times as slow.
        types = set(map(type, chain.from_iterable(data)))
    if any(issubclass(cls, (Value, *_LISTS)) for cls in types):
        for item in data:
            yield from _parts(item, depth + 1)
    else:
        yield data


def kind_of(dtype: DType) -> str:
    return "f" if is_floating(dtype) else "i" if dtype.kind == "u" else dtype.kind


def kind_in(data: Any) -> str | None:
    """Return the most general kind among some numbers, or None if they are not numbers."""
    if kind := _PYTHON_KINDS.get(type(data)):
        return kind
    try:
        parts = _parts(data) if values_in(data) else [data]
        kinds = [kind_of((p if isinstance(p, Value) else np.asarray(p)).dtype) for p in parts]
        return max(kinds, key=_KINDS.index)
    except ValueError:
        return None


def shared_dtype(inputs: Sequence[Any]) -> DType | None:
    """Return the dtype that Python's numbers take: a value's, an array's, or a list's of values."""
    for item in inputs:
        if isinstance(item, Value) and item.spec.dtype.kind != "b":
            return item.spec.dtype
    arrays = [item.dtype for item in inputs if isinstance(getattr(item, "dtype", None), np.dtype)]
    listed = [own_dtype(item) for item in inputs if values_in(item)]
    return next((dtype for dtype in (*arrays, *listed) if dtype.kind != "b"), None)


def weak_dtype(data: Any, like: DType | None) -> DType | None:
    """Python's numbers and lists take the other operands' dtype, unless that changes their kind."""
    if like is None or hasattr(data, "dtype"):
        return None
    kind = kind_in(data)
    fits = kind == "i" or (kind in ("f", "c") and kind_of(like) in (kind, "c"))
    return like if fits else None


def own_dtype(data: Any) -> DType:
    """Return the dtype of lists that hold values: that of the values, if all else fits in it."""
    kind = kind_in(data)
    if kind is None:
        raise InvalidArgument(f"cannot make a tensor of {data!r:.60}: it is not all numbers")
    stated = {value.dtype for value in values_in(data) if kind_of(value.dtype) == kind}
    default = DEFAULT_DTYPES[kind]
    if kind == "i" and stated:
        dtype = np.result_type(*stated)
    else:
        dtype = stated.pop() if len(stated) == 1 else max([default, *stated], key=_width)
    arrays = [np.asarray(part) for part in _parts(data) if not isinstance(part, Value)]
    if dtype.kind in "iu":
        fits = all(np.array_equal(array.astype(dtype), array) for array in arrays)
    else:
        fits = not any(overflows(array.tolist(), dtype) for array in arrays)
    return dtype if fits else max(default, dtype, key=_width)


def _width(dtype: DType) -> int:
    return dtype.itemsize


def stacked(data: Any, dtype: DType | None = None) -> Any:
    """Make one value of lists that hold values. It uses ops, so tapes and graphs follow it."""
    dtype = own_dtype(data) if dtype is None else dtype
    if isinstance(data, Value):
        return data if data.dtype == dtype else cast(data, dtype)
    if values_in(data):
        return stack([stacked(item, dtype) for item in data])
    return as_array(data, dtype)


def contents(data: Any, dtype: DType) -> Array:
    """Make one array of lists that hold values, which become integers as they would in `cast`."""

    def read(value: Value) -> Any:
        return converted(np, np.asarray(value), dtype) if dtype.kind in "iu" else np.asarray(value)

    return as_array(map_values(read, data), dtype)


def as_array(data: Any, dtype: DType | None) -> Array:
    # NumPy warns of this for its own dtypes, and ml_dtypes does not.
    is_unsaid = dtype is not None and dtype.type.__module__ != "numpy" and overflows(data, dtype)
    if is_unsaid and np.geterr()["over"] != "ignore":
        warn(f"overflow: {data!r:.60} is too large for {dtype}; use a wider dtype")
    try:
        return np.array(data, dtype, order="C")
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot make a tensor of {data!r:.60}: {error}") from error


def overflows(data: Any, dtype: DType) -> bool:
    """Whether a Python number, or one in a list, is finite and too large for a float dtype."""
    may_overflow = dtype in _NORMAL_RANGES and not values_in(data)
    return may_overflow and _any_outside(data, 0, _NORMAL_RANGES[dtype][1])


def is_lost(data: Any, dtype: DType) -> bool:
    """Whether rounding to a dtype would make an infinity or a zero of a number that is neither."""
    if values_in(data) or dtype not in _NORMAL_RANGES:
        return is_out_of_range(data, dtype)
    return _any_outside(data, float(limits(dtype).smallest_subnormal), _NORMAL_RANGES[dtype][1])


def is_out_of_range(data: Any, dtype: DType) -> bool:
    """Whether a number or a list that takes a dtype is too large for it, or would be subnormal.

    The contents of a list's values may not be known, so their dtype decides.
    """
    if values_in(data):
        return weak_dtype(data, dtype) is not None and not _spans(dtype, own_dtype(data))
    return dtype in _NORMAL_RANGES and _any_outside(data, *_NORMAL_RANGES[dtype])


def wider_dtype(items: Sequence[Any], dtype: DType) -> DType:
    """Return the narrowest dtype beyond this one that has the range for some items, if any."""
    for wider in map(np.dtype, _WIDER_DTYPES[kind_of(dtype)]):
        if _width(wider) > _width(dtype) and not any(is_out_of_range(i, wider) for i in items):
            return wider
    return dtype


def scale_to_fit(data: Any, dtype: DType) -> float:
    """Return a power of two by which to divide Python's numbers, so that none overflows."""
    if not overflows(data, dtype):
        return 1.0
    sizes = _sizes(data)
    excess = sizes[sizes < math.inf].max() / _NORMAL_RANGES[dtype][1]
    return math.ldexp(1, math.ceil(math.log2(excess)))


def _spans(dtype: DType, other: DType) -> bool:
    ours, theirs = (np.iinfo(d) if d.kind in "iu" else limits(d) for d in (dtype, other))
    return float(ours.min) <= float(theirs.min) and float(theirs.max) <= float(ours.max)


def _any_outside(data: Any, low: float, high: float) -> bool:
    """Whether the size of any of Python's numbers is outside a range, and not 0 or infinite."""
    if type(data) is float or type(data) is int:
        return 0 < abs(data) < low or high < abs(data) < math.inf
    if hasattr(data, "dtype"):
        return False
    sizes = _sizes(data)
    return bool((((sizes < low) | (high < sizes)) & (sizes > 0) & (sizes < math.inf)).any())


def _sizes(data: Any) -> Array:
    """Return how large each real or imaginary part is. What is not numbers has none."""
    try:
        array = np.asarray(data)
    except ValueError:
        return np.zeros(0)
    if kind_of(array.dtype) not in _KINDS:
        return np.zeros(0)
    parts = [array.real, array.imag] if array.dtype.kind == "c" else array
    sizes: Array = np.abs(np.asarray(parts, float))
    return sizes
