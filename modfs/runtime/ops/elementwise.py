"""Ops on each element, with broadcasting. Each may write its result into an input."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modfs.errors import InvalidArgument
from modfs.runtime.op import Example, Op, define
from modfs.runtime.ops import elementwise_kernels as kernels
from modfs.runtime.ops import numerics, rules
from modfs.runtime.ops.rules import ANYTHING, BOOL, BOOLEANS, FLOATS, NUMBERS, REALS, sample
from modfs.runtime.ops.shapes import sum_like
from modfs.runtime.specs import DType, Spec, as_dtype, is_floating

_X, _Y = sample(2, 3), sample(2, 3, seed=1)
_ONE, _POSITIVE = [Example([_X])], [Example([abs(_X)])]
_TWO = [Example([_X, _Y]), Example([sample(2, 1), sample(3, seed=1)]), Example([sample(), _Y])]
_MASKS = [Example([_X > 0, _Y > 0])]
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _row(
    name: str,
    kernel: str | Callable[..., Any],
    dtypes: rules.DTypeSet,
    examples: Sequence[Example],
    *partials: Callable[..., Any] | None,
    gives: DType | None = None,
    **fields: Any,
) -> Op:
    """Define an op from a ufunc's name, and `(grad, result, *inputs)` for each of its inputs."""
    arity = len(examples[0].inputs)

    def shape_rule(*specs: Spec) -> Spec:
        if len(specs) != arity:
            raise ValueError(f"the number of inputs must be {arity}")
        dtype = dtypes.of(*specs)
        return Spec(dtype if gives is None else gives, rules.broadcast(*(s.shape for s in specs)))

    def gradient(grad: Any, result: Any, *inputs: Any) -> list[Any]:
        def lazily(partial: Callable[..., Any], x: Any) -> Callable[[], Any]:
            return lambda: cast_like(sum_like(partial(grad, result, *inputs), x), x)

        if arity == 1:
            return [p and cast_like(p(grad, result, *inputs), grad) for p in partials]
        return [p and lazily(p, x) for p, x in zip(partials, inputs, strict=True)]

    run = kernels.ufunc(kernel, arity) if isinstance(kernel, str) else kernel
    backward = gradient if partials else None
    return define(name, run, shape_rule, backward, examples, in_place=True, **fields)


def _where_rule(condition: Spec, x: Spec, y: Spec) -> Spec:
    if condition.dtype != BOOL:
        raise ValueError(f"the condition must be bool, not {condition.dtype}")
    return Spec(ANYTHING.of(x, y), rules.broadcast(condition.shape, x.shape, y.shape))


def _where_gradient(grad: Any, result: Any, condition: Any, x: Any, y: Any) -> list[Any]:
    return [
        None,
        lambda: sum_like(where(condition, grad, 0), x),
        lambda: sum_like(where(condition, 0, grad), y),
    ]


def _cast_rule(x: Spec, *, dtype: DType) -> Spec:
    if not isinstance(dtype, np.dtype):
        raise ValueError("dtype must be a NumPy dtype")
    if x.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError("that would discard the imaginary part")
    return Spec(as_dtype(dtype), x.shape, x.value if dtype == rules.INT64 else None)


def _cast_gradient(grad: Any, result: Any, x: Any, dtype: DType) -> list[Any]:
    return [cast(grad, x.dtype) if is_floating(x.dtype) and is_floating(dtype) else None]


def wide(x: Any) -> Any:
    """Return a value as float32 if its floats are narrower, for a gradient of several steps."""
    return cast(x, "float32") if numerics.is_narrow(x.dtype) else x


def cast_like(x: Any, like: Any) -> Any:
    return x if x.dtype == like.dtype else cast(x, like.dtype)


def _widely(partial: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: partial(*map(wide, values))


def _times(grad: Any, factor: Any, x: Any) -> Any:
    """Return the gradient of a product for `x`. Terms that are to be summed are not rounded."""
    return grad * factor if rules.same_shape(grad, x) else wide(grad) * wide(factor)


def _base_gradient(grad: Any, result: Any, x: Any, y: Any) -> Any:
    """Return the gradient of `x ** y` for `x`. Where `y` is 0 it is 0, whatever the others are."""
    is_constant = equal(y, 0)
    return where(is_constant, 0, grad) * (y * x ** where(is_constant, y, y - 1))


def _if_larger(grad: Any, x: Any, y: Any) -> Any:
    """Return the share of `x` in the gradient of the larger of two. A tie splits it."""
    return where(x < y, 0, where(equal(x, y), grad * 0.5, grad))


ADD = _row("Add", "add", NUMBERS, _TWO, lambda g, *_: g, lambda g, *_: g)
SUBTRACT = _row("Subtract", "subtract", NUMBERS, _TWO, lambda g, *_: g, lambda g, *_: -g)
MULTIPLY = _row(
    "Multiply",
    "multiply",
    NUMBERS,
    _TWO,
    lambda g, z, x, y: _times(g, y, x),
    lambda g, z, x, y: _times(g, x, y),
)
DIVIDE = _row(
    "Divide",
    numerics.quotient,
    FLOATS,
    _TWO,
    lambda g, z, x, y: wide(g) / wide(y),
    _widely(lambda g, z, x, y: -g * (x / y / y)),
)
POWER = _row(
    "Power",
    kernels.power,
    REALS,
    [Example([abs(_X), _Y]), Example([abs(_X), sample()])],
    _widely(_base_gradient),
    # The `where` keeps a base of zero from making NaN of a gradient that is zero.
    _widely(lambda g, z, x, y: g * (z * log(where(equal(x, 0) & (y >= 0), 1, x)))),
    refuses=kernels.negative_exponents,
)
MAXIMUM = _row(
    "Maximum",
    "maximum",
    REALS,
    _TWO,
    lambda g, z, x, y: _if_larger(g, x, y),
    lambda g, z, x, y: _if_larger(g, y, x),
)
MINIMUM = _row(
    "Minimum",
    "minimum",
    REALS,
    _TWO,
    lambda g, z, x, y: _if_larger(g, y, x),
    lambda g, z, x, y: _if_larger(g, x, y),
)
# Unlike those two, these give `x` all of the gradient at a tie.
CLIP_BELOW = _row(
    "ClipBelow",
    "maximum",
    REALS,
    _TWO,
    lambda g, z, x, bound: where(x >= bound, g, 0),
    lambda g, z, x, bound: where(x < bound, g, 0),
)
CLIP_ABOVE = _row(
    "ClipAbove",
    "minimum",
    REALS,
    _TWO,
    lambda g, z, x, bound: where(x <= bound, g, 0),
    lambda g, z, x, bound: where(x > bound, g, 0),
)
NEGATIVE = _row("Negative", "negative", NUMBERS, _ONE, lambda g, z, x: -g)
SIGN = _row("Sign", kernels.sign, REALS, _ONE, stops_gradient=True)
ABS = _row("Abs", "abs", REALS, _ONE, lambda g, z, x: g * SIGN(x))
EXP = _row("Exp", "exp", FLOATS, _ONE, lambda g, z, x: g * z)
LOG = _row("Log", "log", FLOATS, _POSITIVE, lambda g, z, x: g / x)
SQRT = _row("Sqrt", "sqrt", FLOATS, _POSITIVE, lambda g, z, x: g / (z + z))
TANH = _row("Tanh", "tanh", FLOATS, _ONE, _widely(lambda g, z, x: g * (1 - z * z)))
ERF = _row("Erf", kernels.erf, FLOATS, _ONE, _widely(lambda g, z, x: g * exp(-x * x) * _ERF_SLOPE))
SIGMOID = _row("Sigmoid", kernels.sigmoid, FLOATS, _ONE, _widely(lambda g, z, x: g * (z * (1 - z))))
LOG1P = _row("Log1p", "log1p", FLOATS, _POSITIVE, _widely(lambda g, z, x: g / (1 + x)))
SIN: Op = _row("Sin", "sin", FLOATS, _ONE, lambda g, z, x: g * COS(x))
COS: Op = _row("Cos", "cos", FLOATS, _ONE, lambda g, z, x: -g * SIN(x))
RELU = _row("Relu", kernels.relu, REALS, _ONE, lambda g, z, x: WHERE_POSITIVE(g, z))
WHERE_POSITIVE: Op = _row(
    "WherePositive",
    kernels.where_positive,
    REALS,
    _TWO,
    lambda g, z, x, y: WHERE_POSITIVE(g, y),
    None,
)
EQUAL = _row("Equal", "equal", ANYTHING, _TWO, gives=BOOL)
NOT_EQUAL = _row("NotEqual", "not_equal", ANYTHING, _TWO, gives=BOOL)
LESS = _row("Less", "less", REALS, _TWO, gives=BOOL)
LESS_EQUAL = _row("LessEqual", "less_equal", REALS, _TWO, gives=BOOL)
IS_NAN = _row("IsNan", "isnan", ANYTHING, [Example([np.array([1, np.inf, np.nan])])], gives=BOOL)
LOGICAL_AND = _row("LogicalAnd", "logical_and", BOOLEANS, _MASKS)
LOGICAL_OR = _row("LogicalOr", "logical_or", BOOLEANS, _MASKS)
LOGICAL_NOT = _row("LogicalNot", "logical_not", BOOLEANS, [Example([_X > 0])])
WHERE = define(
    "Where",
    kernels.where,
    _where_rule,
    _where_gradient,
    [Example([_X > 0, _X, _Y]), Example([_X > 0, sample(3), sample()])],
    in_place=True,
)
CAST = define(
    "Cast",
    numerics.converted,
    _cast_rule,
    _cast_gradient,
    [Example([_X], {"dtype": np.dtype(np.float64)})],
)
STOP_GRADIENT = define(
    "StopGradient",
    lambda xp, x: x,
    lambda x: x,
    None,
    _ONE,
    stops_gradient=True,
    returns_input=True,
)


def _unary(op: Op, name: str, doc: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return Op._apply(op, (x,), {})

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{doc}\n\nAny other dtype of `x` raises `InvalidArgument`."
    return function


def _binary(op: Op, name: str, doc: str) -> Callable[[Any, Any], Any]:
    def function(x: Any, y: Any) -> Any:
        """{}

        Args:
            x: A tensor, a variable, a symbol, an array or a number.
            y: Another, of the same dtype. A Python number takes the other's, and shapes broadcast.

        Raises:
            InvalidArgument: The dtypes differ or do not suit the op, or shapes do not broadcast.
        """
        return Op._apply(op, (x, y), {})

    function.__name__ = function.__qualname__ = name
    function.__doc__ = inspect.cleandoc(function.__doc__ or "").format(doc)
    return function


add = _binary(ADD, "add", "Return `x + y`, for numbers.")
subtract = _binary(SUBTRACT, "subtract", "Return `x - y`, for numbers.")
multiply = _binary(MULTIPLY, "multiply", "Return `x * y`, for numbers.")
divide = _binary(DIVIDE, "divide", "Return `x / y`, for floating-point numbers.")
power = _binary(POWER, "power", "Return `x ** y`, for real numbers.")
maximum = _binary(MAXIMUM, "maximum", "Return the larger of each pair of real numbers.")
minimum = _binary(MINIMUM, "minimum", "Return the smaller of each pair of real numbers.")
equal: Callable[[Any, Any], Any] = _binary(EQUAL, "equal", "Return where `x` equals `y`.")
not_equal = _binary(NOT_EQUAL, "not_equal", "Return where `x` differs from `y`.")
less = _binary(LESS, "less", "Return `x < y`, for real numbers.")
less_equal = _binary(LESS_EQUAL, "less_equal", "Return `x <= y`, for real numbers.")
logical_and = _binary(LOGICAL_AND, "logical_and", "Return `x & y`, for booleans.")
logical_or = _binary(LOGICAL_OR, "logical_or", "Return `x | y`, for booleans.")
logical_not = _unary(LOGICAL_NOT, "logical_not", "Return `~x`, for booleans.")
negative = _unary(NEGATIVE, "negative", "Return `-x`, for numbers.")
absolute = _unary(ABS, "absolute", "Return `abs(x)`, for real numbers.")
exp: Callable[[Any], Any] = _unary(EXP, "exp", "Return e to the power of `x`, for floats.")
log: Callable[[Any], Any] = _unary(LOG, "log", "Return the natural logarithm, for floats.")
log1p = _unary(LOG1P, "log1p", "Return `log(1 + x)`, accurately for small floats too.")
sin = _unary(SIN, "sin", "Return the sine of radians, for floats.")
cos = _unary(COS, "cos", "Return the cosine of radians, for floats.")
sigmoid = _unary(SIGMOID, "sigmoid", "Return `1 / (1 + exp(-x))`, for floats.")
sqrt = _unary(SQRT, "sqrt", "Return the square root, for floats.")
tanh = _unary(TANH, "tanh", "Return the hyperbolic tangent, for floats.")
erf = _unary(ERF, "erf", "Return the error function, for floats.")
relu = _unary(RELU, "relu", "Return `maximum(x, 0)`, for real numbers. Its gradient at 0 is 0.")


def stop_gradient(x: Any) -> Any:
    """Return `x`, of any dtype, as a constant to every tape."""
    return STOP_GRADIENT(x)


def isnan(x: Any) -> Any:
    """Return where `x`, of any dtype, is NaN."""
    return IS_NAN(x)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """Limit values to a range. An element that is exactly at a bound keeps its gradient.

    Args:
        x: Real numbers. A NaN stays one.
        min: The lower bound, if any: a number, or values of the same dtype. Shapes broadcast.
        max: The upper bound, likewise. It wins if it is below `min`.

    Raises:
        InvalidArgument: There is no bound, the dtypes differ or are not real numbers, or shapes do
            not broadcast.
    """
    if min is None and max is None:
        raise InvalidArgument("clip needs min, max or both")
    x = x if min is None else CLIP_BELOW(x, min)
    return x if max is None else CLIP_ABOVE(x, max)


def greater(x: Any, y: Any) -> Any:
    """Return `x > y`, for real numbers.

    Args:
        x: A tensor, a variable, a symbol, an array or a number.
        y: Another, of the same dtype. A Python number takes the other's, and shapes broadcast.

    Raises:
        InvalidArgument: The dtypes differ or are not real numbers, or shapes do not broadcast.
    """
    return LESS(y, x)


def greater_equal(x: Any, y: Any) -> Any:
    """Return `x >= y`, for real numbers.

    Args:
        x: A tensor, a variable, a symbol, an array or a number.
        y: Another, of the same dtype. A Python number takes the other's, and shapes broadcast.

    Raises:
        InvalidArgument: The dtypes differ or are not real numbers, or shapes do not broadcast.
    """
    return LESS_EQUAL(y, x)


def where(condition: Any, x: Any, y: Any) -> Any:
    """Return `x` where a condition holds, and `y` elsewhere. The three shapes broadcast.

    Args:
        condition: Booleans.
        x: Values of any dtype.
        y: Values of the same dtype. A Python number takes the other's.

    Raises:
        InvalidArgument: The condition is not boolean, the other dtypes differ, or the shapes do not
            broadcast.
    """
    return WHERE(condition, x, y)


def cast(x: Any, dtype: Any) -> Any:
    """Convert to another dtype. Floats become integers by rounding towards zero.

    A float beyond an integer dtype's range becomes the nearer end of it, and NaN becomes 0. An
    integer that does not fit wraps around.

    Args:
        x: The values.
        dtype: A name or a NumPy dtype.

    Raises:
        InvalidArgument: The runtime lacks the dtype, or `x` is complex and the dtype is not.
    """
    if dtype is None:  # NumPy would take it for float64.
        raise InvalidArgument("Cast: the dtype cannot be None")
    return CAST(x, dtype=as_dtype(dtype))
