"""Ops that reduce axes, and those that normalize along one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import numerics, rules
from modfs.runtime.ops.elementwise import WHERE_POSITIVE, cast, cast_like, equal, exp, wide
from modfs.runtime.ops.indexing import SLICE, along
from modfs.runtime.ops.numerics import narrowed, total, widened
from modfs.runtime.ops.rules import FLOATS, NUMBERS, REALS, sample
from modfs.runtime.ops.shapes import reshape
from modfs.runtime.specs import Shape, Spec

Axes: TypeAlias = int | Sequence[int] | None

_EXAMPLES = [
    Example([sample(2, 3)]),
    Example([sample(2, 3)], {"axis": -1}),
    Example([sample(2, 3, 2)], {"axis": (0, 2), "keepdims": True}),
]
_ALONG_ONE = [Example([sample(2, 3)]), Example([sample(2, 3)], {"axis": 0})]
_LABELLED = [
    Example([sample(2, 3), np.array([2, 0])]),
    Example([sample(3), np.array(1)]),
    Example([sample(2, 3), np.array([-100, 1])], {"ignore_index": -100}),
]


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
    return narrowed(total(x, axis, keepdims), x.dtype)


def _mean(xp: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return narrowed(numerics.quotient(xp, total(x, axis, keepdims), _count(x, axis)), x.dtype)


def _cumsum(xp: Any, x: Any, axis: int) -> Any:
    return narrowed(x.cumsum(axis, numerics.accumulator(x.dtype)), x.dtype)


def _cumsum_rule(x: Spec, *, axis: int) -> Spec:
    rules.checked_axis(axis, x.shape)
    return Spec(NUMBERS.of(x), x.shape)


def _cumsum_gradient(grad: Any, result: Any, x: Any, axis: int) -> list[Any]:
    backwards = along(axis, (None, None, -1))
    return [SLICE(CUMSUM(SLICE(grad, index=backwards), axis=axis), index=backwards)]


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
    grad = wide(grad)
    chosen = cast(equal(x, SPREAD_LIKE(result, x, **attrs)), grad.dtype)
    return [cast_like(chosen * SPREAD_LIKE(grad / SUM(chosen, **attrs), x, **attrs), x)]


def _shifted(xp: Any, x: Any, axis: int) -> Any:
    """Return a new array whose largest element along the axis is 0, so that exp cannot overflow."""
    x = widened(x)
    return x - x.max(axis, keepdims=True)


def _log_sum_exp(xp: Any, shifted: Any, axis: int) -> Any:
    return narrowed(xp.log(total(xp.exp(shifted), axis, keepdims=True)), shifted.dtype)


def _softmax(xp: Any, x: Any, axis: int = -1) -> Any:
    weights = xp.exp(_shifted(xp, x, axis))
    weights /= narrowed(total(weights, axis, keepdims=True), weights.dtype)
    return narrowed(weights, x.dtype)


def _log_softmax(xp: Any, x: Any, axis: int = -1) -> Any:
    shifted = _shifted(xp, x, axis)
    shifted -= _log_sum_exp(xp, shifted, axis)
    return narrowed(shifted, x.dtype)


def _softmax_rule(x: Spec, *, axis: int = -1) -> Spec:
    _reduced(x.shape, rules.checked_axis(axis, x.shape), False, needs_elements=True)
    return Spec(FLOATS.of(x), x.shape)


def _softmax_gradient(grad: Any, result: Any, x: Any, axis: int = -1) -> list[Any]:
    grad, result = wide(grad), wide(result)
    return [cast_like(result * (grad - SUM(grad * result, axis=axis, keepdims=True)), x)]


def _log_softmax_gradient(grad: Any, result: Any, x: Any, axis: int = -1) -> list[Any]:
    # A narrow logarithm has too few digits left to give its probability back.
    chances = SOFTMAX(wide(x), axis=axis) if numerics.is_narrow(x.dtype) else exp(result)
    grad = wide(grad)
    return [cast_like(grad - chances * SUM(grad, axis=axis, keepdims=True), x)]


def _stray_labels(xp: Any, logits: Any, labels: Any, ignore_index: int | None = None) -> Any:
    is_stray = numerics.outside(labels, 0, logits.shape[-1])
    if ignore_index is None:
        return is_stray
    return is_stray & numerics.outside(labels, ignore_index, ignore_index + 1)


def _classes(xp: Any, logits: Any, labels: Any, ignore_index: int | None) -> Any:
    """Return the labels as a column of int64, with -1 for those that are ignored."""
    reason = f"the label {{}} is out of range for {logits.shape[-1]} classes"
    numerics.refuse(labels, _stray_labels(xp, logits, labels, ignore_index), reason)
    classes = narrowed(labels, rules.INT64)[..., None]
    return classes if ignore_index is None else xp.where(classes == ignore_index, -1, classes)


def _cross_entropy(xp: Any, logits: Any, labels: Any, ignore_index: int | None = None) -> Any:
    classes, shifted = _classes(xp, logits, labels, ignore_index), _shifted(xp, logits, -1)
    losses = _log_sum_exp(xp, shifted, -1) - xp.take_along_axis(shifted, classes, -1)
    return narrowed(xp.where(classes[..., 0] < 0, 0, losses[..., 0]), logits.dtype)


def _one_hot(xp: Any, labels: Any, like: Any, ignore_index: int | None = None) -> Any:
    classes = _classes(xp, like, labels, ignore_index)
    return narrowed(classes == xp.arange(like.shape[-1]), like.dtype)


def _cross_entropy_rule(logits: Spec, labels: Spec, *, ignore_index: int | None = None) -> Spec:
    rules.INDICES.of(labels)
    if ignore_index is not None and (type(ignore_index) is not int or abs(ignore_index) >> 62):
        raise ValueError("ignore_index must be None, or an integer of at most 62 bits")
    rows = _reduced(logits.shape, -1, False, needs_elements=True)
    return Spec(FLOATS.of(logits), rules.merged(rows, labels.shape, "the rows and the labels"))


def _cross_entropy_gradient(grad: Any, result: Any, x: Any, labels: Any, **attrs: Any) -> list[Any]:
    logits = wide(x)
    wanted = ONE_HOT_LIKE(labels, logits, **attrs)
    slopes = (SOFTMAX(logits) - wanted) * SPREAD_LIKE(wide(grad), logits, axis=-1)
    if attrs.get("ignore_index") is not None:  # Even a row of NaNs is then ignored.
        slopes = WHERE_POSITIVE(slopes, SUM(wanted, axis=-1, keepdims=True))
    return [cast_like(slopes, x), None]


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
CUMSUM: Op = define(
    "CumSum",
    _cumsum,
    _cumsum_rule,
    _cumsum_gradient,
    [Example([sample(3, 2)], {"axis": 0}), Example([sample(2, 3)], {"axis": -1})],
)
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
SOFTMAX: Op = define("Softmax", _softmax, _softmax_rule, _softmax_gradient, _ALONG_ONE)
LOG_SOFTMAX = define("LogSoftmax", _log_softmax, _softmax_rule, _log_softmax_gradient, _ALONG_ONE)
CROSS_ENTROPY = define(
    "CrossEntropy",
    _cross_entropy,
    _cross_entropy_rule,
    _cross_entropy_gradient,
    _LABELLED,
    refuses=_stray_labels,
)
ONE_HOT_LIKE: Op = define(
    "OneHotLike",
    _one_hot,
    lambda labels, like, **how: Spec(_cross_entropy_rule(like, labels, **how).dtype, like.shape),
    examples=[Example([np.array([2, 0]), sample(2, 3)])],
    stops_gradient=True,
    refuses=lambda xp, labels, like, **how: _stray_labels(xp, like, labels, **how),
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


def cumsum(x: Any, axis: int | None = None) -> Any:
    """Return the running sums along an axis.

    Args:
        x: Numbers. Integers keep their dtype, so their sums can wrap around.
        axis: The axis, or None for the flattened value. A negative one counts from the end.

    Raises:
        InvalidArgument: `x` is boolean, or the axis is out of range.
    """
    return CUMSUM(reshape(x, -1), axis=0) if axis is None else CUMSUM(x, axis=rules.plain(axis))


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


def cross_entropy(logits: Any, labels: Any, *, ignore_index: int | None = None) -> Any:
    """Return one loss for each label: the negative `log_softmax` of its class.

    Args:
        logits: Floating-point scores, with the classes along the last axis.
        labels: Integers from 0 up, in the shape of the other axes.
        ignore_index: A label, such as -100, whose rows have a loss and a gradient of 0.

    Raises:
        InvalidArgument: A dtype is wrong, the shapes do not match, or a label is out of range.
    """
    attrs = {} if ignore_index is None else {"ignore_index": rules.plain(ignore_index)}
    return CROSS_ENTROPY(logits, rules.indices(labels), **attrs)
