import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument


def scaled_square(factor=1.0, name=None, **options):
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [None], name=name)
        return rt.Function.from_graph("square", [x], [x * x * factor], **options)


def test_only_the_part_between_inputs_and_outputs_is_taken():
    with rt.Graph() as graph:
        middle = graph.placeholder("float32", []) + 100
        end = middle * 2
        rt.exp(end)
    double = rt.Function.from_graph("double", [middle], [end, middle])
    assert [float(value) for value in double(3)] == [6, 3]
    assert {node.op.name for node in double.graph.nodes} == {"Placeholder", "Constant", "Multiply"}


def test_bad_signatures_name_their_cause():
    with rt.Graph() as graph:
        x, y = (graph.placeholder("float32", [], name=name) for name in "xy")
        total = x + y
    stranger = rt.Graph().placeholder("float32")
    for inputs, message in [
        ([x], "placeholder y"),
        ([x, x, y], "two inputs"),
        ([x, y, stranger], "different graphs"),
        ([x, 1.0], "not a graph's Symbol"),
        (x, "as lists"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            rt.Function.from_graph("f", inputs, [total])


def test_bad_arguments_name_the_function():
    with pytest.raises(InvalidArgument, match=r"square.* takes 1 inputs, not 2"):
        scaled_square()(1, 2)
    with pytest.raises(InvalidArgument, match=r"input 0 of square must be float32\[\?\]"):
        scaled_square()(np.ones(2))


def test_the_hash_follows_contents_and_not_names():
    first, renamed, changed = (
        scaled_square(*given, append_hash=True).name for given in [(1, "a"), (1, "b"), (2, "a")]
    )
    assert first.startswith("square_")
    assert first == renamed != changed


def test_control_outputs_run_and_other_updates_do_not():
    count = rt.Variable(0)
    with rt.Graph():
        wanted, _ = count.assign_add(1), count.assign_add(100)
    bump = rt.Function.from_graph("bump", [], [], control_outputs=[wanted])
    assert bump() == ()
    with rt.Graph() as graph:
        node = bump()
    rt.Session(graph).run(node)
    assert int(count) == 2


def test_nested_calls_run_on_the_chosen_device():
    square = scaled_square()
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [1])
        fourth = rt.Function.from_graph("fourth", [x], square(*square(x)))
        with rt.device("/cpu:1"):
            (y,) = fourth(x)
    assert y.node.op.name == "Call"
    with rt.Context(cpu_devices=2):
        result = rt.Session(graph).run(y, {x: [2.0]})
    assert (float(result), result.device[-5:]) == (16, "CPU:1")


def test_an_argument_may_be_moved_or_a_variable():
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [])
        twice = rt.Function.from_graph("twice", [x], [-x * x, x])
    for argument in rt.move(rt.tensor(3.0)), rt.Variable(3.0):
        results = twice(argument)
        assert [(type(r), float(r)) for r in results] == [(rt.Tensor, -9), (rt.Tensor, 3)]


@pytest.mark.parametrize("mode", ["eager", "graph", "traced"])
def test_gradients_repeat_no_effect_and_use_the_value_that_was_read(mode):
    w = rt.Variable(3.0)

    @rt.function
    def inner(x):
        y = w * x * x * x
        w.assign_add(10.0)
        return y

    nested = rt.function(lambda x: inner(x) + w * x)

    def derivatives(x):
        with rt.Tape() as outer:
            outer.watch(x)
            with rt.Tape() as tape:
                tape.watch(x)
                y = nested(x)
            dx, dw = tape.gradient(y, [x, w])
        return y, dx, dw, outer.gradient(dx, x)

    if mode == "graph":
        with rt.Graph() as graph:
            x = graph.placeholder("float32", [])
            fetches = derivatives(x)
        results = rt.Session(graph).run(fetches, {x: 2.0})
    else:
        results = (rt.function(derivatives) if mode == "traced" else derivatives)(rt.tensor(2.0))
    assert [float(value) for value in (*results, w)] == [50, 49, 10, 36, 13]
