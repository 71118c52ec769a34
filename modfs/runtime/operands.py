"""What Python's numbers and lists mean as operands: their dtype, and the values inside them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from modfs.caller import warn
from modfs.dtypes import RUNTIME_DTYPES
from modfs.errors import InvalidArgument
from modfs.runtime.ops.building import stack
from modfs.runtime.ops.elementwise import cast
from modfs.runtime.specs import Array, DType, is_floating, limits
from modfs.runtime.values import Value

_LISTS = list, tuple
_MOST_AXES = 64
_KINDS = "bifc"  # Each can stand for those before it.
_PYTHON_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}
DEFAULT_DTYPES = dict(zip(_KINDS, map(np.dtype, ["?", "i8", "f4", "c8"]), strict=True))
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


def _parts(data: Any, depth: int = 0) -> Iterator[Any]:
    """Give the items of nested lists. A list of nothing but numbers or arrays is one item."""
    if depth > _MOST_AXES:
        raise InvalidArgument(f"cannot make a tensor of lists nested over {_MOST_AXES} deep")
    types = set(map(type, data)) if isinstance(data, _LISTS) else ()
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
    if len(stated) == 1:
        return stated.pop()
    default = DEFAULT_DTYPES[kind]
    return max([default, *(d for d in stated if d.kind != "u")], key=lambda d: d.itemsize)


def stacked(data: Any, dtype: DType | None = None) -> Any:
    """Make one value of lists that hold values. It uses ops, so tapes and graphs follow it."""
    dtype = own_dtype(data) if dtype is None else dtype
    if isinstance(data, Value):
        return data if data.dtype == dtype else cast(data, dtype)
    if values_in(data):
        return stack([stacked(item, dtype) for item in data])
    return as_array(data, dtype)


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
    return dtype in _NORMAL_RANGES and _any_between(data, _NORMAL_RANGES[dtype][1], math.inf)


def is_out_of_range(data: Any, dtype: DType) -> bool:
    """Whether it overflows, or is so small that it would lose digits or become zero."""
    if dtype not in _NORMAL_RANGES:
        return False
    smallest, largest = _NORMAL_RANGES[dtype]
    return _any_between(data, 0, smallest) or _any_between(data, largest, math.inf)


def _any_between(data: Any, low: float, high: float) -> bool:
    if type(data) in _PYTHON_KINDS:
        return bool(low < abs(data) < high)
    if hasattr(data, "dtype") or values_in(data) or kind_in(data) is None:
        return False
    sizes = np.abs(np.asarray(data, np.complex128))
    return bool(((low < sizes) & (sizes < high)).any())
