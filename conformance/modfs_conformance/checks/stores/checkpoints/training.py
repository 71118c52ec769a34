"""The tensor runtime, checkpointing to this store."""

from __future__ import annotations

import numpy as np
import pytest

from modfs import checkpoint
from modfs import runtime as rt

pytestmark = pytest.mark.modfs_safety

_X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
_LABELS = (_X[:, 0] > _X[:, 1]).astype(np.int64)


def _start() -> dict[str, rt.Variable]:
    return {name: rt.Variable(np.zeros((4, 2), np.float32)) for name in ("weights", "momentum")}


def _train(state: dict[str, rt.Variable], steps: int) -> dict[str, bytes]:
    for _ in range(steps):
        with rt.Tape() as tape:
            loss = rt.mean(rt.cross_entropy(rt.matmul(_X, state["weights"]), _LABELS))
        (gradient,) = tape.gradient(loss, [state["weights"]])
        state["weights"].assign_sub(
            0.1 * state["momentum"].assign(0.9 * state["momentum"] + gradient)
        )
    return {name: variable.numpy().tobytes() for name, variable in state.items()}


def test_training_continues_from_a_managers_checkpoint(root: str) -> None:
    """Training that is saved, restored and continued ends where an unbroken run does."""
    state, resumed = _start(), _start()
    with checkpoint.Manager(root, keep_last=1) as manager:
        for step in (2, 4):
            _train(state, 2)
            manager.save_async(step, state)
        expected = _train(state, 3)
    with checkpoint.Manager(root, keep_last=1) as manager:
        assert manager.steps() == [4]
        manager.load_latest(into=resumed)
    assert _train(resumed, 3) == expected


def test_graph_saves_and_restores_its_variables(root: str) -> None:
    """A graph's save and restore ops bring its variables back, bit for bit."""
    state = _start()
    with rt.Graph() as graph:
        save, restore = rt.save(root, state), rt.restore(root, state)
    session = rt.Session(graph)
    saved = _train(state, 2)
    session.run(save)
    assert _train(state, 1) != saved
    session.run(restore)
    assert _train(state, 0) == saved
