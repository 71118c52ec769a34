import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import AlreadyExists, InvalidArgument, NotFound


@pytest.fixture
def source():
    w = rt.Variable([[1.0], [2.0]], name="w")
    with rt.Graph() as graph:
        x = graph.placeholder("float32", name="x")
        with graph.control_dependencies(x), graph.colocate_with(w):
            graph.name(x @ w, "y")
        graph.name(w.assign_add(1.0), "step")
    return graph


def test_an_import_is_prefixed_rewired_and_inferred_again(source):
    graph = rt.Graph()
    rows = graph.placeholder("float32", (1, 2))
    (y,), (step,) = graph.import_graph(
        source, prefix="m", input_map={"x": rows}, outputs=["y"], operations=["step"]
    )
    assert (y.name, y.shape, y.node.colocated_with) == ("m/y:0", (1, 1), ("m/w",))
    rt.Session(graph).run(step)
    assert float(rt.Session(graph).run(y, {rows: [[1, 1]]})) == 5
    assert source.variables["w"].numpy().tolist() == [[2], [3]]


def test_a_variable_can_be_mapped_to_another(source):
    graph, other = rt.Graph(), rt.Variable([[0.0], [0.0]])
    graph.import_graph(source, input_map={"w": other})
    rt.Session(graph).run("step")
    assert (other.numpy().sum(), source.variables["w"].numpy().sum()) == (2, 3)


def test_a_graph_can_import_itself(source):
    count = len(source.nodes)
    source.import_graph(source, prefix="again")
    assert len(source.nodes) == 2 * count


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prefix": "taken"}, AlreadyExists, "taken/step"),
        ({"prefix": "a:b"}, InvalidArgument, "colon"),
        ({"outputs": ["y:1"]}, NotFound, "y:1"),
        ({"operations": ["z"]}, NotFound, "'z'"),
        ({"input_map": {"z": rt.tensor(1.0)}}, NotFound, "'z'"),
        ({"input_map": {"x": rt.tensor(1)}}, InvalidArgument, "int64"),
        ({"input_map": {"x": rt.tensor(np.ones((1, 3), "f"))}}, InvalidArgument, "MatMul"),
        ({"input_map": {"w": rt.tensor([[1.0], [1.0]])}}, InvalidArgument, "another variable"),
    ],
)
def test_a_failed_import_changes_nothing(source, options, error, message):
    graph = rt.Graph()
    before = [graph.placeholder("float32", name="taken/step").node]
    with pytest.raises(error, match=message):
        graph.import_graph(source, **options)
    assert graph.nodes == before
    with graph:
        y = source.variables["w"] * 2
    assert rt.Session(graph).run(y).numpy().tolist() == [[2], [4]]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("colocated_with", ("gone",), "missing node 'gone'"),
        ("device", "/job:localhost/task:0/device:CPU:1", "must share a device"),
    ],
)
def test_validating_colocation_is_optional(source, field, value, message):
    setattr(source.node("y"), field, value)
    graph = rt.Graph()
    with pytest.raises(InvalidArgument, match=message):
        graph.import_graph(source)
    assert graph.nodes == []
    graph.import_graph(source, validate_colocation=False)
    assert len(graph.nodes) == len(source.nodes)


def test_a_placeholder_mapped_to_a_variable_reads_it(source):
    graph = rt.Graph()
    graph.import_graph(source, input_map={"x": rt.Variable([[1.0, 1.0]])})
    assert float(rt.Session(graph).run("y")) == 3
