"""Random numbers as a pure function of a seed, the number of a draw, and an element's position.

The bits are those of Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random
numbers: as easy as 1, 2, 3", 2011). It needs only integers, so every device gives the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modfs.runtime.op import Example, Op, define
from modfs.runtime.specs import DType, Shape, Spec, as_dtype, limits

STATE = Spec(np.dtype(np.uint64), (2,))
"""The seed, and the number of the draw."""

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_FLOATS = "float16", "bfloat16", "float32", "float64"
_MOST_CHOICES = 1 << 32  # A remainder of 64 bits is then uniform to 1 part in 2**32.

_Words = tuple[Any, Any]


def threefry(key: _Words, counter: _Words) -> _Words:
    """Encrypt counters. Each of the two is a pair of arrays of uint32."""
    keys = *key, key[0] ^ key[1] ^ _PARITY
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            x += y
            carried = y >> (32 - rotation)
            y <<= rotation
            y |= carried
            y ^= x
        x += keys[group % 3]
        y += keys[(group + 1) % 3] + np.uint32(group)
    return x, y


def _halves(numbers: Any) -> _Words:
    return (numbers >> 32).astype(np.uint32), numbers.astype(np.uint32)


def _words(xp: Any, state: Any, shape: tuple[int, ...]) -> _Words:
    """Return 64 bits for each element. Each draw has a key of its own, so no two overlap."""
    key = threefry(_halves(state[:1]), _halves(state[1:]))
    return threefry(key, _halves(xp.arange(math.prod(shape), dtype=np.uint64)))


def _bits(xp: Any, state: Any, shape: tuple[int, ...]) -> Any:
    high, low = _words(xp, state, shape)
    return (high.astype(np.uint64) << 32 | low.astype(np.uint64)).reshape(shape)


def _uniform(xp: Any, state: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    digits = int(limits(dtype).nmant) + 1  # With more, rounding could give 1.
    steps = _bits(xp, state, shape) >> (64 - digits)
    return (steps.astype(np.float64) * 2.0**-digits).astype(dtype)


def _normal(xp: Any, state: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    """Box and Muller's transform. Libraries differ in a float64's last digit, so it is rounded."""
    u, v = ((word.astype(np.float64) + 0.5) * 2.0**-32 for word in _words(xp, state, shape))
    normal = xp.sqrt(-2 * xp.log(u)) * xp.cos(2 * math.pi * v)
    return normal.astype(np.float32).astype(dtype).reshape(shape)


def _integers(xp: Any, state: Any, shape: tuple[int, ...], low: int, high: int) -> Any:
    return (_bits(xp, state, shape) % np.uint64(high - low)).astype(np.int64) + np.int64(low)


def _drawn(state: Spec, shape: Shape, dtype: DType) -> Spec:
    if not STATE.admits(state):
        raise ValueError(f"the state must be {STATE}")
    if any(size is not None and size < 0 for size in shape or ()):
        raise ValueError("sizes cannot be negative")
    return Spec(dtype, shape)


def _floats_rule(state: Spec, *, shape: Shape, dtype: DType) -> Spec:
    if not isinstance(dtype, np.dtype) or dtype.name not in _FLOATS:
        raise ValueError(f"the dtype must be one of {', '.join(_FLOATS)}")
    return _drawn(state, shape, as_dtype(dtype))


def _integers_rule(state: Spec, *, shape: Shape, low: int, high: int) -> Spec:
    if type(low) is not int or type(high) is not int:
        raise ValueError("low and high must be Python's integers")
    if not (-(1 << 63) <= low < high <= 1 << 63 and high - low <= _MOST_CHOICES):
        raise ValueError("high must exceed low, by at most 2**32, within the range of int64")
    return _drawn(state, shape, np.dtype(np.int64))


def _row(name: str, kernel: Callable[..., Any], rule: Callable[..., Spec], **attrs: Any) -> Op:
    examples = [Example([np.array([7, 1], STATE.dtype), np.array([2, 3])], attrs)]
    return define(name, kernel, rule, None, examples, constants=("shape",), stops_gradient=True)


UNIFORM = _row("RandomUniform", _uniform, _floats_rule, dtype=np.dtype(np.float32))
NORMAL = _row("RandomNormal", _normal, _floats_rule, dtype=np.dtype(np.float32))
INTEGERS = _row("RandomIntegers", _integers, _integers_rule, low=-3, high=100)
