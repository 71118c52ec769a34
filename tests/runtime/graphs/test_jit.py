import sys

import jax
import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import FailedPrecondition, InvalidArgument, Unimplemented
from modfs.runtime.devices.base import CPU
from modfs.runtime.op import OPS


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.kernel], ids=lambda op: op.name)
def test_compiled_examples_agree_with_eager(op, monkeypatch):
    def apply(values, attrs):
        first = [rt.Variable(inputs[0])] if op.variable else values[:1]
        return op(*first, *values[1:], **attrs)

    expected, fetches, feeds, graph = [], [], {}, rt.Graph()
    for inputs, attrs in op.examples:
        tensors = [rt.tensor(array) for array in inputs]
        expected.append(apply(tensors, attrs).numpy())
        with graph:
            symbols = [graph.placeholder(t.dtype, t.shape) for t in tensors]
            fetches.append(apply(symbols, attrs))
        feeds.update(zip(symbols, tensors, strict=True))
    # A run that falls back to the interpreter would agree too.
    monkeypatch.setattr(CPU, "execute", None)
    results = rt.Session(graph, jit=True).run(fetches, feeds)
    assert results
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        tolerance = {2: 2e-2, 4: 1e-5}.get(wanted.itemsize, 1e-10)
        np.testing.assert_allclose(
            result.numpy().astype(complex), wanted.astype(complex), tolerance, tolerance
        )


def test_compiled_training_follows_interpreted_training_for_any_batch_size():
    def train(jit):
        random = np.random.default_rng(0)
        w, b = rt.Variable(random.normal(size=(4, 3))), rt.Variable(np.zeros(3))
        model = rt.function(lambda x: rt.tanh(x @ w) + b)

        @rt.function
        def step(x, labels):
            with rt.Tape() as tape:
                loss = rt.mean(rt.cross_entropy(model(x), labels))
            for variable, grad in zip([w, b], tape.gradient(loss, [w, b]), strict=True):
                variable.assign_sub(0.5 * grad)
            return loss

        with rt.Graph() as graph:
            x, labels = graph.placeholder("float64", [None, 4]), graph.placeholder("int64", [None])
            loss = step(x, labels)
        session, rows = rt.Session(graph, jit=jit), random.normal(size=(8, 4))
        batches = [{x: rows[:n], labels: rows[:n, :3].argmax(1)} for n in (8, 5, 8, 5, 8)]
        return [float(session.run(loss, batch)) for batch in batches], w.numpy()

    (losses, weights), (wanted_losses, wanted_weights) = train(True), train(False)
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, wanted_losses, rtol=1e-12)
    np.testing.assert_allclose(weights, wanted_weights, rtol=1e-12)
    assert not jax.config.jax_enable_x64


def test_a_feed_or_a_variable_may_decide_a_shape():
    extra = rt.Variable([0, 0])
    with rt.Graph() as graph:
        sizes = graph.placeholder("int64", [2])
        y = rt.reshape(rt.tensor(np.arange(6)), sizes + extra)
    session = rt.Session(graph, jit=True)
    assert [session.run(y, {sizes: s}).shape for s in ([2, 3], [-1, 1])] == [(2, 3), (6, 1)]
    extra.assign([1, -1])
    assert session.run(y, {sizes: [2, 3]}).shape == (3, 2)


def test_a_host_op_is_refused_before_anything_changes(tmp_path):
    v = rt.Variable(1.0)

    @rt.function
    def f():
        v.assign_add(1.0)
        rt.save(str(tmp_path / "saved"), {"v": v})
        return v.read()

    with rt.Graph() as graph:
        y = f()
    with pytest.raises(Unimplemented, match="cannot compile Save"):
        rt.Session(graph, jit=True).run(y)
    assert float(v) == 1
    assert not list(tmp_path.iterdir())


def test_a_missing_jax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with rt.Graph() as graph:
        y = rt.tensor(1.0) + 1
    with pytest.raises(FailedPrecondition, match=r"modfs\[xla\]"):
        rt.Session(graph, jit=True).run(y)


def test_a_tape_around_a_run_gets_its_gradient():
    w = rt.Variable(3.0)
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [])
        y = w * w * x
    session, given = rt.Session(graph, jit=True), rt.tensor(2.0)
    with rt.Tape() as tape:
        tape.watch(given)
        result = session.run(y, {x: given})
    assert [float(grad) for grad in tape.gradient(result, [w, given])] == [12, 9]


def test_a_run_on_a_parallel_device_keeps_its_replicas_apart():
    with rt.Context(cpu_devices=2) as context:
        parallel = rt.ParallelDevice(context, ["/cpu:0", "/cpu:1"])
        with rt.Graph() as graph:
            x = graph.placeholder("float32", [])
            y = x * x
        result = rt.Session(graph, jit=True).run(y, {x: parallel.pack([2.0, 3.0])})
        assert list(map(float, parallel.unpack(result))) == [4, 9]


def test_a_librarys_op_says_what_it_refuses_and_stays_compiled_otherwise():
    namespaces = []

    def kernel(xp, x):
        namespaces.append(xp.__name__)
        if xp is np and (x < 0).any():
            raise ValueError("it is negative")
        return xp.sqrt(x)

    root = rt.Op("Root", kernel, lambda x: x, refuses=lambda xp, x: x < 0)
    with rt.Graph() as graph:
        x = graph.placeholder("float32", [])
        y = root(x)
    session = rt.Session(graph, jit=True)
    assert float(session.run(y, {x: 4.0})) == 2
    with pytest.raises(InvalidArgument, match=r"Root.*it is negative"):
        session.run(y, {x: -4.0})
    assert float(session.run(y, {x: 9.0})) == 3
    assert namespaces == ["jax.numpy", "numpy"]
