"""What the runtime adds to NumPy's arithmetic, and what reusing buffers saves."""

import itertools
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import MIB, Action, Bench, warm_memory
from modfs import runtime as rt

CALLS = 20_000
WIDTHS, BATCH, RATE = (1024, 1024, 1024, 1024, 10), 256, 0.01
CHAIN_BYTES = 128 * MIB


def run(bench: Bench) -> None:
    _small_op(bench)
    _training_step(bench)
    _chain(bench)


def _small_op(bench: Bench) -> None:
    def adding(make: Callable[[Any], Any]) -> Action:
        x, y = make(np.ones((4, 4), np.float32)), make(np.ones((4, 4), np.float32))

        def add() -> None:
            for _ in range(CALLS):
                x + y

        return add

    bench.compare(
        "Adding two 4x4 tensors",
        {"PyTorch": adding(torch.tensor), "NumPy": adding(np.array), "modfs": adding(rt.tensor)},
        at_most={"PyTorch": 1.5},
        calls=CALLS,
    )


def _training_step(bench: Bench) -> None:
    random = np.random.default_rng(0)
    rows = random.standard_normal((BATCH, WIDTHS[0]), np.float32)
    labels = random.integers(WIDTHS[-1], size=BATCH)
    layers = [
        (random.standard_normal((m, n), np.float32) * (2 / m) ** 0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise(WIDTHS)
    ]
    variables = [(rt.Variable(w), rt.Variable(b)) for w, b in layers]
    steps = {
        "NumPy": partial(_numpy_step, layers, rows, labels),
        "modfs": partial(_runtime_step, variables, rt.tensor(rows), rt.tensor(labels)),
    }
    for _ in range(3):
        np.testing.assert_allclose(steps["modfs"](), steps["NumPy"](), rtol=1e-4)
    bench.compare(
        f"A training step of an MLP, three 1,024-wide layers, batches of {BATCH}",
        steps,
        at_most={"NumPy": 1.2},
        rounds=30,
    )


def _numpy_step(layers: list[Any], rows: Any, labels: Any) -> float:
    inputs = [rows]
    for w, b in layers[:-1]:
        inputs.append(np.maximum(inputs[-1] @ w + b, 0))
    logits = inputs[-1] @ layers[-1][0] + layers[-1][1]
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    picked = np.arange(BATCH), labels
    grad = np.exp(logits)
    grad[picked] -= 1
    grad /= BATCH
    for (w, b), x in zip(layers[::-1], inputs[::-1], strict=True):
        w_grad, b_grad = x.T @ grad, grad.sum(0)
        if x is not rows:
            grad = (grad @ w.T) * (x > 0)
        w -= RATE * w_grad
        b -= RATE * b_grad
    return float(-logits[picked].mean())


def _runtime_step(layers: list[Any], x: Any, labels: Any) -> float:
    with rt.Tape() as tape:
        for w, b in layers[:-1]:
            x = rt.relu(x @ w + b)
        loss = rt.mean(rt.cross_entropy(x @ layers[-1][0] + layers[-1][1], labels))
    variables = list(itertools.chain(*layers))
    for variable, grad in zip(variables, tape.gradient(loss, variables), strict=True):
        variable.assign_sub(rt.move(RATE * rt.move(grad)))  # The tape still holds the old value.
    return float(loss)


def _chain(bench: Bench) -> None:
    source = np.linspace(0, 1, CHAIN_BYTES // 4, dtype=np.float32)
    tensor = rt.from_dlpack(source)

    def plain() -> Any:
        x = source * 2
        for _ in range(2):
            x = x + 1
            x = np.sqrt(x)
            x = x * 3
        return x

    def forwarded() -> Any:
        x = tensor * 2
        for _ in range(2):
            x = rt.move(x) + 1
            x = rt.sqrt(rt.move(x))
            x = rt.move(x) * 3
        return x.numpy()

    if not np.array_equal(plain(), forwarded()):
        raise RuntimeError("the forwarded chain does not give NumPy's result")
    title = f"Seven element-wise ops on {CHAIN_BYTES // MIB} MiB"
    bench.compare(
        title,
        {"NumPy": plain, "modfs": forwarded},
        at_most={"NumPy": 1},
        rounds=8,
        set_up=partial(warm_memory, 2 * CHAIN_BYTES),
    )
    theirs, ours = _peak(plain) / CHAIN_BYTES, _peak(forwarded) / CHAIN_BYTES
    finding = f"{ours:.2f} buffers at the peak, to NumPy's {theirs:.2f}; target one"
    bench.judge(title, finding, ours < 1.01)


def _peak(action: Action) -> int:
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
