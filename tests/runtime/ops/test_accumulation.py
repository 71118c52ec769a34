"""Sums are wide enough along any axis, and so are those inside gradients."""

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.runtime.specs import as_dtype
from tests.runtime import modes
from tests.runtime.modes import gradient, run

COUNT = 300_000  # Adding this many tenths one by one in float32 is wrong in the third digit.
with_and_without_xla = modes.each(modes.eager, modes.jit)


def assert_rounded_once(results, expected, dtype):
    tolerance = {"float32": 5e-5, "float16": 1e-3, "bfloat16": 8e-3}[dtype]
    for name, result in results.items():
        assert result.dtype.name == dtype, name
        np.testing.assert_allclose(result.astype(float), expected[name], tolerance, err_msg=name)


def results_of(mode, program, *arrays):
    names = []

    def listed(*inputs):
        results = program(*inputs)
        names[:] = results
        return list(results.values())

    results = run(mode, listed, *arrays)
    return dict(zip(names, results, strict=True))


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [(modes.jit, "float32"), *((modes.eager, name) for name in ("float32", "float16", "bfloat16"))],
)
def test_a_long_strided_axis_sums_to_the_right_total(mode, dtype):
    def program(x, first):
        row, ones = x[0], rt.ones(COUNT, dtype)
        return {
            "sum": rt.sum(x, 0),
            "cumsum": rt.cumsum(x, 0)[-1],
            "vector product": ones @ x,
            "repeated product": rt.broadcast_to(ones[0], COUNT) @ x,
            "product": rt.matmul(x, rt.ones_like(x), transpose_a=True),
            "bias": gradient(lambda row: x + row, row, x),
            "scale": gradient(lambda row: x * row, row),
            "gather": gradient(lambda table: rt.gather(table, first), x[:2], x)[0],
            "sparse gather": gradient(lambda table: table[first[1:]], x, x[1:])[0],
            "take": gradient(lambda t: rt.take_along_axis(t, first[:, None], 0), x[:2], x)[0],
            "cumsum's gradient": gradient(lambda x: rt.cumsum(x, 0), x, x)[0],
        }

    x = np.full((COUNT, 2), 0.1).astype(as_dtype(dtype))
    results = results_of(mode, program, x, np.zeros(COUNT, "int32"))
    assert_rounded_once(results, dict.fromkeys(results, float(x[0, 0]) * COUNT), dtype)


@with_and_without_xla
def test_float32_normalizes_along_a_long_strided_axis(mode):
    def program(x):
        return {
            "mean": rt.mean(x[1:], 0),
            "softmax": rt.softmax(x, 0)[0],
            "log_softmax": rt.log_softmax(x, 0)[0],
            "cross_entropy": rt.cross_entropy(rt.transpose(x), [0, 0]),
        }

    x = np.full((COUNT + 1, 2), np.log(0.1), "float32")
    x[0], total = 0, 1 + COUNT * 0.1
    expected = {
        "mean": np.log(0.1),
        "softmax": 1 / total,
        "log_softmax": -np.log(total),
        "cross_entropy": np.log(total),
    }
    assert_rounded_once(results_of(mode, program, x), expected, "float32")


@with_and_without_xla
def test_a_float16_gradient_survives_steps_that_float16_cannot_hold(mode):
    def program(ones, terms, logits):
        one, batches = ones[:1], rt.reshape(terms, (3, 1, 1))
        sizes = abs(batches)
        return {
            "ties": gradient(rt.max, ones, 35_000.0)[0],
            "log_softmax": gradient(rt.log_softmax, ones, rt.concat([one * 3, ones[1:]]))[0],
            "terms that cancel": gradient(lambda x: x * terms, one, abs(terms))[0],
            "batches that cancel": gradient(lambda w: batches @ w, one[None], sizes)[0, 0],
            "quotient": gradient(lambda y: terms[:1] / y, one * 100, terms[:1] * 50)[0],
            "sure label": gradient(lambda x: rt.cross_entropy(x, 0), logits, 1000.0)[0],
        }

    inputs = np.ones(70_000), [1000, -1000, 2], [9, 0]
    expected = {
        "ties": 0.5,
        "log_softmax": 2,
        "terms that cancel": 4,
        "batches that cancel": 4,
        "quotient": -5000,
        "sure label": -1000 / (1 + np.exp(9)),
    }
    results = results_of(mode, program, *(np.array(x, "float16") for x in inputs))
    assert_rounded_once(results, expected, "float16")
