"""Ops that reduce axes, and those that normalize along one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import rules
from modfs.runtime.ops.elementwise import cast, equal, exp
from modfs.runtime.ops.rules import FLOATS, NUMBERS, REALS, narrowed, sample, widened
from modfs.runtime.specs import Shape, Spec

Axes: TypeAlias = int | Sequence[int] | None

_EXAMPLES = [
    Example([sample(2, 3)]),
    Example([sample(2, 3)], {"axis": -1}),
    Example([sample(2, 3, 2)], {"axis": (0, 2), "keepdims": True}),
]
_ALONG_ONE = [Example([sample(2, 3)]), Example([sample(2, 3)], {"axis": 0})]
_LABELLED = [Example([sample(2, 3), np.array([2, 0])]), Example([sample(3), np.array(1)])]


def _reduced(shape: Shape, axis: Any, keepdims: bool, *, needs_elements: bool = False) -> Shape:
    rules.check_flags(keepdims=keepdims)
    axes = range(len(shape or ())) if axis is None else rules.checked_axes(axis, shape)
    if shape is None:
        return () if axis is None and not keepdims else None
    if needs_elements and any(shape[at] == 0 for at in axes):
        raise ValueError("an empty axis has no largest or smallest element")
    return tuple(1 if at in axes else n for at, n in enumerate(shape) if keepdims or at not in axes)


def _rule(dtypes: rules.DTypeSet, *, needs_elements: bool = False) -> Callable[..., Spec]:
    def shape_rule(x: Spec, *, axis: Any = None, keepdims: bool = False) -> Spec:
        return Spec(dtypes.of(x), _reduced(x.shape, axis, keepdims, needs_elements=needs_elements))

    return shape_rule


def _argmax_rule(x: Spec, *, axis: int | None = None, keepdims: bool = False) -> Spec:
    REALS.of(x)
    if axis is not None:
        rules.checked_axis(axis, x.shape)
    return Spec(rules.INT64, _reduced(x.shape, axis, keepdims, needs_elements=True))


def _count(x: Any, axis: Any) -> int:
    if axis is None:
        return int(x.size)
    return int(math.prod(x.shape[at] for at in (axis if type(axis) is tuple else (axis,))))


def _sum(xp: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    wide = widened(x)
    return narrowed(wide.sum(axis, wide.dtype, keepdims=keepdims), x.dtype)


def _mean(xp: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return narrowed(widened(x).sum(axis, keepdims=keepdims) / _count(x, axis), x.dtype)


def _argmax(xp: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return narrowed(widened(x).argmax(axis, keepdims=keepdims), rules.INT64)


def _spread(
    xp: Any, x: Any, like: Any, axis: Any = None, keepdims: bool = False, average: bool = False
) -> Any:
    if average:
        x = narrowed(widened(x) / _count(like, axis), x.dtype)
    return xp.broadcast_to(x if keepdims or axis is None else xp.expand_dims(x, axis), like.shape)


def _spread_rule(
    x: Spec, like: Spec, *, axis: Any = None, keepdims: bool = False, average: bool = False
) -> Spec:
    rules.merged(x.shape, _reduced(like.shape, axis, keepdims), "the input and the reduction")
    return Spec(FLOATS.of(x), like.shape)


def _spread_gradient(
    grad: Any, result: Any, x: Any, like: Any, average: bool = False, **attrs: Any
) -> list[Any]:
    return [(MEAN if average else SUM)(grad, **attrs), None]


def _extreme_gradient(grad: Any, result: Any, x: Any, **attrs: Any) -> list[Any]:
    """Share the gradient evenly among the elements that tie."""
    chosen = cast(equal(x, SPREAD_LIKE(result, x, **attrs)), x.dtype)
    return [chosen * SPREAD_LIKE(grad / SUM(chosen, **attrs), x, **attrs)]


def _shifted(xp: Any, x: Any, axis: int) -> Any:
    """Return a new array whose largest element along the axis is 0, so that exp cannot overflow."""
    wide = widened(x)
    return wide - wide.max(axis, keepdims=True)


def _softmax(xp: Any, x: Any, axis: int = -1) -> Any:
    weights = xp.exp(_shifted(xp, x, axis))
    weights /= weights.sum(axis, keepdims=True)
    return narrowed(weights, x.dtype)


def _log_softmax(xp: Any, x: Any, axis: int = -1) -> Any:
    shifted = _shifted(xp, x, axis)
    shifted -= xp.log(xp.exp(shifted).sum(axis, keepdims=True))
    return narrowed(shifted, x.dtype)


def _softmax_rule(x: Spec, *, axis: int = -1) -> Spec:
    _reduced(x.shape, rules.checked_axis(axis, x.shape), False, needs_elements=True)
    return Spec(FLOATS.of(x), x.shape)


def _cross_entropy(xp: Any, logits: Any, labels: Any) -> Any:
    classes = logits.shape[-1]
    signed = narrowed(labels, rules.INT64)
    is_stray = (signed < 0) | (signed >= classes)
    if xp is np and is_stray.any():
        raise ValueError(f"the label {labels[is_stray][0]} is out of range for {classes} classes")
    shifted = _shifted(xp, logits, -1)
    chosen = xp.take_along_axis(shifted, signed[..., None], -1)[..., 0]
    losses = xp.log(xp.exp(shifted).sum(-1)) - chosen
    # Other devices cannot raise without stalling, so there a stray label shows as NaN.
    return narrowed(losses if xp is np else xp.where(is_stray, np.nan, losses), logits.dtype)


def _cross_entropy_rule(logits: Spec, labels: Spec) -> Spec:
    rules.INDICES.of(labels)
    rows = _reduced(logits.shape, -1, False, needs_elements=True)
    return Spec(FLOATS.of(logits), rules.merged(rows, labels.shape, "the rows and the labels"))


def _cross_entropy_gradient(grad: Any, result: Any, logits: Any, labels: Any) -> list[Any]:
    error = SOFTMAX(logits) - ONE_HOT_LIKE(labels, logits)
    return [error * SPREAD_LIKE(grad, logits, axis=-1), None]


def _extreme(name: str) -> Op:
    def kernel(xp: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return getattr(x, name.lower())(axis, keepdims=keepdims)

    return define(name, kernel, _rule(REALS, needs_elements=True), _extreme_gradient, _EXAMPLES)


SUM: Op = define(
    "Sum", _sum, _rule(NUMBERS), lambda g, z, x, **how: [SPREAD_LIKE(g, x, **how)], _EXAMPLES
)
MEAN: Op = define(
    "Mean",
    _mean,
    _rule(FLOATS),
    lambda g, z, x, **how: [SPREAD_LIKE(g, x, average=True, **how)],
    _EXAMPLES,
)
MAX, MIN = _extreme("Max"), _extreme("Min")
ARGMAX = define("ArgMax", _argmax, _argmax_rule, None, _ALONG_ONE)
SPREAD_LIKE: Op = define(
    "SpreadLike",
    _spread,
    _spread_rule,
    _spread_gradient,
    [
        Example([sample(2), sample(2, 3)], {"axis": -1}),
        Example([sample(), sample(2, 3)], {"average": True}),
    ],
)
SOFTMAX: Op = define(
    "Softmax",
    _softmax,
    _softmax_rule,
    lambda g, z, x, axis=-1: [z * (g - SUM(g * z, axis=axis, keepdims=True))],
    _ALONG_ONE,
)
LOG_SOFTMAX = define(
    "LogSoftmax",
    _log_softmax,
    _softmax_rule,
    lambda g, z, x, axis=-1: [g - exp(z) * SUM(g, axis=axis, keepdims=True)],
    _ALONG_ONE,
)
CROSS_ENTROPY = define(
    "CrossEntropy", _cross_entropy, _cross_entropy_rule, _cross_entropy_gradient, _LABELLED
)
ONE_HOT_LIKE: Op = define(
    "OneHotLike",
    lambda xp, labels, like: (labels[..., None] == xp.arange(like.shape[-1])).astype(like.dtype),
    lambda labels, like: Spec(_cross_entropy_rule(like, labels).dtype, like.shape),
    examples=[Example([np.array([2, 0]), sample(2, 3)])],
    stops_gradient=True,
)


def sum(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Add along some axes.

    Args:
        x: Numbers. Integers keep their dtype, so their sum can wrap around.
        axis: An axis, several, or None for all. A negative one counts from the end.
        keepdims: Keep the reduced axes, with a size of 1.

    Raises:
        InvalidArgument: `x` is boolean, or an axis is repeated or out of range.
    """
    return SUM(x, axis=rules.plain(axis), keepdims=keepdims)


def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Average along some axes.

    Args:
        x: Floating-point numbers.
        axis: An axis, several, or None for all. A negative one counts from the end.
        keepdims: Keep the reduced axes, with a size of 1.

    Raises:
        InvalidArgument: `x` is not floating, or an axis is repeated or out of range.
    """
    return MEAN(x, axis=rules.plain(axis), keepdims=keepdims)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Return the largest elements along some axes.

    Args:
        x: Real numbers. Those that tie share the gradient.
        axis: An axis, several, or None for all. A negative one counts from the end.
        keepdims: Keep the reduced axes, with a size of 1.

    Raises:
        InvalidArgument: `x` is boolean or complex, or an axis is empty, repeated or out of range.
    """
    return MAX(x, axis=rules.plain(axis), keepdims=keepdims)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Return the smallest elements along some axes.

    Args:
        x: Real numbers. Those that tie share the gradient.
        axis: An axis, several, or None for all. A negative one counts from the end.
        keepdims: Keep the reduced axes, with a size of 1.

    Raises:
        InvalidArgument: `x` is boolean or complex, or an axis is empty, repeated or out of range.
    """
    return MIN(x, axis=rules.plain(axis), keepdims=keepdims)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Return where the first largest element is, as int64.

    Args:
        x: Real numbers.
        axis: The axis to search along, or None for the flattened value.
        keepdims: Keep the reduced axes, with a size of 1.

    Raises:
        InvalidArgument: `x` is boolean or complex, or the axis is empty or out of range.
    """
    return ARGMAX(x, axis=rules.plain(axis), keepdims=keepdims)


def softmax(x: Any, axis: int = -1) -> Any:
    """Return `exp(x)`, scaled to sum to 1 along an axis. An element of -inf gets 0.

    Args:
        x: Floating-point numbers, however large.
        axis: The axis of the classes. A negative one counts from the end.

    Raises:
        InvalidArgument: `x` is not floating, or the axis is empty or out of range.
    """
    return SOFTMAX(x, axis=rules.plain(axis))


def log_softmax(x: Any, axis: int = -1) -> Any:
    """Return the logarithm of `softmax`, without its underflow.

    Args:
        x: Floating-point numbers, however large.
        axis: The axis of the classes. A negative one counts from the end.

    Raises:
        InvalidArgument: `x` is not floating, or the axis is empty or out of range.
    """
    return LOG_SOFTMAX(x, axis=rules.plain(axis))


def cross_entropy(logits: Any, labels: Any) -> Any:
    """Return one loss for each label: the negative `log_softmax` of its class.

    Args:
        logits: Floating-point scores, with the classes along the last axis.
        labels: Integers from 0 up, in the shape of the other axes.

    Raises:
        InvalidArgument: A dtype is wrong, the shapes do not match, or a label is out of range.
            Under XLA and on a GPU, such a label gives NaN instead.
    """
    return CROSS_ENTROPY(logits, rules.indices(labels))
