"""Every differentiable row of the table, judged by central differences and by PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from modfs import runtime as rt
from modfs.runtime.graphs.interpreter import evaluate
from modfs.runtime.op import OPS


def index_of(index):
    return tuple(slice(*i) if type(i) is tuple else ... if i == "..." else i for i in index)


def adjoint(linear, cotangent, like):
    """Apply the transpose of a linear map, as PyTorch derives it."""
    zeros = torch.zeros_like(like, requires_grad=True)
    return torch.autograd.grad(linear(zeros), zeros, cotangent, create_graph=True)[0]


def gather(x, indices, axis=0):
    return x[(*[slice(None)] * (axis % x.ndim), indices)]


def reduction(reduce):
    def counterpart(x, axis=None, keepdims=False):
        return reduce(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)

    return counterpart


def spread(x, like, average=False, **attrs):
    reduce = reduction(torch.mean if average else torch.sum)
    return adjoint(lambda zeros: reduce(zeros, **attrs), x, like)


def matmul(a, b, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def part_like(whole, *parts, axis, part):
    return whole.split([one.shape[axis] for one in parts], axis)[part]


def take(x, indices, axis):
    return torch.take_along_dim(x, indices % x.shape[axis], axis)


def pad(x, fill, widths):
    flat = [width for pair in (widths * x.ndim)[: x.ndim][::-1] for width in pair]
    return functional.pad(x - fill, flat) + fill


PYTORCH = {
    "Abs": torch.abs,
    "Add": torch.add,
    "BroadcastLike": torch.Tensor.expand_as,
    "BroadcastTo": lambda x, shape: x.expand(shape.tolist()),
    "Cast": lambda x, dtype: x.to(getattr(torch, dtype.name)),
    "ClipAbove": torch.clamp_max,
    "ClipBelow": torch.clamp_min,
    "Concat": lambda *parts, axis=0: torch.cat(parts, axis),
    "Cos": torch.cos,
    "CrossEntropy": lambda *inputs, **how: functional.cross_entropy(
        *inputs, reduction="none", **how
    ),
    "CumSum": lambda x, axis: x.cumsum(axis),
    "CopyLike": lambda like, x: x,
    "Divide": torch.div,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "ExpandIfVector": lambda x, operand, axis: x.unsqueeze(axis) if operand.ndim == 1 else x,
    "Gather": gather,
    "Identity": torch.clone,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "MatMul": matmul,
    "Max": reduction(torch.amax),
    "Maximum": torch.maximum,
    "Mean": reduction(torch.mean),
    "Min": reduction(torch.amin),
    "Minimum": torch.minimum,
    "Multiply": torch.mul,
    "Negative": torch.neg,
    "OneHotLike": lambda labels, like: functional.one_hot(labels, like.shape[-1]).to(like.dtype),
    "OnesLike": torch.ones_like,
    "Pad": pad,
    "PartLike": part_like,
    "Power": torch.pow,
    "ReadVariable": torch.clone,
    "Relu": torch.relu,
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "ReshapeLike": torch.Tensor.reshape_as,
    "ScatterAlongLike": lambda x, at, like, axis: adjoint(lambda z: take(z, at, axis), x, like),
    "ScatterLike": lambda x, at, like, axis=0: adjoint(lambda z: gather(z, at, axis), x, like),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Slice": lambda x, index: x[index_of(index)],
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": lambda x, sections, part, axis: x.chunk(sections, axis)[part],
    "SpreadLike": spread,
    "Sqrt": torch.sqrt,
    "Stack": lambda *parts, axis=0: torch.stack(parts, axis),
    "StopGradient": torch.detach,
    "Subtract": torch.sub,
    "Sum": reduction(torch.sum),
    "SumLike": lambda x, like: x.sum_to_size(like.shape),
    "TakeAlongAxis": take,
    "Tanh": torch.tanh,
    "Transpose": lambda x, axes=None: x.permute(axes or tuple(range(x.ndim))[::-1]),
    "UnsliceLike": lambda x, like, index: adjoint(lambda z: z[index_of(index)], x, like),
    "Where": torch.where,
    "WherePositive": lambda x, gate: torch.where(gate > 0, x, 0),
    "ZerosLike": torch.zeros_like,
}
# An op with no gradient is judged too if it has a counterpart: a tape takes it for a constant.
ROWS = [op for op in OPS.values() if op.kernel and (op.gradient or op.name in PYTORCH)]
EXAMPLES = [
    pytest.param(op, example, id=f"{op.name}-{number}")
    for op in ROWS
    for number, example in enumerate(op.examples)
]
CORNERS = [
    ("Abs", [[0.0, 1.0]]),
    ("ClipAbove", [[1.0, 2.0], [1.0, 0.0]]),
    ("ClipBelow", [[1.0, 2.0], [1.0, 3.0]]),
    ("Max", [[2.0, 2.0, 1.0]]),
    ("Maximum", [[1.0, 2.0], [1.0, 0.0]]),
    ("Minimum", [[1.0, 2.0], [1.0, 0.0]]),
    ("Relu", [[0.0, 1.0]]),
]


def arguments(op, example):
    values = [rt.tensor(array) for array in example.inputs]
    return [rt.Variable(values[0]), *values[1:]] if op.variable else values


def derivative(f):
    """Return the gradient of a sum that is not linear in f, so that no order of it vanishes."""

    def gradient(*inputs):
        floats = [x for x in inputs if x.dtype.kind == "f"]
        with rt.Tape() as tape:
            tape.watch(*floats)
            losses = [rt.sum(rt.tanh(y * 0.3)) for y in f(*inputs)]
        grads = zip(floats, tape.gradient(losses, floats), strict=True)
        return [rt.zeros_like(x) if grad is None else grad for x, grad in grads]

    return gradient


def pytorch_derivative(f):
    def gradient(*inputs):
        floats = [x for x in inputs if x.is_floating_point()]
        loss = sum(torch.tanh(y * 0.3).sum() for y in f(*inputs)) + 0 * floats[0].sum()
        return torch.autograd.grad(loss, floats, create_graph=True, materialize_grads=True)

    return gradient


def assert_agrees_with_pytorch(op, example, orders):
    inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in example.inputs]
    ours = lambda *xs: [op(*xs, **example.attrs)]  # noqa: E731
    theirs = lambda *xs: [PYTORCH[op.name](*xs, **example.attrs)]  # noqa: E731
    for _ in range(orders):
        ours, theirs = derivative(ours), pytorch_derivative(theirs)
        for found, wanted in zip(ours(*arguments(op, example)), theirs(*inputs), strict=True):
            rtol = 1e-9 if found.dtype == np.float64 else 1e-4
            np.testing.assert_allclose(found, wanted.detach(), rtol, rtol / 1000)


def test_every_differentiable_row_has_examples_and_a_pytorch_counterpart():
    assert [op.name for op in ROWS if not op.examples or op.name not in PYTORCH] == []


@pytest.mark.parametrize(("op", "example"), EXAMPLES)
def test_first_and_second_gradients_match_central_differences(op, example):
    def f(*inputs):
        return [op(*inputs, **example.attrs)]

    if op.name == "StopGradient":  # Its purpose is to differ.
        with pytest.raises(AssertionError):
            rt.check_gradient(f, *example.inputs)
        return
    rt.check_gradient(f, *arguments(op, example))
    rt.check_gradient(derivative(f), *arguments(op, example))


@pytest.mark.parametrize(("op", "example"), EXAMPLES)
def test_first_and_second_gradients_agree_with_pytorch(op, example):
    assert_agrees_with_pytorch(op, example, orders=2)


@pytest.mark.parametrize(("name", "inputs"), CORNERS)
def test_ties_and_corners_agree_with_pytorch(name, inputs):
    assert_agrees_with_pytorch(OPS[name], rt.Example(list(map(np.array, inputs))), orders=1)


@pytest.mark.parametrize(("op", "example"), [e for e in EXAMPLES if not e.values[0].variable])
def test_a_graph_of_unknown_ranks_has_the_eager_gradient(op, example):
    gradient = derivative(lambda *inputs: [op(*inputs, **example.attrs)])
    inputs = arguments(op, example)
    with rt.Graph() as graph:
        symbols = [graph.placeholder(x.dtype) for x in inputs]
        fetches = gradient(*symbols)
    found = evaluate(graph.nodes, dict(zip(symbols, arguments(op, example), strict=True)), fetches)
    for grad, wanted in zip(found, gradient(*inputs), strict=True):
        np.testing.assert_allclose(grad.numpy(), wanted.numpy(), 1e-12, strict=True)
