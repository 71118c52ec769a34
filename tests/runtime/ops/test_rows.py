"""Walks the table: each shape rule against its kernel, and each kernel against its promises."""

import itertools

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.runtime.op import OPS
from modfs.runtime.specs import as_dtype

ROWS = [
    op
    for op in OPS.values()
    if op.kernel and not op.variable and op.kernel.__module__.startswith("modfs.runtime.ops")
]


def each(ops):
    cases = [(op, example) for op in ops for example in op.examples]
    return pytest.mark.parametrize(("op", "example"), cases, ids=[op.name for op, _ in cases])


def blanked(shape):
    return [shape, None, (None,) * len(shape), *([(None, *shape[1:])] if shape else [])]


def retyped(example, dtype):
    return [x.astype(dtype) if x.dtype == np.float64 else x for x in example.inputs]


@each(ROWS)
def test_shape_rule_admits_the_result_whatever_is_unknown(op, example):
    result = op(*example.inputs, **example.attrs)
    for shapes in itertools.product(*(blanked(x.shape) for x in example.inputs)):
        with rt.Graph() as graph:
            pairs = zip(example.inputs, shapes, strict=True)
            symbol = op(*(graph.placeholder(x.dtype, shape) for x, shape in pairs), **example.attrs)
        assert symbol.spec.admits(result.spec), shapes
    with rt.Graph():
        assert op(*example.inputs, **example.attrs).spec[:2] == result.spec[:2]


def gradients(op, inputs, attrs):
    result = op(*inputs, **attrs)
    found = op.gradient(rt.tanh(result), result, *inputs, **attrs)
    return [grad() if callable(grad) else grad for grad in found if grad is not None]


@each([op for op in ROWS if op.gradient])
def test_gradient_needs_no_known_shape(op, example):
    expected = gradients(op, list(map(rt.tensor, example.inputs)), example.attrs)
    for choice in 1, 2:
        with rt.Graph() as graph:
            fed = [graph.placeholder(x.dtype, blanked(x.shape)[choice]) for x in example.inputs]
            fetches = gradients(op, fed, example.attrs)
        results = rt.Session(graph).run(fetches, dict(zip(fed, example.inputs, strict=True)))
        for result, eager in zip(results, expected, strict=True):
            np.testing.assert_array_equal(np.asarray(result), eager.numpy(), strict=True)


@each(ROWS)
def test_narrow_floats_keep_their_dtype_and_stay_close(op, example):
    for dtype, tolerance in ("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 6e-2):
        exact = op(*example.inputs, **example.attrs).numpy()
        result = op(*retyped(example, as_dtype(dtype)), **example.attrs).numpy()
        keeps_dtype = exact.dtype == np.float64 and op.name != "Cast"
        assert result.dtype == (as_dtype(dtype) if keeps_dtype else exact.dtype)
        np.testing.assert_allclose(result.astype(float), exact, rtol=tolerance, atol=tolerance)


@each([op for op in ROWS if op.in_place])
def test_writing_into_any_input_gives_the_same_result(op, example):
    for dtype, position in itertools.product(
        ["float64", "float32", "bfloat16"], range(len(example.inputs))
    ):
        inputs = [np.array(x) for x in retyped(example, as_dtype(dtype))]
        expected, out = op(*inputs).numpy(), inputs[position]
        if (out.dtype, out.shape) == (expected.dtype, expected.shape):
            assert op.kernel(np, *inputs, out=out) is out
            np.testing.assert_array_equal(out, expected)


def test_kernels_agree_under_jax():
    jax = pytest.importorskip("jax")
    cases = [(op, example) for op in ROWS for example in op.examples]

    def run(op, example):
        count = len(example.inputs) - len(op.constants)
        sizes = (tuple(x.tolist()) for x in example.inputs[count:])
        attrs = {**example.attrs, **dict(zip(op.constants, sizes, strict=True))}
        return op.kernel(jax.numpy, *map(jax.numpy.asarray, example.inputs[:count]), **attrs)

    with jax.enable_x64(True):
        results = jax.jit(lambda: [run(*case) for case in cases])()
    for (op, example), result in zip(cases, results, strict=True):
        expected = op(*example.inputs, **example.attrs).numpy()
        np.testing.assert_allclose(result, expected, rtol=1e-12, err_msg=op.name, strict=True)
