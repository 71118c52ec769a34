"""The kernels of the ops on each element. Each takes `out=`, an input that it may overwrite."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modfs.runtime.ops import numerics
from modfs.runtime.ops.numerics import narrowed, stored, widened
from modfs.runtime.specs import is_floating

# A least-squares fit of atanh(erf(x)) / x in x squared, highest power first. Taking tanh of it
# keeps the relative error small near zero. Beyond the limit, erf is 1 in float32.
_ERF_POLYNOMIAL = (
    1.41871108e-07,
    -5.66874197e-06,
    8.76386283e-05,
    -0.00061978735,
    -0.000191828488,
    0.102769055,
    1.12837927,
)
_ERF_LIMIT = 4.5
_SPECIAL_FUNCTIONS = {"jax.numpy": "jax.scipy.special", "cupy": "cupyx.scipy.special"}


def ufunc(name: str, arity: int) -> Callable[..., Any]:
    """Return a kernel that unpacks no arguments, since that would cost as much as a small ufunc."""

    def unary(xp: Any, x: Any, out: Any = None) -> Any:
        return getattr(xp, name)(x) if out is None else getattr(xp, name)(x, out=out)

    def binary(xp: Any, x: Any, y: Any, out: Any = None) -> Any:
        return getattr(xp, name)(x, y) if out is None else getattr(xp, name)(x, y, out=out)

    return unary if arity == 1 else binary


def erf(xp: Any, x: Any, out: Any = None) -> Any:
    if x.dtype != np.float64:
        near = xp.clip(widened(x), -_ERF_LIMIT, _ERF_LIMIT)
        square = near * near
        total = square * _ERF_POLYNOMIAL[0]
        for coefficient in _ERF_POLYNOMIAL[1:-1]:
            total += coefficient
            total *= square
        total += _ERF_POLYNOMIAL[-1]
        total *= near
        if out is not None and out.dtype == total.dtype:
            return xp.tanh(total, out=out)
        result = narrowed(xp.tanh(total), x.dtype)
    elif xp is np:
        result = np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape).copy()
    else:
        result = importlib.import_module(_SPECIAL_FUNCTIONS[xp.__name__]).erf(x)
    return stored(result, out)


def sigmoid(xp: Any, x: Any, out: Any = None) -> Any:
    return stored(narrowed(1 / (1 + xp.exp(-widened(x))), x.dtype), out)


def negative_exponents(xp: Any, x: Any, y: Any) -> Any:
    return y < 0 if y.dtype.kind == "i" else xp.zeros((), bool)


def power(xp: Any, x: Any, y: Any, **out: Any) -> Any:
    if y.dtype.kind == "i":
        reason = "an integer cannot have the negative exponent {}; cast to a float"
        numerics.refuse(y, negative_exponents(xp, x, y), reason)
    if not numerics.is_traced(y):
        return xp.power(x, y, **out)
    if is_floating(y.dtype):
        # NumPy and PyTorch take a root for a lone exponent of a half, which makes NaN of -inf.
        is_root = y.size == 1 and y.dtype.itemsize >= 4
        return xp.where(y == 0.5, xp.sqrt(x), xp.power(x, y)) if is_root else xp.power(x, y)
    result = xp.ones_like(x)
    for bit in range(8 * y.dtype.itemsize):  # JAX's own power reads only the lowest six.
        result, x = xp.where((y >> bit) & 1, result * x, result), x * x
    return result


def sign(xp: Any, x: Any, out: Any = None) -> Any:
    return stored(narrowed(x > 0, x.dtype) - narrowed(x < 0, x.dtype), out)  # 0 for NaN


def relu(xp: Any, x: Any, **out: Any) -> Any:
    return xp.maximum(x, x.dtype.type(0), **out)


def where_positive(xp: Any, x: Any, gate: Any, out: Any = None) -> Any:
    is_open = ~(gate <= 0)  # So that a NaN does not hide a gradient.
    if xp is not np:
        return xp.where(is_open, x, x.dtype.type(0))
    # NumPy's `where` branches on each element, and multiplying floats would make NaN of an
    # infinity behind a closed gate. Multiplying their bits does neither.
    bits = f"u{x.dtype.itemsize}"
    out = np.empty(np.broadcast(x, gate).shape, x.dtype) if out is None else out
    np.multiply(x.view(bits), is_open, out=out.view(bits))
    return out


def where(xp: Any, condition: Any, x: Any, y: Any, out: Any = None) -> Any:
    if out is y:
        xp.copyto(out, x, where=condition)
    elif out is x:
        xp.copyto(out, y, where=~condition)
    else:
        return xp.where(condition, x, y)
    return out
