"""What the kernels share: arithmetic that gives one answer with NumPy, CuPy and JAX."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from modfs.runtime.specs import DType, is_floating

_FLOAT32, _FLOAT64, _COMPLEX128 = np.dtype("float32"), np.dtype("float64"), np.dtype("complex128")


def is_traced(x: Any) -> bool:
    """Whether an array is JAX's, which cannot be written to, and may have no values yet."""
    return hasattr(x, "at")


def opaque(x: Any) -> Any:
    """Hide how one of JAX's arrays was computed from XLA, whose algebra moves infinities and NaNs.

    It takes `log(exp(x))` for `x`, and NaN times a mask of zeros for zeros.
    """
    return importlib.import_module("jax.lax").optimization_barrier(x)


def quotient(xp: Any, x: Any, y: Any, out: Any = None) -> Any:
    """Divide. XLA would multiply by the reciprocal of a `y` that broadcasts, which can overflow."""
    if xp is not np and is_traced(x):
        return x / opaque(xp.broadcast_arrays(x, y)[1])
    return xp.divide(x, y) if out is None else xp.divide(x, y, out=out)


def is_narrow(dtype: DType) -> bool:
    """Whether a dtype is a float with fewer bits than float32."""
    return dtype.itemsize < 4 and is_floating(dtype)


def widened(x: Any) -> Any:
    """Return an array to compute in: float32, if its floats are narrower."""
    return x.astype(np.float32) if is_narrow(x.dtype) else x


def narrowed(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def accumulator(dtype: DType) -> DType:
    """Return the dtype to add in. Adding ones to a float32, one at a time, stalls at 2**24."""
    return _FLOAT64 if is_floating(dtype) else _COMPLEX128 if dtype.kind == "c" else dtype


def total(x: Any, axis: Any, keepdims: bool = False) -> Any:
    """Return a sum, in the accumulator's dtype."""
    return x.sum(axis, accumulator(x.dtype), keepdims=keepdims)


def converted(xp: Any, x: Any, dtype: DType) -> Any:
    """Cast an array, with one answer where the libraries have several."""
    if x.dtype == dtype:
        return x
    if is_narrow(dtype):  # XLA and PyTorch round to float32 first, and NumPy does not.
        return narrowed(x, _FLOAT32).astype(dtype)
    if not (dtype.kind in "iu" and is_floating(x.dtype)):
        return narrowed(widened(x), dtype)
    # What a processor makes of a float that the integer dtype cannot hold is not defined.
    x, limits = widened(x), np.iinfo(dtype)
    low, high = float(limits.min), float(limits.max + 1)  # A float holds both exactly.
    if xp is np and x.size and low <= x.min() and x.max() < high:
        return x.astype(dtype)
    inside = xp.where((low < x) & (x < high), x, 0).astype(dtype)
    ends = dtype.type(limits.min), dtype.type(limits.max)
    return xp.where(x <= low, ends[0], xp.where(x >= high, ends[1], inside))


def written(whole: Any, index: Any, x: Any) -> Any:
    """Return a new array, `whole`, with `x` at an index."""
    if is_traced(whole):
        return whole.at[index].set(x)
    whole[index] = x
    return whole


def stored(result: Any, out: Any) -> Any:
    """Return a result, in `out` if there is one."""
    return result if out is None else written(out, ..., result)


def outside(integers: Any, low: int, high: int) -> Any:
    """Return where integers of any dtype are not in `range(low, high)`."""
    signed = narrowed(integers, np.dtype(np.int64))  # A huge unsigned one becomes negative.
    return (signed < (max(low, 0) if integers.dtype.kind == "u" else low)) | (signed >= high)


def refuse(values: Any, is_wrong: Any, reason: str) -> None:
    """Raise for the first wrong value, which `reason` has braces for.

    XLA cannot raise, so the kernel's row must also give `is_wrong` as its `refuses`.
    """
    if not is_traced(is_wrong) and is_wrong.any():
        raise ValueError(reason.format(values[is_wrong][0]))
