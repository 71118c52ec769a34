import threading

import numpy as np
import pytest

from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from modfs.runtime.devices.base import CPU

CPUS = ["/cpu:0", "/cpu:1"]
eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "fn"])


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def context(request):
    with rt.Context(asynchronous=request.param, cpu_devices=4) as context:
        yield context


@pytest.fixture
def parallel(context):
    return rt.ParallelDevice(context, CPUS)


def parts(parallel, tensor):
    return [part.numpy().tolist() for part in parallel.unpack(tensor)]


def test_each_component_computes_its_own_value(parallel):
    y = parallel.pack([[1.0, 2.0], [3.0, 4.0]]) * 2 + rt.tensor([10.0, 20.0])
    assert parts(parallel, y) == [[12, 24], [16, 28]]
    assert tuple(part.device for part in parallel.unpack(y)) == parallel.components
    assert "[12. 24.] | [16. 28.]" in repr(y)


@eager_and_traced
@pytest.mark.parametrize(
    ("reduction", "value", "grads"),
    [("sum", 4, [3, 3]), ("mean", 2, [1.5, 1.5]), ("max", 3, [0, 3])],
)
def test_gradients_cross_pack_all_reduce_and_unpack(parallel, wrap, reduction, value, grads):
    def run(a, b):
        with rt.Tape() as tape:
            tape.watch(a, b)
            first, second = parallel.unpack(parallel.all_reduce(parallel.pack([a, b]), reduction))
            loss = first + 2 * second
        return second, tape.gradient(loss, [a, b])

    reduced, found = wrap(run)(rt.tensor(1.0), rt.tensor(3.0))
    assert (float(reduced), list(map(float, found))) == (value, grads)


def test_all_reduce_adds_from_first_to_last(context):
    parallel = rt.ParallelDevice(context, [*CPUS, "/cpu:2"])
    assert float(parallel.all_reduce(parallel.pack([1e8, -1e8, 1.0]))) == 1


@eager_and_traced
@pytest.mark.parametrize("data", [[1.0, 3.0], [2.0, 2.0]])
def test_plain_variable_gets_the_sum_of_its_replicas_gradients(parallel, wrap, data):
    w = rt.Variable(5.0)

    def run(x):
        with rt.Tape() as tape:
            scaled = w * w
            with rt.device(parallel.name):
                y = scaled * x
            loss = parallel.unpack(parallel.all_reduce(y))[0] + w
        with rt.device(parallel.name):
            return tape.gradient(loss, w)

    grad = wrap(run)(parallel.pack(data))
    assert (float(grad), grad.device) == (41, w.device)


@eager_and_traced
def test_round_trip_keeps_first_and_second_gradients(parallel, wrap):
    def run(x):
        with rt.Tape() as outer:
            outer.watch(x)
            with rt.Tape() as inner:
                inner.watch(x)
                y = (x.to(parallel.name) ** 3).to("/cpu:0") * x
            first = inner.gradient(y, x)
        return first, outer.gradient(first, x)

    assert list(map(float, wrap(run)(rt.tensor(2.0)))) == [32, 48]


@eager_and_traced
def test_data_parallel_training_matches_one_device(parallel, wrap, tmp_path):
    def step(w, x, reduce):
        with rt.Tape() as tape:
            loss = rt.mean((x @ w - 1) ** 2)
        w.assign_sub(0.1 * reduce(tape.gradient(loss, w)))

    data = np.random.default_rng(0).normal(size=(8, 3))
    alone = rt.Variable(np.zeros((3, 1)))
    with rt.device(parallel.name):
        mirrored, restored = rt.Variable(np.zeros((3, 1))), rt.Variable(np.zeros((3, 1)))
    train = wrap(lambda x: step(mirrored, x, lambda grad: parallel.all_reduce(grad, "mean")))
    for _ in range(3):
        step(alone, rt.tensor(data), lambda grad: grad)
        train(parallel.pack(np.split(data, 2)))
    checkpoint.save(tmp_path / "state", {"w": mirrored})
    checkpoint.restore(tmp_path / "state", {"w": restored})
    assert restored.device == parallel.name
    np.testing.assert_allclose(parts(parallel, restored), [alone.numpy()] * 2)


def test_differing_components_are_never_fetched_or_saved_as_one(parallel, tmp_path):
    w = rt.Variable(parallel.pack([1.0, 2.0]))
    for use in w.numpy, lambda: w.to("/cpu:0").numpy():
        with pytest.raises(FailedPrecondition, match="unpack"):
            use()
    with pytest.raises(FailedPrecondition, match="unpack"):
        checkpoint.save(tmp_path / "state", {"w": w})
    with pytest.raises(NotFound):
        checkpoint.load(tmp_path / "state")


def test_reusing_a_source_or_a_part_leaves_the_parallel_tensor_alone(parallel):
    a, b = rt.tensor([1.0]) + 0, rt.tensor([2.0]) + 0
    packed, replicated = parallel.pack([a, a]), b.to(parallel.name)
    for value in a, b, *parallel.unpack(packed):
        (rt.move(value) + 5).numpy()
    assert (parts(parallel, packed), parts(parallel, replicated)) == ([[1], [1]], [[2], [2]])


def test_components_can_be_parallel(context, parallel):
    other = rt.ParallelDevice(context, ["/cpu:2", "/cpu:3"])
    outer = rt.ParallelDevice(context, [parallel.name, other.name])
    w = rt.Variable(2.0)
    with rt.Tape() as tape:
        y = outer.pack([parallel.pack([1.0, 2.0]), other.pack([10.0, 20.0])]) * w
    assert parts(other, outer.unpack(outer.all_reduce(y))[1]) == [22, 44]
    assert float(tape.gradient(y, w)) == 33


def test_error_names_its_component_and_the_device_goes_on(parallel):
    table = rt.tensor([1.0, 2.0]).to(parallel.name)
    with pytest.raises(InvalidArgument, match="CPU:1, component 1 of"):
        parallel.all_reduce(rt.gather(table, parallel.pack([[0], [7]]))).numpy()
    assert parts(parallel, rt.gather(table, parallel.pack([[0], [1]]))) == [[1], [2]]


def test_large_ops_run_on_all_components_at_once(parallel):
    barrier = threading.Barrier(2, timeout=30)
    meet = rt.Op("Meet", lambda xp, x: x + barrier.wait(), lambda x: x)
    met = meet(rt.tensor(np.zeros(1 << 20, np.int8)).to(parallel.name))
    assert {int(part[0]) for part in parallel.unpack(met)} == {0, 1}


def test_bad_arguments_are_named(context, parallel):
    for reason, call in {
        "list of devices": lambda: rt.ParallelDevice(context, []),
        "twice": lambda: rt.ParallelDevice(context, ["/cpu:0", "CPU:0"]),
        "packs 2 tensors, not 1": lambda: parallel.pack([1.0]),
        "one shape": lambda: parallel.pack([[1.0], [1.0, 2.0]]),
        "sum, mean, max": lambda: parallel.all_reduce(1.0, "product"),
        "needs floats": lambda: parallel.all_reduce(1, "mean"),
        "AllReduce.*complex64.*needs floats": lambda: parallel.all_reduce(1j, "mean"),
    }.items():
        with pytest.raises(InvalidArgument, match=reason):
            call()


def test_update_that_fails_on_one_component_changes_none(context):
    class Full(rt.Device):
        name = "/full:0"
        put = get = staticmethod(lambda data: data)

        def execute(self, op, inputs, attrs):
            raise MemoryError("no room")

    parallel = rt.ParallelDevice(context, ["/cpu:0", context.add_device(Full())])
    with rt.device(parallel.name):
        w = rt.Variable([1.0])
    with pytest.raises(ResourceExhausted, match=r"no room .*FULL:0"):
        w.assign_add([1.0]).numpy()
    assert w.numpy().tolist() == [1]


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_gradients_need_no_implicit_copy(reduction):
    with rt.Context(cpu_devices=2, placement="explicit") as context:
        parallel = rt.ParallelDevice(context, CPUS)
        w = rt.Variable(2.0)
        with rt.Tape() as tape:
            y = parallel.all_reduce(w.to(parallel.name) * parallel.pack([1.0, 3.0]), reduction)
            loss = parallel.unpack(y)[1]
        assert float(tape.gradient(loss, w)) == {"sum": 4, "mean": 2, "max": 3}[reduction]


def test_stored_graph_keeps_its_parallel_ops(parallel, tmp_path):
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [], name="x")
        graph.name(parallel.all_reduce(parallel.pack([x, x * 2])), "total")
    graph.save(tmp_path / "graph")
    assert float(rt.Session(rt.Graph.load(tmp_path / "graph")).run("total", {"x": 1.0})) == 3


def test_function_reaches_a_component_as_one_piece(context):
    lengths = []

    class Counting(CPU):
        def execute_piece(self, piece, inputs):
            lengths.append(len(piece.steps))
            return super().execute_piece(piece, inputs)

    parallel = rt.ParallelDevice(context, ["/cpu:0", context.add_device(Counting(9))])
    y = rt.function(lambda x: (x + 1) * x - 2)(parallel.pack([1.0, 2.0]))
    assert (parts(parallel, y), lengths) == ([0, 4], [3])


def test_function_traced_before_the_device_was_made_still_sums_gradients(context):
    w = rt.Variable(5.0)

    @rt.function
    def gradient(x):
        with rt.Tape() as tape:
            loss = x * w
        return tape.gradient(loss, w)

    assert float(gradient(rt.tensor(3.0))) == 3
    parallel = rt.ParallelDevice(context, CPUS)
    with rt.Tape() as tape:
        eager = parallel.pack([3.0, 3.0]) * w
    assert float(gradient(parallel.pack([3.0, 3.0]))) == float(tape.gradient(eager, w)) == 6
