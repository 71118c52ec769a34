import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import InvalidArgument

Pair = collections.namedtuple("Pair", "left right")


def test_python_runs_once_for_each_signature():
    traced = []
    f = rt.function(lambda x, option=1: traced.append(x))
    one, variable = rt.tensor(1.0), rt.Variable(1.0)
    distinct = [one, rt.tensor([1.0]), rt.tensor(1), variable, rt.Variable(1.0), 1, True, 1.0, 0.0]
    distinct += [-0.0, float("nan"), None, [one], (one,), {"a": one}, {"b": one}, [one, one]]
    distinct += [[one, rt.tensor(1.0)]]
    for argument in distinct * 2:
        f(argument)
    f(rt.tensor(2.0), 1), f(option=1, x=np.float32(3)), f(float("nan"))
    assert len(traced) == len(distinct)


def test_structures_pass_in_and_out():
    variable = rt.Variable(1.0)

    @rt.function
    def f(pair, *rest, **named):
        return {"pair": Pair(pair.right, pair.left + rest[0]), "other": [named["k"], variable]}

    for n in 1.0, 2.0:
        result = f(Pair(rt.tensor(n), rt.tensor(5.0)), np.float32(n), k="text")
        assert (float(result["pair"].left), float(result["pair"].right)) == (5, 2 * n)
        assert result["other"] == ["text", variable]


def test_each_instance_has_its_own_traces_and_can_be_freed():
    @dataclasses.dataclass
    class Model:
        weight: rt.Variable

        @rt.function
        def __call__(self, x):
            return self.weight * x

    models = [Model(rt.Variable(n)) for n in (2.0, 3.0)]
    x = rt.tensor(2.0)
    assert [float(model(x)) for model in models] == [4, 6]
    assert models[0].__call__.trace(x) is models[0].__call__.trace(x)
    weight = weakref.ref(models.pop().weight)
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("asynchronous", [False, True])
def test_effects_keep_their_order(asynchronous):
    def run(wrap):
        v = rt.Variable(1.0)
        double = wrap(lambda v: [v.assign(v * 2), None][1])

        @wrap
        def f(x):
            before = v.read()
            v.assign_add(x)
            double(v)
            between = v.read()
            v.assign_sub(1.0)
            return before, between

        with rt.Context(asynchronous=asynchronous):
            return [float(value) for _ in range(3) for value in (*f(rt.tensor(2.0)), v)]

    assert run(rt.function) == run(lambda f: f)


def test_a_tape_sees_a_captured_tensor_that_it_watches_only_after_tracing():
    c = rt.tensor(3.0)
    f = rt.function(lambda x: rt.function(lambda: c * c * x)() + 1)
    assert len(f.trace(rt.tensor(2.0)).captures) == 1
    with rt.Tape() as tape:
        tape.watch(c)
        y = f(rt.tensor(2.0))
    assert float(tape.gradient(y, c)) == 12


def test_a_gradient_taken_inside_is_differentiated_outside():
    c = rt.tensor(3.0)

    @rt.function
    def slope(x):
        with rt.Tape() as tape:
            tape.watch(x)
            y = c * x * x
        return tape.gradient(y, x)

    x = rt.tensor(2.0)
    slope(x)
    with rt.Tape() as tape:
        tape.watch(x, c)
        y = slope(x)
    assert [float(g) for g in tape.gradient(y, [x, c])] == [6, 4]


def test_an_enclosing_graphs_symbol_is_captured_for_that_graph_alone():
    f = rt.function(lambda: x * 2)
    for value in 1.0, 2.0:
        with rt.Graph() as graph:
            x = graph.placeholder("float32", [])
            y = f()
        assert float(rt.Session(graph).run(y, {x: value})) == 2 * value


def test_a_failed_trace_has_no_effect():
    v = rt.Variable(0.0)
    with pytest.raises(InvalidArgument, match=r"rt\.where"):
        rt.function(lambda: 1 if v.assign_add(1.0) > 0 else 0)()
    with pytest.raises(InvalidArgument, match="cannot take a set"):
        rt.function(lambda x: x)({1})
    assert float(v + 1) == 1


def test_a_save_sees_the_updates_before_it_and_not_those_after(tmp_path):
    v, uri = rt.Variable(1.0), str(tmp_path / "saved")

    @rt.function
    def f():
        v.assign_add(1.0)
        rt.save(uri, {"v": v})
        v.assign_add(10.0)
        changed = v.read()
        rt.restore(uri, {"v": v})
        return changed, v.read()

    assert [float(value) for value in f()] == [12, 2]


def test_a_function_cut_from_a_differentiated_call_keeps_its_effects():
    w = rt.Variable(3.0)
    f = rt.function(lambda x: [w * x, w.assign_add(1.0)][0])
    with rt.Graph() as graph, rt.Tape() as tape:
        x = graph.placeholder("float32", [])
        tape.watch(x)
        y = f(x)
    slope = rt.Function.from_graph("slope", [x], [tape.gradient(y, x)])
    assert [float(slope(2.0)[0]) for _ in range(2)] == [3, 4]


def test_a_variable_may_be_made_on_first_use_but_not_on_every_call():
    state = {}

    @rt.function
    def total(x):
        if not state:
            state["sum"] = rt.Variable(0.0)
        return state["sum"].assign_add(x)

    assert [float(total(rt.tensor(2.0))) for _ in range(2)] == [2, 4]
    with pytest.raises(InvalidArgument, match="makes a variable on every call"):
        rt.function(lambda x: rt.Variable(0.0).assign_add(x))(rt.tensor(2.0))
