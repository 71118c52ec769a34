import copy
import random
import tracemalloc
from collections import Counter, namedtuple

import numpy as np
import pytest

from modfs import checkpoint
from modfs.checkpoint.loading import batches
from modfs.errors import DataLoss, InvalidArgument
from tests.checkpoint.support import assert_same, flip, random_array, restored, shards

Point = namedtuple("Point", "x y")


def test_arrays_of_any_layout_are_filled_in_place(root):
    state = [random_array((3, 4), seed=seed) for seed in range(3)] + [np.array(2.0), np.ones(0)]
    layouts = [np.zeros((3, 4), "f4"), np.zeros((4, 3), "f4").T, np.zeros((3, 4), ">f4")]
    target = [*layouts, np.array(0.0), np.ones(0)]
    for result, live, saved in zip(restored(root, state, target), target, state, strict=True):
        assert result is live
        np.testing.assert_array_equal(live, saved)


def test_arrays_that_cannot_change_are_replaced(memory_root, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SIZE", 1)
    state = [np.arange(3.0) + n for n in range(3)]
    target = [np.frombuffer(bytes(24)), np.broadcast_to(0.0, 3), np.frombuffer(bytes(24))]
    assert_same(restored(memory_root, state, target), state)


def test_no_second_copy_is_made(file_root):
    checkpoint.save(file_root, [np.ones(1 << 17) for _ in range(32)])
    target = [np.zeros(1 << 17) for _ in range(32)]
    tracemalloc.start()
    checkpoint.restore(file_root, target)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20
    assert all(array.all() for array in target)


def test_containers_are_rebuilt_as_the_targets(memory_root):
    state = {"p": Point(1, 2.5), "c": Counter("aab"), "losses": [3.0, 2.0], 0: np.ones(2), "0": {}}
    target = {"p": Point(0, 0), "c": Counter("z"), "losses": [], 0: None, "0": {}}
    assert_same(restored(memory_root, state, target), state)


def mismatched():
    state = {"ok": np.ones(2), "extra": 1, "shape": np.ones(2), "type": np.ones(2), "text": "a"}
    target = {"ok": np.zeros(2), "new": 2, "shape": np.zeros(3), "type": np.zeros(2, "f4")}
    return state, target | {"text": 5}


def test_every_mismatch_is_in_one_error_and_nothing_changes(memory_root):
    state, target = mismatched()
    with pytest.raises(InvalidArgument) as caught:
        restored(memory_root, state, target)
    assert caught.value.message.splitlines()[1:] == [
        "  missing from the checkpoint: state['new']",
        "  extra in the checkpoint: state['extra']",
        "  reshaped: state['shape']: saved as float64[2], and the target is float64[3]",
        "  retyped: state['type']: saved as float64[2], and the target is float32[2]",
        "  retyped: state['text']: saved as str, and the target is int",
    ]
    assert_same(target, mismatched()[1])


def test_without_strict_what_does_not_fit_keeps_its_value(memory_root):
    with pytest.warns(RuntimeWarning, match="reshaped"):
        result = restored(memory_root, *mismatched(), strict=False)
    assert_same(result, mismatched()[1] | {"ok": np.ones(2)})


def test_entries_that_the_target_lacks_are_not_fetched(memory_root, reads):
    state = {"small": np.ones(8), "large": np.ones(1 << 20)}
    with pytest.warns(RuntimeWarning, match=r"extra in the checkpoint: state\['large'\]"):
        restored(memory_root, state, {"small": np.zeros(8)}, strict=False)
    assert sum(reads) < 10_000


def test_a_tie_in_the_target_cannot_take_two_values(memory_root):
    shared = np.zeros(2)
    with pytest.raises(InvalidArgument, match="shares memory"):
        restored(memory_root, [np.ones(2), np.full(2, 2.0)], [shared, shared])
    assert_same(restored(memory_root, [np.ones(2), np.ones(2)], [shared, shared]), [np.ones(2)] * 2)


def test_a_saved_tie_fills_arrays_that_are_apart(memory_root):
    state = [np.ones(2)] * 2
    assert_same(restored(memory_root, state, [np.zeros(2), np.zeros(2)]), state)


@pytest.mark.parametrize(("position", "is_overwritten"), [(-1, True), (10, False)])
def test_damage_says_whether_the_target_is_overwritten(memory_root, position, is_overwritten):
    checkpoint.save(memory_root, {"w": np.ones(1 << 16)})
    flip(shards(memory_root)[0], position)
    target = {"w": np.zeros(1 << 16)}
    with pytest.raises(DataLoss) as caught:
        checkpoint.restore(memory_root, target)
    assert ("partly overwritten" in str(caught.value)) == is_overwritten == target["w"].any()


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.RandomState,
        np.random.default_rng,
        lambda seed: np.random.Generator(np.random.Philox(seed)),
    ],
)
def test_a_restored_generator_gives_the_same_numbers(memory_root, make):
    def draw(generator):
        normal = getattr(generator, "gauss", None) or generator.normal
        return [normal(0, 1) for _ in range(3)]  # An odd count leaves one cached.

    original, other = make(1), make(2)
    draw(original)
    assert restored(memory_root, original, other) is other
    assert draw(other) == draw(original)


def test_global_generators_and_the_values_of_their_states_restore(memory_root):
    def draw():
        return random.random(), np.random.rand()

    checkpoint.save(memory_root, [random, np.random])
    expected = draw()
    checkpoint.restore(memory_root, [random, np.random])
    assert draw() == expected

    checkpoint.save(memory_root, [random.getstate(), np.random.get_state()])
    expected = draw()
    python, numpy = checkpoint.restore(memory_root, [random.getstate(), np.random.get_state()])
    random.setstate(python)
    np.random.set_state(numpy)
    assert draw() == expected


def test_another_algorithms_state_is_a_mismatch(memory_root):
    target = np.random.Generator(np.random.Philox(0))
    twin = copy.deepcopy(target)
    with pytest.raises(InvalidArgument, match=r"PCG64.*Philox"):
        restored(memory_root, np.random.default_rng(0), target)
    assert target.random() == twin.random()
