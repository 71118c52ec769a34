"""The public functions: their values, what a graph infers of them, and what they refuse."""

import math

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument
from modfs.runtime.ops.elementwise import WHERE_POSITIVE

X, Y = np.random.default_rng(0).uniform(0.5, 2, (2, 2, 3, 4))
MASK = X > Y
BINARY = """add subtract multiply divide power maximum minimum equal not_equal less less_equal
    greater greater_equal"""
REDUCTIONS = ["sum", "mean", "max", "min", "argmax"]
AS_NUMPY = [
    *[(name, (X.round(1), Y[0].round(1)), {}) for name in BINARY.split()],
    *[(name, (X - 1,), {}) for name in ["negative", "abs", "exp", "tanh", "transpose"]],
    *[(name, (X,), {}) for name in ["log", "sqrt", "zeros_like", "ones_like", "shape"]],
    *[(name, (X,), {}) for name in REDUCTIONS],
    *[(name, (X,), {"axis": -2, "keepdims": True}) for name in REDUCTIONS],
    ("sum", (X,), {"axis": (0, 2)}),
    ("mean", (X,), {"axis": ()}),
    ("logical_and", (MASK, X > 1), {}),
    ("logical_or", (MASK, X > 1), {}),
    ("logical_not", (MASK,), {}),
    ("where", (MASK, X, 0.0), {}),
    ("matmul", (X[:, None], Y.swapaxes(1, 2)), {}),
    ("matmul", (X, Y[0, 0]), {}),
    ("matmul", (X[0, :, 0], Y), {}),
    ("reshape", (X, (-1, 6)), {}),
    ("reshape", (X, -1), {}),
    ("transpose", (X, [1, 2, 0]), {}),
    ("broadcast_to", (X[:, :1], (5, 2, 3, 4)), {}),
    ("concat", ([X, Y[:, :1]], 1), {}),
    ("stack", ([X, Y, X],), {"axis": -2}),
    *[(name, (X,), {}) for name in ["sin", "cos", "cumsum"]],
    ("log1p", (X * 1e-20,), {}),
    ("isnan", (np.where(MASK, np.nan, np.inf),), {}),
    ("cumsum", (X,), {"axis": -2}),
    ("clip", (X, 1, 1.5), {}),
    ("clip", (X, Y, Y[0, 0]), {}),
    ("clip", (X, None, 1), {}),
    *[("pad", (X, widths), {}) for widths in (1, (1,), (0, 2), [(1, 2)], [[1], [0], [2]])],
    ("pad", (X[0], np.array([[0, 1], [2, 0]]), "constant"), {"constant_values": -np.inf}),
    ("pad", (MASK, 1), {}),
    ("take_along_axis", (X, Y.argsort(1), 1), {}),
    ("take_along_axis", (X[:1], np.array([[[-1]], [[0]]]), -1), {}),
    ("take_along_axis", (X, np.array([23, 0]), None), {}),
    ("zeros", ((2, 0),), {"dtype": "int8"}),
    ("ones", (3, bool), {}),
    ("ones", ((), "float32"), {}),
    *[("arange", bounds, {}) for bounds in [(4,), (-2,), (2, 9, 3), (np.int64(5), 0, -2)]],
    ("arange", (256,), {"dtype": "uint8"}),
    ("arange", (1, 0, -0.3), {"dtype": "float64"}),
]


@pytest.mark.parametrize(("name", "args", "options"), AS_NUMPY, ids=[c[0] for c in AS_NUMPY])
def test_functions_agree_with_numpy(name, args, options):
    expected = np.asarray(getattr(np, name)(*args, **options))
    result = getattr(rt, name)(*args, **options).numpy()
    np.testing.assert_allclose(result, expected, rtol=1e-14, strict=True)


@pytest.mark.parametrize("cuts", [1, 4, [], [1, 3], np.array([-1, 9])], ids=str)
def test_split_agrees_with_numpy(cuts):
    for part, expected in zip(rt.split(X, cuts, -1), np.split(X, cuts, -1), strict=True):
        np.testing.assert_array_equal(part.numpy(), expected, strict=True)


def test_what_is_made_of_pythons_floats_is_float32():
    made = rt.zeros(2), rt.ones(2), rt.arange(0.5, 2), rt.pad([0.5], (0, 1))
    assert [x.numpy().tolist() for x in made] == [[0, 0], [1, 1], [0.5, 1.5], [0.5, 0]]
    assert {x.dtype.name for x in made} == {"float32"}


def test_sigmoid_is_accurate_at_both_ends():
    x = np.array([-np.inf, -1000, -80, 0, 80, np.inf], np.float32)
    np.testing.assert_allclose(rt.sigmoid(x), [0, 0, math.exp(-80), 0.5, 1, 1], rtol=1e-6)


@pytest.mark.parametrize(
    "index",
    [
        *np.s_[1, -1, ::-1, ..., None, 5:, [1, 0, -1], []],
        np.s_[1, 2, 3],
        np.s_[..., None, 1:3],
        np.s_[:, np.int64(1), ::-2],
        np.s_[None, :, [[0], [2]]],
        np.s_[..., [0, 2], 1:],
    ],
    ids=str,
)
def test_indexing_agrees_with_numpy(index):
    np.testing.assert_array_equal(rt.tensor(X)[index].numpy(), X[index], strict=True)


def test_softmax_and_its_kin_agree_with_torch_on_huge_and_masked_logits():
    torch = pytest.importorskip("torch")
    logits = np.array([[1e4, 1e4 - 1, -np.inf], [-1e4, -np.inf, -1e4 + 2]], np.float32)
    theirs = torch.tensor(logits)
    losses = torch.nn.functional.cross_entropy(theirs, torch.tensor([1, 0]), reduction="none")
    np.testing.assert_allclose(rt.softmax(logits), theirs.softmax(-1), rtol=1e-6)
    np.testing.assert_allclose(rt.log_softmax(logits, 0), theirs.log_softmax(0), rtol=1e-6)
    np.testing.assert_allclose(rt.cross_entropy(logits, [1, 0]), losses, rtol=1e-6)
    np.testing.assert_array_equal(rt.relu(logits), theirs.relu())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-7), ("float64", 0)])
def test_erf_is_accurate_from_tiny_to_infinite(dtype, tolerance):
    x = np.concatenate([np.linspace(-6, 6, 5001), np.geomspace(1e-30, 1, 99)]).astype(dtype)
    np.testing.assert_allclose(rt.erf(x), [math.erf(value) for value in x], rtol=tolerance)
    edges = np.array([np.inf, -9, np.nan], dtype)
    np.testing.assert_array_equal(rt.erf(edges), [1, -1, np.nan])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_accumulate_in_float32(dtype):
    ones = rt.tensor(np.ones((4096, 2)), dtype)
    assert float(rt.sum(ones, 0)[0]) == 4096
    assert float(rt.mean(ones * 64)) == 64
    assert float(rt.matmul(ones, ones, transpose_a=True)[0, 0]) == 4096
    assert float(rt.softmax(ones, 0)[0, 0]) == 1 / 4096


def test_relu_lets_no_infinite_gradient_through_where_it_is_off():
    passed = WHERE_POSITIVE(np.array([np.inf, -2.0]), np.array([0.0, 1.0]))
    assert passed.numpy().tolist() == [0, -2]


def test_a_graph_carries_what_is_known_of_a_shape_into_reshape():
    with rt.Graph() as graph:
        x = graph.placeholder("float32", (None, 3, 4))
        flat = graph.placeholder("float32", (24,))
        sizes = rt.shape(x)
        assert sizes.spec.value == (None, 3, 4)
        assert rt.reshape(flat, (2, -1)).shape == (2, 12)
        assert rt.reshape(flat, sizes).shape == (2, 3, 4)
        assert rt.reshape(x, (-1, 12)).shape == (None, 12)
        assert rt.reshape(x, (sizes[0], sizes[2], 3)).shape == (None, 4, 3)
        assert rt.reshape(flat, rt.concat([[-1], sizes[2:]])).shape == (6, 4)
        assert rt.reshape(x, sizes * 2).shape == (None, None, None)
        assert rt.reshape(x, graph.placeholder("int64")).shape is None
        assert (x + graph.placeholder("float32", (5, None, 1))).shape == (5, 3, 4)


def test_a_graph_infers_what_it_can_of_the_values_that_it_builds():
    with rt.Graph() as graph:
        x = graph.placeholder("float32", (None, 6))
        rows, columns = rt.shape(x)
        assert rt.zeros(rt.stack([columns, rows])).shape == (6, None)
        assert [rt.arange(1, size, 2).shape for size in (rows, columns)] == [(None,), (3,)]
        assert [rt.split(x, 2, axis)[1].shape for axis in (0, 1)] == [(None, 6), (None, 3)]
        assert rt.ones(columns).shape == (6,)
        assert rt.pad(x, (1, -3)).shape == (None, 4)
        assert rt.stack([x, graph.placeholder("float32", (5, None))], -1).shape == (5, 6, 2)
        assert rt.take_along_axis(x, [[0], [1]]).shape == (2, 1)


REFUSALS = [
    (lambda x: x + x[:, :2], r"Add\(float64\[2,3,4\], float64\[2,2,4\]\).*2 and 3 do not"),
    (lambda x: x * rt.cast(x, "float32"), "Multiply.*float64 and float32 differ"),
    (lambda x: rt.cast(x, "int32") * 0.5, "int32 and float32 differ"),
    (lambda x: rt.cast(x, "int32") / 2, "Divide.*floating-point numbers, not int32"),
    (lambda x: rt.sum(x > 1), "Sum.*numbers, not bool"),
    (lambda x: rt.where(x, x, x), "condition must be bool"),
    (lambda x: rt.cast(rt.cast(x, "complex64"), "float32"), "imaginary"),
    (lambda x: x @ x, "MatMul.*inner sizes differ: 3 and 4"),
    (lambda x: x @ 2, "scalar is not a matrix"),
    (lambda x: rt.reshape(x, (5, -1)), "24 elements do not fit"),
    (lambda x: rt.reshape(x, (5, 5)), "24 elements do not fit"),
    (lambda x: rt.reshape(x, (-1, -1)), "a single -1"),
    (lambda x: rt.broadcast_to(x, (2, 1, 4)), "differ: 1 and 3"),
    (lambda x: rt.transpose(x, (0, 1, -2)), "repeated"),
    (lambda x: rt.concat([x, x[:, :2]]), "axis 1 differ: 2 and 3"),
    (lambda x: rt.concat([]), "nothing to join"),
    (lambda x: rt.sum(x, 3), "axis 3 is out of range for rank 3"),
    (lambda x: rt.softmax(x, None), "axis must be an integer"),
    (lambda x: rt.max(x[:0]), "empty axis"),
    (lambda x: x[2], "index 2 is out of range for size 2"),
    (lambda x: x[0, 0, 0, 0], "too many indices"),
    (lambda x: x[::0], "step cannot be zero"),
    (lambda x: x[0.5], "not an integer"),
    (lambda x: x[x > 1], "integers as indices, not bool"),
    (lambda x: x[[0], [1]], "two steps"),
    (lambda x: rt.gather(x, [0, -3]), "index -3 is out of range for size 2"),
    (lambda x: rt.cross_entropy(x[0], [0, 1]), "labels differ: 2 and 3"),
    (lambda x: rt.cross_entropy(x[0, 0], 0, ignore_index=0.5), "ignore_index must be"),
    (lambda x: rt.stack([x, x[:1]]), "parts differ: 1 and 2"),
    (lambda x: rt.stack([]), "nothing to stack"),
    (lambda x: rt.stack([x], 4), "axis 4 is out of range"),
    (lambda x: rt.split(x, 2, 1), "3 elements do not make 2 equal sections"),
    (lambda x: rt.split(x, 0), "a count from 1 up"),
    (lambda x: rt.split(x, [1], 3), "axis 3 is out of range"),
    (lambda x: rt.pad(x, (1, 1, 0, 0)), "a pair for each axis"),
    (lambda x: rt.pad(x, 0.5), "a pair for each axis"),
    (lambda x: rt.pad(x, [(1, 1), (0, 0)]), "2 pairs of widths for rank 3"),
    (lambda x: rt.pad(x, (-3, 5)), "remove more than 2"),
    (lambda x: rt.pad(x, 1, "reflect"), "only the mode 'constant'"),
    (lambda x: rt.pad(x, 1, constant_values=(1, 2)), "must be a scalar"),
    (lambda x: rt.clip(x), "needs min, max or both"),
    (lambda x: rt.cumsum(x > 1), "numbers, not bool"),
    (lambda x: rt.take_along_axis(x, [0]), "ranks of the values and the indices differ"),
    (lambda x: rt.take_along_axis(x[0], [[0], [1]]), "2 and 3 do not broadcast"),
    (lambda x: rt.zeros((2, -1)), "cannot be negative"),
    (lambda x: rt.arange(0, 3, 0), "step cannot be zero"),
    (lambda x: rt.arange(np.inf), "cannot go from 0.0 to inf"),
    (lambda x: rt.arange(0.5, 3, dtype="int32"), "cannot go from 0.5"),
    (lambda x: rt.arange(200, dtype="int8"), "199, which does not fit int8"),
    (lambda x: rt.arange(x[0, 0, 0]), "float64"),
]


@pytest.mark.parametrize(("use", "message"), REFUSALS)
def test_mistakes_are_refused_eagerly_and_when_a_graph_is_built(use, message):
    with pytest.raises(InvalidArgument, match=message):
        use(rt.tensor(X))
    with rt.Graph() as graph, pytest.raises(InvalidArgument, match=message):
        use(graph.placeholder(X.dtype, X.shape))


@pytest.mark.parametrize("stray", [np.int64(4), np.int8(-100), np.uint64(2**64 - 1)])
def test_a_stray_label_or_index_is_an_error(stray):
    with pytest.raises(InvalidArgument, match=f"CrossEntropy.*label {stray} is out of range"):
        rt.cross_entropy(X[0, 0], stray)
    with pytest.raises(InvalidArgument, match=f"Gather.*index {stray} is out of range"):
        rt.gather(X[0, 0], stray)
