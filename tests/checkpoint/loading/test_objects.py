"""An object gets what its own load_state_dict would take."""

import random
import threading

import numpy as np
import pytest

from modfs import checkpoint
from modfs.errors import InvalidArgument
from tests.checkpoint.support import assert_same, restored


class Assigns:
    def __init__(self, value):
        self.value, self.loads = value, 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value, self.loads = state["value"], self.loads + 1


class Copies(Assigns):
    def load_state_dict(self, state):
        random.seed(0)
        self.value[...] = state["value"]


class Locks(Assigns):
    def __init__(self, value):
        super().__init__(value)
        self.lock = threading.Lock()

    def load_state_dict(self, state):
        with self.lock:
            super().load_state_dict(state)


class Migrates(Assigns):
    def load_state_dict(self, state):
        self.value = state["value"] if "value" in state else state["old"]


class Absorbs:
    def __init__(self, **values):
        vars(self).update(values)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    ("cls", "saved", "fresh"),
    [
        (Assigns, {"epoch1": 0.3}, {}),
        (Assigns, {"b": 1, "c": 2}, {"a": 0, "c": 0}),
        (Assigns, [np.ones(2), np.ones(3)], []),
        (Assigns, [np.ones(2)], [np.zeros(2), np.zeros(2)]),
        (Assigns, np.ones((5, 2)), np.zeros((0, 2))),
        (Assigns, np.ones(3, "f4"), np.zeros(2)),
        (Assigns, np.ones(3), 0.0),
        (Locks, np.ones((5, 2)), np.zeros((1, 2))),
    ],
)
def test_state_that_has_grown_is_loaded_once(memory_root, cls, saved, fresh):
    checkpoint.save(memory_root, cls(saved))
    target = cls(fresh)
    assert checkpoint.compare(memory_root, target).matches
    assert target.value is fresh
    checkpoint.restore(memory_root, target)
    assert_same(target.value, saved)
    assert target.loads == 1


def test_an_object_that_knows_an_old_name_gets_it(memory_root):
    assert restored(memory_root, {"old": 5}, Migrates(0)).value == 5


def test_an_object_may_gain_entries(memory_root):
    assert vars(restored(memory_root, Absorbs(a=1, b=2), Absorbs(a=0))) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("saved", "target", "reason"),
    [
        ({"value": np.ones(3)}, Copies(np.zeros(2)), "reshaped"),
        ({"value": np.ones(1)}, Copies(np.zeros(2)), "reshaped"),
        ({"value": np.ones(2, "f4")}, Copies(np.zeros(2)), "retyped"),
        ({"value": 1, "more": 2}, Assigns(0), "extra"),
        ({"other": 1}, Assigns(0), "missing"),
        ({"other": 1}, Absorbs(value=0), "missing"),
    ],
)
def test_what_it_would_refuse_or_lose_is_found_before_any_change(
    memory_root, saved, target, reason
):
    first, generator = np.zeros(2), random.getstate()
    with pytest.raises(InvalidArgument, match=f"does not match:\n  {reason}"):
        restored(memory_root, [np.ones(2), saved], [first, target])
    assert not first.any()
    assert not np.any(target.value)
    assert random.getstate() == generator


def test_without_strict_an_object_keeps_what_the_checkpoint_lacks(memory_root):
    class Tracker:
        step, best = 0, 5

        def state_dict(self):
            return {"step": self.step, "best": self.best}

        def load_state_dict(self, state):
            self.step, self.best = state["step"], state.get("best", 0)

    checkpoint.save(memory_root, {"step": 3})
    tracker = checkpoint.restore(memory_root, Tracker(), strict=False)
    assert (tracker.step, tracker.best) == (3, 5)
    assert checkpoint.restore(memory_root, Tracker()).best == 0
