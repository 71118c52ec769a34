"""Sums across components, and gradients that depend on nothing but the program."""

import numpy as np
import pytest

from examples.modfs_toy_device import ToyDevice
from modfs import runtime as rt

eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "fn"])


@pytest.fixture
def context():
    with rt.Context(cpu_devices=4) as context:
        yield context


def parallel_device(context, count=2):
    return rt.ParallelDevice(context, [f"/cpu:{index}" for index in range(count)])


def parts(parallel, tensor):
    return [float(part) for part in parallel.unpack(tensor)]


@eager_and_traced
@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: w * x,
        lambda w, x: x * w,
        lambda w, x: x[None] @ w[None],
        lambda w, x: rt.exp(rt.sum([rt.log(x), rt.log(w)])),
        lambda w, x: rt.where(x > 0, x * w, x),
    ],
)
def test_gradient_does_not_depend_on_which_operand_is_parallel(context, wrap, product):
    parallel = parallel_device(context)
    w, x = rt.Variable(parallel.pack([2.0, 5.0])), rt.Variable(3.0)

    def run():
        with rt.Tape() as tape:
            y = product(w, x)
        return y, *tape.gradient(y, [w, x])

    y, dw, dx = wrap(run)()
    assert (y.device, dx.device) == (parallel.name, x.device)
    assert [*parts(parallel, dw), float(dx)] == pytest.approx([3, 3, 7])


def test_graph_that_was_built_and_stored_before_the_device_sums_gradients(tmp_path):
    w = rt.Variable(5.0)
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [], name="x")
        with rt.Tape() as outer:
            with rt.Tape() as inner:
                y = w * w * x
            first = graph.name(inner.gradient(y, w), "first")
        graph.name(outer.gradient(first, w), "second")
    graph.save(tmp_path / "graph")
    with rt.Context(cpu_devices=2) as context:
        data = parallel_device(context).pack([1.0, 3.0])
        for built in graph, rt.Graph.load(tmp_path / "graph"):
            assert list(map(float, rt.Session(built).run(["first", "second"], {"x": data}))) == [
                40,
                8,
            ]


@eager_and_traced
def test_sum_of_contributions_is_not_counted_again_on_the_device_of_a_call(context, wrap):
    parallel, w = parallel_device(context), rt.Variable(5.0)

    def run(x):
        with rt.Tape() as tape:
            value = w.read()
            y = value * x + value
        return tape.gradient(y, w)

    with rt.device(parallel.name):
        assert float(wrap(run)(parallel.pack([1.0, 3.0]))) == 6


@eager_and_traced
def test_plain_target_counts_once_on_the_device_of_a_call(context, wrap):
    w = rt.Variable(5.0)

    def run():
        with rt.Tape() as tape, rt.device("/cpu:0"):
            y = w + 1
        return tape.gradient(y, w)

    with rt.device(parallel_device(context).name):
        assert float(wrap(run)()) == 1


def test_op_that_colocation_keeps_off_the_device_counts_once(context):
    parallel, w = parallel_device(context), rt.Variable(5.0)
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [])
        with rt.Tape() as tape, graph.colocate_with(w):
            y = w * x
        gradient = tape.gradient(y, w)
    assert float(rt.Session(graph).run(gradient, {x: parallel.pack([3.0, 3.0])})) == 3


@eager_and_traced
def test_plain_output_gradient_weighs_every_component(context, wrap):
    parallel = parallel_device(context)
    w = rt.Variable(parallel.pack([1.0, 2.0]))

    def run():
        with rt.Tape() as tape:
            y = w + 1
        return tape.gradient(y, w, 3.0)

    assert parts(parallel, wrap(run)()) == [3, 3]


@eager_and_traced
def test_captured_plain_tensor_gets_the_sum_of_its_replicas_gradients(context, wrap):
    parallel, x = parallel_device(context), rt.tensor(5.0)

    def run(data):
        with rt.Tape() as tape:
            tape.watch(x)
            y = x * data
        return tape.gradient(y, x)

    assert float(wrap(run)(parallel.pack([1.0, 3.0]))) == 4


def test_op_that_falls_back_to_the_cpu_keeps_its_replicas():
    toy = ToyDevice(0)
    toy.supports = lambda op: op.name != "Exp"
    with rt.Context(soft_placement=True) as context:
        parallel = rt.ParallelDevice(context, ["/cpu:0", context.add_device(toy)])
        w = rt.Variable(parallel.pack([0.0, 0.0]))
        with rt.Tape() as tape:
            y = rt.exp(w)
        assert parts(parallel, tape.gradient(y, w)) == [1, 1]


def test_jit_compiles_a_gradient_beside_an_unused_parallel_device(context):
    pytest.importorskip("jax")
    parallel_device(context)
    w = rt.Variable(4.0)
    with rt.Graph() as graph, rt.Tape() as tape:
        gradient = tape.gradient(w * w, w)
    assert float(rt.Session(graph, jit=True).run(gradient)) == 8


@eager_and_traced
@pytest.mark.parametrize(
    ("dtype", "values", "reduction", "expected"),
    [
        ("float16", [40000] * 4, "mean", 40000),
        ("float16", [2048, 1, 1, 2], "sum", 2052),
        ("bfloat16", [512, 2, 1, 1], "sum", 516),
        ("bfloat16", [2.0**127] * 2, "mean", 2.0**127),
        ("float32", [2**24, 1, 1], "sum", 2**24 + 2),
    ],
)
def test_all_reduce_rounds_once(context, wrap, dtype, values, reduction, expected):
    parallel = parallel_device(context, len(values))
    packed = parallel.pack([rt.tensor(value, dtype) for value in values])
    result = wrap(parallel.all_reduce)(packed, reduction)
    assert (result.dtype.name, float(result)) == (dtype, expected)


def test_gradients_of_replicas_and_of_ties_are_rounded_once(context):
    parallel, w = parallel_device(context, 4), rt.Variable(1.0, "float16")
    with rt.Tape() as tape:
        y = w * parallel.pack(np.float16([2048, 1, 1, 2]))
        replicas = w.to(parallel.name)
        largest = parallel.all_reduce(replicas, "max")
    assert float(tape.gradient(y, w)) == 2052
    assert parts(parallel, tape.gradient(largest, replicas, 40000.0)) == [40000] * 4
