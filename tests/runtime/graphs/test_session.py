import tracemalloc

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import AlreadyExists, InvalidArgument, NotFound


def test_results_have_the_structure_of_the_fetches():
    with rt.Graph() as graph:
        x = graph.placeholder("float64", name="x")
        y = graph.name(x * x, "y")
    got = rt.Session(graph).run({"a": [y, "y", ("y:0", x)], "b": y.node}, {"x": 3})
    assert [float(v) for v in (*got["a"][:2], *got["a"][2])] == [9, 9, 9, 3]
    assert got["b"] is None


def test_any_symbol_can_be_fed_and_cuts_off_what_made_it():
    v = rt.Variable(1.0, name="v")
    with rt.Graph() as graph:
        middle = graph.placeholder("float32") + 1
        y = middle * v.assign_add(1.0)
    assert float(rt.Session(graph).run(y, {middle: 2, "v": 10})) == 22
    assert float(v) == 1


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "no value was fed for the placeholder 'x'"),
        ({"x": np.ones((1, 2))}, r"'x:0' is float32\[\?,2\], and was fed float64\[1,2\]"),
        ({"x": [[1, 2, 3]]}, r"was fed float32\[1,3\]"),
        ({"x": "text"}, "cannot feed 'x:0'"),
        ({"x": [[1, 2]], "x:0": [[1, 2]]}, "fed twice"),
    ],
)
def test_a_bad_feed_is_named_before_anything_runs(feeds, message):
    v = rt.Variable(0.0)
    with rt.Graph() as graph:
        step = v.assign_add(1.0)
        y = -graph.placeholder("float32", (None, 2), name="x")
    with pytest.raises(InvalidArgument, match=message):
        rt.Session(graph).run([step, y], feeds)
    assert float(v) == 0


def test_only_this_graphs_symbols_can_be_fetched():
    session = rt.Session(rt.Graph())
    with pytest.raises(InvalidArgument, match="not of this graph"):
        session.run(rt.Graph().placeholder("int8"))
    with pytest.raises(NotFound, match="'y'"):
        session.run("y")


def test_an_update_runs_only_if_a_fetch_depends_on_it():
    v = rt.Variable(0.0)
    with rt.Graph() as graph:
        step = v.assign_add(1.0)
        free = v + 0
        with graph.control_dependencies(step):
            bound = v + 0
        assert float(rt.Session(graph).run(free)) == 0
    assert [float(rt.Session(graph).run(bound)) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_feeds_fetches_and_constants_are_never_overwritten(asynchronous):
    with rt.Graph() as graph:
        x = graph.placeholder("float32")
        kept = -x
        y = -(kept * kept) + -rt.tensor([1.0, 1.0])
    feed = rt.tensor([1.0, 2.0])
    with rt.Context(asynchronous=asynchronous):
        runs = [rt.Session(graph).run([kept, y], {x: feed}) for _ in range(2)]
    assert [[v.numpy().tolist() for v in run] for run in runs] == [[[-1, -2], [-2, -5]]] * 2
    assert feed.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("step", "buffers"),
    [(lambda x: x * x + 1, 1), (lambda x: rt.concat([x[1:], x[:1]]), 2)],
    ids=["forwarded", "freed"],
)
def test_dead_intermediates_do_not_pile_up(step, buffers):
    with rt.Graph() as graph:
        y = x = graph.placeholder("float32", (2**19,))
        for _ in range(8):
            y = step(y)
    feed = rt.tensor(np.zeros(2**19, "float32"))
    tracemalloc.start()
    try:
        rt.Session(graph).run(y, {x: feed})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert round(peak / 2**21) == buffers


def test_colocation_reaches_through_nodes_that_do_not_run():
    with rt.Graph() as graph:
        x = graph.placeholder("float32")
        y = -x
        with graph.colocate_with(y), rt.device("/cpu:1"):
            x + 1
    graph.name(y, "renamed")
    with rt.Context(cpu_devices=2):
        assert rt.Session(graph).run(y, {x: 1}).device.endswith("CPU:1")


def test_a_node_can_be_colocated_with_a_variable():
    with rt.Context(cpu_devices=2):
        with rt.device("/cpu:1"):
            far = rt.Variable(1.0)
        near = rt.Variable(2.0)
        with rt.Graph() as graph, graph.colocate_with(far):
            y = near + far
        assert rt.Session(graph).run(y).device == far.device


def test_devices_are_resolved_before_anything_runs():
    v = rt.Variable(0.0, name="v")
    with rt.Graph() as graph:
        step = v.assign_add(1.0)
        with rt.device("/cpu:1"), graph.colocate_with(v):
            torn = graph.name(step + 2, "torn")
    with pytest.raises(InvalidArgument, match=r"'v' on \S+CPU:0 and 'torn' on \S+CPU:1"):
        rt.Session(graph).run(torn)
    with rt.Graph() as graph:
        step = v.assign_add(1.0)
        with rt.device("/cpu:1"):
            absent = step + 1
    with pytest.raises(NotFound, match="CPU:1"):
        rt.Session(graph).run(absent)
    assert float(v) == 0


def test_an_error_at_run_time_names_its_node():
    with rt.Graph() as graph:
        x = graph.placeholder("float32")
        y = graph.name(x @ x, "square")
    with pytest.raises(InvalidArgument, match=r"(?s)MatMul.*'square'"):
        rt.Session(graph).run(y, {x: [[1, 2]]})


def test_a_name_is_used_once():
    with rt.Graph() as graph:
        y = -graph.placeholder("float32", name="x")
    with pytest.raises(AlreadyExists, match="'x'"):
        graph.name(y, "x")
    assert graph.symbol("Negative") is y
