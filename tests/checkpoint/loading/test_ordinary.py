import dataclasses
import datetime
import enum
import functools
from argparse import Namespace
from collections import Counter, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest

from modfs.errors import InvalidArgument
from tests.checkpoint.support import restored


class Phase(enum.Enum):
    WARM = "warm"
    COOL = (1, 2)


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Progress:
    step: int
    phase: Phase
    weights: object = None

    def __post_init__(self):
        object.__setattr__(self, "step", self.step + 1)


@pytest.mark.parametrize(
    ("state", "target"),
    [
        (Phase.COOL, Phase.WARM),
        (Level.LOW | Level.HIGH, Level.LOW),
        (Progress(5, Phase.COOL), Progress(0, Phase.WARM)),
        ([Progress(5, Phase.COOL), Progress(6, Phase.WARM)], [Progress(0, Phase.WARM)]),
        ({Phase.WARM: 1, (Phase.COOL, 0): 2}, {Phase.WARM: 0, (Phase.COOL, 0): 0}),
        (Counter({Phase.COOL: 2}), Counter({Phase.WARM: 1})),
        ({Phase.COOL}, {Phase.WARM}),
        ({1, 2}, set()),
        (deque([1, 2], 3), deque(maxlen=3)),
        (Namespace(lr=0.1, phase=Phase.COOL), Namespace(lr=0, phase=Phase.WARM)),
        (Path("a/b"), Path()),
        (datetime.date(2020, 1, 2), datetime.date.min),
        (datetime.timedelta(3), datetime.timedelta()),
        (1 + 2j, 0),
    ],
    ids=repr,
)
def test_a_value_comes_back_in_the_targets_classes(memory_root, state, target):
    before = repr(target)
    assert repr(restored(memory_root, state, target)) == repr(state)
    assert repr(target) == before


def test_a_dataclass_has_its_arrays_filled_in_place(memory_root):
    target = Progress(0, Phase.WARM, np.zeros(2))
    assert restored(memory_root, Progress(1, Phase.WARM, np.ones(2)), target).step == 2
    assert target.weights.all()


def test_a_deque_of_arrays_may_grow(memory_root):
    result = restored(memory_root, deque([np.ones(1), np.zeros(1)]), deque(maxlen=5))
    assert (result.maxlen, [each.item() for each in result]) == (5, [1, 0])


@pytest.mark.parametrize(
    ("state", "target", "reason"),
    [
        ("hot", Phase.WARM, "'hot' is not a value of Phase"),
        ({"step": 1}, Progress(0, Phase.WARM), r"missing.*\['phase'\]"),
        (deque([1, 2]), deque(maxlen=1), "holds at most 1"),
        ("a/b", Path(), "saved as str"),
        ([1], set(), "saved as list"),
    ],
)
def test_a_value_that_the_targets_class_cannot_hold_is_a_mismatch(
    memory_root, state, target, reason
):
    with pytest.raises(InvalidArgument, match=reason):
        restored(memory_root, state, target)


@pytest.mark.parametrize("value", [Phase.COOL, Path("a"), {1}, datetime.date.max, 1j, b"b"])
def test_one_key_makes_a_plain_value_the_root(memory_root, value):
    assert restored(memory_root, {"a": value, "b": 0}, value, keys="a") == value


def test_a_copy_of_a_dataclass_forgets_what_it_had_cached(memory_root):
    @dataclasses.dataclass
    class Batch:
        size: int

        @functools.cached_property
        def tokens(self):
            return self.size * 10

    target = Batch(1)
    assert target.tokens == 10
    assert restored(memory_root, Batch(5), target).tokens == 50


Pair = namedtuple("Pair", "phase weights")


@pytest.mark.parametrize("make", [Pair, lambda phase, weights: Progress(0, phase, weights)])
def test_the_items_of_a_deque_that_grew_take_the_class_of_its_example(memory_root, make):
    saved = deque(make(Phase.COOL, np.full(2, n)) for n in (1, 2))
    example = make(Phase.WARM, np.zeros(2, int))
    assert repr(restored(memory_root, saved, deque([example]))) == repr(saved)
    assert not example.weights.any()


@pytest.mark.parametrize("cls", [set, list, Counter])
def test_enums_are_rebuilt_inside_tuples(memory_root, cls):
    saved = cls([(Phase.WARM, 1), (Phase.COOL, 2)])
    assert restored(memory_root, saved, cls([(Phase.WARM, 0)])) == saved


def test_a_set_of_several_types_keeps_its_enums(memory_root):
    assert restored(memory_root, {Phase.COOL, 1}, {Phase.COOL, 0}) == {Phase.COOL, 1}


def test_a_deque_takes_what_rename_leaves_of_one(memory_root):
    found = restored(memory_root, {"a": deque([1, 2, 3])}, {"a": deque([0])}, rename={"a/0": None})
    assert found == {"a": deque([2, 3])}


def test_an_item_unlike_the_example_comes_back_as_it_was_saved(memory_root):
    items = [None, (1, 2, 3), Pair(None, 1), Pair(Pair(1, 2), 1)]
    example = Pair(Pair(0, 0), 0)
    saved = [items, defaultdict(int, enumerate(items))]
    assert restored(memory_root, saved, [[example], defaultdict(int, {0: example})]) == saved
