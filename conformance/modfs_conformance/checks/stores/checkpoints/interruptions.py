"""A checkpoint save, interrupted at each of its steps in turn."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

import numpy as np
import pytest

from modfs import Capability, Error, checkpoint
from modfs.errors import DataLoss, NotFound
from modfs_conformance import faults
from modfs_conformance.checks.stores._content import has
from modfs_conformance.checks.stores._killing import import_plugin_for, is_killed
from modfs_conformance.children import elsewhere
from modfs_conformance.declare import needs

pytestmark = pytest.mark.modfs_safety

_FAILURES: dict[str, dict[str, Any]] = {
    "refused": {},
    "reply-lost": {"after": True},
    "cut-off": {"after": True, "forever": True},
}


def _state(step: int) -> dict[str, Any]:
    return {"step": step, "weights": np.full(1000, step), "bias": np.full(3, -step)}


def _saved_step(uri: str) -> int:
    """Load a checkpoint, require that it is one whole state, and say which."""
    state = checkpoint.load(uri)
    step: int = state["step"]
    np.testing.assert_equal(state, _state(step))
    return step


def _try_save(uri: str, step: int, fault: faults.Fail) -> tuple[bool, faults.Call | None]:
    """Return whether the save reported success, and the call that the fault hit, if any."""
    with faults.inject(uri, fault) as calls, warnings.catch_warnings(action="ignore"):
        try:
            checkpoint.save(uri, _state(step))
            saved = True
        except Error:
            if len(calls) < fault.at:
                raise
            saved = False
    return saved, calls[fault.at - 1] if len(calls) >= fault.at else None


@needs(Capability.ATOMIC_REPLACE)
@pytest.mark.parametrize("failure", _FAILURES)
def test_overwrite_that_fails_at_any_step_leaves_old_or_new(root: str, failure: str) -> None:
    """Wherever an overwrite fails, the old checkpoint or the new one loads, whole."""
    checkpoint.save(root, _state(0))
    old = 0
    for step in itertools.count(1):
        saved, hit = _try_save(root, step, faults.Fail(at=step, **_FAILURES[failure]))
        found = _saved_step(root)
        assert found in ([step] if saved else [old, step]), f"after a fault at {hit}"
        old = found
        if hit is None:
            break


def test_first_save_that_is_cut_off_at_any_step_leaves_all_or_nothing(root: str) -> None:
    """Wherever a first save stops, it loads whole or not at all."""
    unfinished = (NotFound,) if has(root, Capability.ATOMIC_REPLACE) else (NotFound, DataLoss)
    for step in itertools.count(1):
        uri = f"{root}/{step}"
        saved, hit = _try_save(uri, step, faults.Fail(at=step, after=True, forever=True))
        try:
            assert _saved_step(uri) == step
        except unfinished:
            assert not saved, f"the save succeeded despite a fault at {hit}, and does not load"
        if hit is None:
            break


@needs(Capability.ATOMIC_REPLACE | Capability.CROSS_PROCESS)
def test_overwrite_that_is_killed_at_any_step_leaves_old_or_new(root: str) -> None:
    """Wherever `kill -9` ends an overwrite, the old checkpoint or the new one loads, whole."""
    steps = elsewhere(_kill_at_each_step, root, has(root, Capability.FORK_SAFE))
    found = [_saved_step(f"{root}/{n + 1}") for n in range(steps)]
    assert found == sorted(found), "a later kill undid a commit"
    assert (found[0], found[-1]) == (0, 1)


def _kill_at_each_step(root: str, is_fork_safe: bool) -> int:
    """Overwrite `root/<n>` and die after call n, for each n until one save gets to its end.

    This process never uses the scheme itself, so any plugin can be used in its forks.
    """
    if is_fork_safe:
        import_plugin_for(root)

    def overwrite() -> None:
        checkpoint.save(f"{root}/{step}", _state(0))
        with faults.inject(root, faults.Die(at=step, after=True)):
            checkpoint.save(f"{root}/{step}", _state(1))

    step = 1
    while is_killed(overwrite, f"the save to be killed at call {step}"):
        step += 1
    return step
