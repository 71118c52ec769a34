import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument, NotFound


def spec(shape):
    return rt.Spec(np.dtype("float32"), shape)


@pytest.mark.parametrize(
    ("op", "shapes", "expected"),
    [
        (rt.add, [(None, 1), (3,)], (None, 3)),
        (rt.add, [(None,), (3,)], (3,)),
        (rt.add, [None, (3,)], None),
        (rt.matmul, [(5, None, 2), (None, 7)], (5, None, 7)),
        (rt.sum, [None], ()),
        (lambda x: rt.reshape(x, (-1, 8)), [(4, 6)], (3, 8)),
        (lambda x: rt.reshape(x, (-1, 8)), [None], (None, 8)),
        (lambda x: rt.reshape(x, rt.tensor([2, -1])), [(4, 6)], (2, 12)),
        (lambda x, y: rt.reshape(x, rt.shape(y)), [None, (None, 3)], (None, 3)),
        (lambda x, y: rt.concat([x, y]), [(2, None), (3, 4)], (5, 4)),
    ],
)
def test_a_graph_and_a_single_op_infer_what_is_known(op, shapes, expected):
    with rt.Graph() as graph:
        assert op(*(graph.placeholder("float32", shape) for shape in shapes)).shape == expected
    assert rt.infer(op, *map(spec, shapes)) == spec(expected)


def test_a_mismatch_is_reported_when_the_node_is_added():
    with rt.Graph() as graph:
        x = graph.placeholder("float32", (None, 3))
        with pytest.raises(InvalidArgument, match=r"MatMul\(float32\[\?,3\], float32\[4,2\]"):
            x @ np.ones((4, 2), "float32")
    assert "MatMul" not in [node.op.name for node in graph.nodes]


def test_a_single_op_uses_its_constant_inputs():
    assert rt.infer("Reshape", spec((4, 6)), (-1, 8)).shape == (3, 8)
    assert rt.infer("Reshape", spec(None), rt.Spec(np.dtype("int64"), (2,))).shape == (None, None)
    with pytest.raises(InvalidArgument, match="Reshape"):
        rt.infer("Reshape", spec((4, 6)), (-1, 5))


def test_inference_runs_nothing_and_adds_no_node():
    v = rt.Variable([1.0])
    with rt.Graph() as graph:
        x = graph.placeholder("float32")
        assert rt.infer("AssignAddVariable", v, x) == v.spec
    assert (graph.nodes, float(v)) == ([x.node], 1)


def test_an_unknown_op_is_named():
    with pytest.raises(NotFound, match="Frobnicate"):
        rt.infer("Frobnicate", spec(()))
