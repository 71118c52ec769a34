"""The kinds of step in a random program. Each is written once for modfs and once for PyTorch.

A kind takes the program so far, and returns the two functions and the positions of their operands.
"""

import numpy as np
import torch
from torch.nn import functional

from modfs import runtime as rt

INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
UNARY = ["abs", "negative", "exp", "tanh", "erf", "relu", "sigmoid", "sin", "cos"]
OF_POSITIVES = ["log", "log1p", "sqrt"]
BINARY = ["add", "subtract", "multiply", "maximum", "minimum"]
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
KINDS = []


def kind(make):
    KINDS.append(make)
    return make


def both(f, *operands):
    """For a function whose first argument is the library."""
    return lambda *xs: f(rt, *xs), lambda *xs: f(torch, *xs), operands


@kind
def unary(p):
    name = p.choose(UNARY + OF_POSITIVES)
    is_shifted = name in OF_POSITIVES and not p.edges
    return both(lambda lib, x: getattr(lib, name)(abs(x) + 0.5 if is_shifted else x), p.pick())


@kind
def binary(p):
    name = p.choose(BINARY)
    return both(lambda lib, x, y: getattr(lib, name)(x, y), *p.pair())


@kind
def divide(p):
    return both(lambda lib, x, y: x / (y if p.edges else abs(y) + 0.5), *p.pair())


@kind
def power(p):
    return both(lambda lib, x, y: (x if p.edges else abs(x) + 0.5) ** lib.tanh(y), *p.pair())


@kind
def polynomial(p):
    exponent, factor = p.choose([0, 1, 2, 3]), p.random.normal()
    return both(lambda lib, x: 1 - factor * x**exponent, p.pick())


@kind
def select(p):
    return both(lambda lib, x, y: lib.where(lib.isnan(x) | (x < 0.3), y, x), *p.pair())


@kind
def clip(p):
    low, high = p.choose([(-1.0, 1.0), (None, 0.0), (-0.25, None)])
    return both(lambda lib, x: lib.clip(x, min=low, max=high), p.pick())


@kind
def reduce(p):
    name, (x, _), keep = p.choose(list(REDUCTIONS)), p.with_axis(), p.choose([False, True])
    rank = len(p.shape(x))
    axes = tuple(p.random.permutation(rank)[: p.random.integers(rank) + 1].tolist())
    return (
        lambda x: getattr(rt, name)(x, axes, keepdims=keep),
        lambda x: REDUCTIONS[name](x, axes, keep),
        [x],
    )


@kind
def along_an_axis(p):
    name, (x, axis) = p.choose(["softmax", "log_softmax", "cumsum"]), p.with_axis()
    return both(lambda lib, x: getattr(lib, name)(x, axis), x)


@kind
def largest(p):
    x, axis = p.with_axis()
    return (
        lambda x: rt.take_along_axis(x, rt.argmax(x, axis, keepdims=True), axis),
        lambda x: x.take_along_dim(x.argmax(axis, keepdim=True), axis),
        [x],
    )


@kind
def matmul(p):
    x, _ = p.with_axis()
    inner = p.shape(x)[-1]
    y = p.pick(lambda shape: shape[-2:][:1] == (inner,) and len(shape) < 3)
    if y is None:
        y = p.feed(p.floats(p.choose([(inner,), (inner, 2)])))
    return both(lambda lib, x, y: x @ y, x, y)


@kind
def transpose(p):
    x = p.pick()
    axes = p.random.permutation(len(p.shape(x))).tolist()
    return lambda x: rt.transpose(x, axes), lambda x: x.permute(axes), [x]


@kind
def reshape(p):
    x = p.pick()
    shape = p.random.permutation([-1, *p.shape(x)[2:], 1][:3]).tolist()
    return both(lambda lib, x: lib.reshape(x, shape), x)


@kind
def broadcast(p):
    x = p.pick(lambda shape: len(shape) < 3)
    shape = (2, *(3 if size == 1 else size for size in p.shape(x)))
    return both(lambda lib, x: lib.broadcast_to(x, shape), x)


@kind
def index(p):
    item = p.choose([np.s_[-1], np.s_[::2], np.s_[..., -2:], np.s_[..., 0, None]])
    return both(lambda lib, x: x[item], p.with_axis()[0])


@kind
def join(p):
    name, (x, axis) = p.choose(["stack", "concat"]), p.with_axis()
    y = p.pick(lambda shape: shape == p.shape(x))
    return both(lambda lib, x, y: getattr(lib, name)([x, y], axis), x, y)


@kind
def split(p):
    x, axis = p.with_axis()
    size = p.shape(x)[axis]
    cuts = p.choose([size, [size // 2]])
    return (
        lambda x: rt.split(x, cuts, axis)[-1],
        lambda x: x.tensor_split(cuts, axis)[-1],
        [x],
    )


@kind
def pad(p):
    x, _ = p.with_axis()
    widths, fill = p.random.integers(2, size=(len(p.shape(x)), 2)), p.random.normal()
    return (
        lambda x: rt.pad(x, widths, constant_values=fill),
        lambda x: functional.pad(x, widths[::-1].ravel().tolist(), value=fill),
        [x],
    )


@kind
def ramp(p):
    x, _ = p.with_axis()
    return (
        lambda x: x * rt.arange(rt.shape(x)[-1], dtype=x.dtype) + rt.ones(rt.shape(x), x.dtype),
        lambda x: x * torch.arange(x.shape[-1]) + 1,
        [x],
    )


@kind
def gather(p):
    x, axis = p.with_axis()
    size = p.shape(x)[axis]
    indices = p.integers(-size, size, p.choose([(), (3,)]), "index .* is out of range")
    return (
        lambda x, at: rt.gather(x, at, axis),
        lambda x, at: x[(*[slice(None)] * (axis % x.ndim), at.long())],
        [x, indices],
    )


@kind
def take_along_axis(p):
    x, axis = p.with_axis()
    shape = [p.choose([1, size]) for size in p.shape(x)]
    size, shape[axis] = p.shape(x)[axis], 3
    return (
        lambda x, at: rt.take_along_axis(x, at, axis),
        lambda x, at: x.take_along_dim(at.long() % size, axis),
        [x, p.integers(-size, size, shape, "index .* is out of range")],
    )


@kind
def cross_entropy(p):
    x, _ = p.with_axis()
    *rows, classes = p.shape(x)
    ignored = p.choose([None, 0, -1])
    labels = p.integers(ignored or 0, classes, rows, "label .* is out of range")

    def theirs(x, labels):
        x, labels = x.reshape(-1, classes), labels.reshape(-1).long()
        if ignored is not None:  # PyTorch lets a NaN out of a row that it ignores.
            x = torch.where(labels[:, None] == ignored, 0, x)
        index = -100 if ignored is None else ignored
        losses = functional.cross_entropy(x, labels, reduction="none", ignore_index=index)
        return losses.reshape(rows) + 0.0  # Its loss can be -0.0.

    return lambda x, labels: rt.cross_entropy(x, labels, ignore_index=ignored), theirs, [x, labels]


@kind
def round_trip(p):
    name = p.choose(["float32", "float16", "bfloat16"])
    return (
        lambda x: rt.cast(rt.cast(x, name), x.dtype),
        lambda x: x.to(getattr(torch, name)).to(x.dtype),
        [p.choose(p.fed_floats)],
    )


@kind
def integer_power(p):
    """Cast to integers, which PyTorch leaves undefined out of range, and raise them to a power."""
    x, name = p.choose(p.fed_floats), p.choose(INTEGERS[1:])
    exponents = p.integers(0, 100, p.shape(x), "negative exponent", name, strays=[-1, -100])
    limits = np.iinfo(name)

    def nearest(number):
        return 0 if np.isnan(number) else int(max(limits.min, min(number, limits.max)))

    def theirs(x, exponents):
        whole = [nearest(number) for number in (x * 3).ravel().tolist()]
        powers = torch.tensor(whole, dtype=exponents.dtype).reshape(x.shape) ** exponents
        return powers.to(torch.uint8).to(x.dtype) / 256

    def ours(x, exponents):
        return rt.cast(rt.cast(rt.cast(x * 3, name) ** exponents, "uint8"), x.dtype) / 256

    return ours, theirs, [x, exponents]
