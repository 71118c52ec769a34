"""The product of matrices, in batches that broadcast."""

from __future__ import annotations

from typing import Any

from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import numerics, rules
from modfs.runtime.ops.elementwise import cast_like, wide
from modfs.runtime.ops.numerics import narrowed, widened
from modfs.runtime.ops.rules import sample
from modfs.runtime.ops.shapes import reshape_like, sum_like
from modfs.runtime.specs import Shape, Spec

# BLAS adds in its operands' dtype, so a longer inner axis is cut into blocks of this size.
_BLOCK = 4096
_MOST_COMPILED_BLOCKS = 64


def _oriented(shape: Shape, transposed: bool) -> Shape:
    if shape == ():
        raise ValueError("a scalar is not a matrix; use * to scale")
    if shape is None or not transposed:
        return shape
    if len(shape) == 1:
        raise ValueError("a vector cannot be transposed")
    return (*shape[:-2], shape[-1], shape[-2])


def _rule(a: Spec, b: Spec, *, transpose_a: bool = False, transpose_b: bool = False) -> Spec:
    dtype = rules.NUMBERS.of(a, b)
    rules.check_flags(transpose_a=transpose_a, transpose_b=transpose_b)
    left, right = _oriented(a.shape, transpose_a), _oriented(b.shape, transpose_b)
    if left is None or right is None:
        return Spec(dtype, None)
    rules.agreed([left[-1], right[-2:][0]], "the inner sizes")
    batch = rules.broadcast(left[:-2], right[:-2]) or ()
    return Spec(dtype, (*batch, *left[-2:-1], *right[-2:][1:]))


def _kernel(xp: Any, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    left = widened(a.swapaxes(-1, -2) if transpose_a else a)
    right = widened(b.swapaxes(-1, -2) if transpose_b else b)
    inner, dtype = left.shape[-1], numerics.accumulator(left.dtype)
    if inner <= _BLOCK or dtype == left.dtype:
        return narrowed(xp.matmul(left, right), a.dtype)
    if numerics.is_traced(left) and inner > _BLOCK * _MOST_COMPILED_BLOCKS:
        return narrowed(xp.matmul(left.astype(dtype), right.astype(dtype)), a.dtype)

    def block(start: int) -> Any:
        span = slice(start, start + _BLOCK)
        return xp.matmul(left[..., span], right[span] if right.ndim == 1 else right[..., span, :])

    sums = block(0).astype(dtype)
    for start in range(_BLOCK, inner, _BLOCK):
        sums += block(start)
    return narrowed(sums, a.dtype)


def _gradient(
    grad: Any, result: Any, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False
) -> list[Any]:
    left, right = _as_matrix(a, a, -2), _as_matrix(b, b, -1)
    grad = _as_matrix(_as_matrix(grad, b, -1), a, -2)

    def of_a() -> Any:
        if transpose_a:
            return _product_like(left, right, grad, transpose_a=transpose_b, transpose_b=True)
        return _product_like(left, grad, right, transpose_b=not transpose_b)

    def of_b() -> Any:
        if transpose_b:
            return _product_like(right, grad, left, transpose_a=True, transpose_b=transpose_a)
        return _product_like(right, left, grad, transpose_a=not transpose_a)

    return [
        lambda: of_a() if left is a else reshape_like(of_a(), a),
        lambda: of_b() if right is b else reshape_like(of_b(), b),
    ]


def _product_like(like: Any, a: Any, b: Any, **transposes: bool) -> Any:
    """Return a product, summed over the batches that `like` lacks before it is rounded."""
    return cast_like(sum_like(MATMUL(wide(a), wide(b), **transposes), like), like)


def _as_matrix(x: Any, operand: Any, axis: int) -> Any:
    """Give `x` the axis that a product lacks if `operand` is a vector."""
    return x if len(operand.shape or ()) > 1 else EXPAND_IF_VECTOR(x, operand, axis=axis)


def _expanded_rule(x: Spec, operand: Spec, *, axis: int) -> Spec:
    if x.shape is None or operand.shape is None:
        return Spec(x.dtype, None)
    if len(operand.shape) != 1:
        return Spec(x.dtype, x.shape)
    at = rules.checked_axis(axis, (*x.shape, 1))
    return Spec(x.dtype, (*x.shape[:at], 1, *x.shape[at:]))


MATMUL: Op = define(
    "MatMul",
    _kernel,
    _rule,
    _gradient,
    [
        Example([sample(2, 3), sample(3, 4)]),
        Example([sample(2, 1, 2, 3), sample(2, 3, 1)]),
        Example([sample(3, 2), sample(3, 4)], {"transpose_a": True}),
        Example([sample(2, 2, 3), sample(4, 3)], {"transpose_b": True}),
        Example([sample(3, 2), sample(4, 3)], {"transpose_a": True, "transpose_b": True}),
        Example([sample(3), sample(2, 3, 2)]),
        Example([sample(2, 2, 3), sample(3)]),
        Example([sample(3), sample(3, seed=1)]),
    ],
)
EXPAND_IF_VECTOR = define(
    "ExpandIfVector",
    lambda xp, x, operand, axis: xp.expand_dims(x, axis) if operand.ndim == 1 else x,
    _expanded_rule,
    lambda grad, result, x, operand, axis: [reshape_like(grad, x), None],
    [Example([sample(2, 3), sample(3)], {"axis": -2})],
)


def matmul(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Return `a @ b`. The axes before the last two are batches, which broadcast.

    Args:
        a: Matrices of numbers, or a vector.
        b: Matrices or a vector, of the same dtype.
        transpose_a: Swap the last two axes of `a` first, without a copy.
        transpose_b: The same for `b`.

    Raises:
        InvalidArgument: The dtypes differ or are boolean, the inner sizes differ, the batches do
            not broadcast, an operand is a scalar, or a vector is to be transposed.
    """
    return MATMUL(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
