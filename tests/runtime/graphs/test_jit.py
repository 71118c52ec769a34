import sys

import jax
import numpy as np
import pytest

from modfs import runtime as rt
from modfs.errors import FailedPrecondition, Unimplemented
from modfs.runtime.op import OPS


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.kernel], ids=lambda op: op.name)
def test_compiled_examples_agree_with_eager(op):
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
