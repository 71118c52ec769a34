from pathlib import Path

import numpy as np
import pytest

from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import AlreadyExists, DataLoss, InvalidArgument, NotFound, Unimplemented

FORMAT_1 = Path(__file__).parents[1] / "data" / "graph-format-1"


def sample():
    """What FORMAT_1 holds: nested functions that update a variable which the graph reads."""
    count = rt.Variable(1.0, name="count")
    with rt.Graph() as graph:
        x = graph.placeholder("float32", (None,))
        inner = rt.Function.from_graph(
            "inner", [x], [x * 2], control_outputs=[count.assign_add(1.0)]
        )
        outer = rt.Function.from_graph("outer", [x], inner(*inner(x)))
    with rt.Graph() as graph:
        x = graph.placeholder("float32", (None,), name="x")
        (called,) = outer(x)
        with graph.control_dependencies(called), graph.colocate_with(count), rt.device("/cpu:0"):
            graph.name(count * 10, "after")
        rows = rt.reshape(rt.cast(called, "bfloat16"), (-1, 2))
        graph.name(rt.sum(rows[:, ::-1], axis=(1,), keepdims=True), "y")
    return graph


def check_sample(graph):
    assert graph.symbol("y").spec == rt.Spec(np.dtype("bfloat16"), (None, 1))
    after = graph.node("after")
    assert (after.device[-5:], after.colocated_with) == ("CPU:0", ("count",))
    assert float(rt.Session(graph).run("after", {"x": [0, 0]})) == 30
    assert rt.Session(graph).run("y", {"x": [1, 2, 3, 4]}).numpy().tolist() == [[12], [28]]
    (function,) = [node.attrs["function"] for node in graph.nodes if node.op.name == "Call"]
    function([1.0])
    assert float(graph.variables["count"]) == 7


def test_a_graph_loads_through_any_scheme_with_variables_of_its_own(root):
    graph = sample()
    graph.save(root)
    check_sample(rt.Graph.load(root))
    assert float(graph.variables["count"]) == 1
    with pytest.raises(AlreadyExists):
        graph.save(root, overwrite=False)


def test_format_1_stays_readable():
    check_sample(rt.Graph.load(FORMAT_1))


def test_variables_that_shared_a_buffer_stay_apart(memory_root):
    initial = rt.tensor([1.0, 2.0])
    with rt.Graph() as graph:
        graph.name(rt.Variable(initial).assign_add(1.0), "step")
        graph.name(rt.Variable(initial) + initial, "other")
    graph.save(memory_root)
    _, other = rt.Session(rt.Graph.load(memory_root)).run(["step", "other"])
    assert other.numpy().tolist() == [2, 4]


def test_devices_are_kept_unless_cleared(memory_root):
    with rt.Context(cpu_devices=2), rt.device("/cpu:1"):
        v = rt.Variable(1.0, name="v")
        with rt.Graph() as graph:
            graph.name(-v, "y")
        graph.save(memory_root)
        assert rt.Graph.load(memory_root).variables["v"].device == v.device
    with pytest.raises(NotFound, match="CPU:1"):
        rt.Graph.load(memory_root)
    assert float(rt.Session(rt.Graph.load(memory_root, clear_devices=True)).run("y")) == -1


@pytest.mark.parametrize(
    ("path", "value", "error", "message"),
    [
        (["modfs_graph"], 2, Unimplemented, "format 2"),
        (["modfs_graph"], None, InvalidArgument, "not of a graph"),
        (["nodes", -1, "op"], "Frobnicate", Unimplemented, "'Frobnicate'"),
        (["functions", 0, "nodes", -1, "op"], "Frobnicate", Unimplemented, "'Frobnicate'"),
        (["nodes", -1, "inputs"], ["y:0"], DataLoss, "'y'"),
        (["nodes", -1, "name"], "x", DataLoss, "'x'"),
        (["nodes", -1, "attrs", "axis"], (9,), DataLoss, "Sum"),
        (["nodes", 0, "attrs", "spec"], 3, DataLoss, "not a Spec"),
        (["nodes", 0, "attrs", "spec"], {"spec": ("int8", (-1,), None)}, DataLoss, "not a shape"),
        (["functions", 0, "captures"], ({"functions": 0},), DataLoss, "not an attribute"),
        (["constants", 0], "text", DataLoss, "ndarray"),
        (["nodes"], 3, DataLoss, "malformed"),
    ],
)
def test_a_graph_that_cannot_be_read_is_refused_by_name(memory_root, path, value, error, message):
    place = state = checkpoint.load(FORMAT_1)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    checkpoint.save(memory_root, state)
    with pytest.raises(error, match=message):
        rt.Graph.load(memory_root)


def test_a_changed_byte_is_found(tmp_path):
    sample().save(tmp_path)
    shard = next(tmp_path.glob("*.safetensors"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(DataLoss):
        rt.Graph.load(tmp_path)


def test_other_tools_files_are_not_opened(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"not read")
    for path in tmp_path, tmp_path / "pytorch_model.bin":
        with pytest.raises(NotFound, match="no graph"):
            rt.Graph.load(path)


def test_an_op_outside_the_table_is_refused_and_the_old_graph_kept(memory_root):
    sample().save(memory_root)
    with rt.Graph() as graph:
        rt.Op("Private", lambda xp, x: x, lambda x: x)(1.0)
    with pytest.raises(InvalidArgument, match="Private"):
        graph.save(memory_root)
    check_sample(rt.Graph.load(memory_root))
