"""Checking gradients against central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modfs.errors import FailedPrecondition, InvalidArgument
from modfs.runtime.execution.context import scopes
from modfs.runtime.gradients.tape import Tape
from modfs.runtime.specs import Array, is_floating
from modfs.runtime.tensors import EagerValue, Tensor, Variable, tensor


def check_gradient(f: Callable[..., Any], *inputs: Any) -> None:
    """Compare the gradient of `f(*inputs)` with central differences.

    Every element of every floating input is checked, at two calls of `f` each.

    Args:
        f: It returns a tensor or a sequence of them.
        *inputs: Its arguments. Those other than variables are widened to float64 if `f` takes that.

    Raises:
        AssertionError: The two differ. The message says where, and gives both.
        InvalidArgument: No input or no result is floating, or one is narrower than float32.
        FailedPrecondition: This was called in a graph's block.
        Unimplemented: An op on the way has no gradient.
    """
    if scopes.graph is not None:
        raise FailedPrecondition("check_gradient needs values; call it outside a graph's block")
    values = [_as_argument(value) for value in inputs]
    if not any(map(_is_checked, values)):
        raise InvalidArgument("check_gradient needs a floating input")
    wide = [tensor(v, np.float64) if _is_checked(v) and type(v) is Tensor else v for v in values]
    try:
        _outputs(f, wide)
    except InvalidArgument:  # It mixes its inputs with narrower values of its own.
        _check(f, values)
    else:
        _check(f, wide)


def _check(f: Callable[..., Any], values: Sequence[Any]) -> None:
    checked = {index: value for index, value in enumerate(values) if _is_checked(value)}
    with Tape() as tape:
        tape.watch(*checked.values())
        outputs = _outputs(f, values)
    coarsest = min((v.dtype for v in [*checked.values(), *outputs]), key=lambda d: d.itemsize)
    if coarsest.itemsize < 4:
        raise InvalidArgument("check_gradient needs float32 or float64; differences drown in less")
    epsilon = float(np.finfo(coarsest).eps)
    spacing = epsilon ** (1 / 3)  # Where the errors of truncation and of rounding are equal.

    # Unequal weights, because a plain sum hides mistakes: that of a softmax is constant.
    random = np.random.default_rng(0)
    weights = [tensor(random.uniform(0.5, 1.5, y.numpy().shape), y.dtype) for y in outputs]
    for index, grad in tape.gradient(outputs, checked, weights).items():
        expected, rounding = _differences(f, values, index, _flat(weights), spacing)
        found = np.zeros_like(expected) if grad is None else grad.numpy().astype(np.float64)
        allowed = 2 * spacing * abs(expected) + 4 * epsilon * rounding + 10 * spacing**2
        wrong = ~(np.isfinite(expected) & (abs(found - expected) <= allowed))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"the gradient for input {index} is wrong in {wrong.sum()} of {wrong.size} "
                f"elements: at {list(at)} it is {found[at]:.8g}, "
                f"and central differences give {expected[at]:.8g}"
            )


def _differences(
    f: Callable[..., Any], values: Sequence[Any], index: int, weights: Array, spacing: float
) -> tuple[Array, Array]:
    """Return the slopes along one input, and by how much each magnifies rounding."""
    value = values[index]
    center = value.numpy()

    def outputs_at(point: Array) -> Array:
        if not isinstance(value, Variable):
            return _flat(_outputs(f, [*values[:index], tensor(point), *values[index + 1 :]]))
        original = value.read()
        value.assign(point)
        try:
            return _flat(_outputs(f, values))
        finally:
            value.assign(original)

    slopes, rounding = np.zeros(center.shape), np.zeros(center.shape)
    for at in np.ndindex(center.shape):
        above, below = center.copy(), center.copy()
        distance = spacing * max(1.0, abs(float(center[at])))
        above[at] += distance
        below[at] -= distance
        width = float(above[at]) - float(below[at])
        high, low = outputs_at(above), outputs_at(below)
        moved = high != low
        slopes[at] = weights[moved] @ (high[moved] - low[moved]) / width
        rounding[at] = weights[moved] @ abs(high[moved]) / width
    return slopes, rounding


def _as_argument(value: Any) -> Any:
    """Give each tensor a handle of its own, so that one passed twice counts as two inputs."""
    if isinstance(value, Variable):
        return value
    return tensor(value) if isinstance(value, float | list) or hasattr(value, "dtype") else value


def _is_checked(value: Any) -> bool:
    return isinstance(value, EagerValue) and is_floating(value.dtype)


def _outputs(f: Callable[..., Any], values: Sequence[Any]) -> list[EagerValue]:
    # Aliases, because `f` may give up what it is passed.
    result = f(*(value._alias() if type(value) is Tensor else value for value in values))
    results = result if isinstance(result, list | tuple) else [result]
    if outputs := list(filter(_is_checked, results)):
        return outputs
    raise InvalidArgument(f"check_gradient needs a floating tensor from f, not {result!r:.60}")


def _flat(values: Sequence[EagerValue]) -> Array:
    return np.concatenate([value.numpy().ravel() for value in values], dtype=np.float64)
