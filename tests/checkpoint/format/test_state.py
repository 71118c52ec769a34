import collections
import enum
import gc
import random
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import modfs
from modfs import checkpoint
from modfs.dtypes import RUNTIME_DTYPES
from modfs.errors import InvalidArgument, Unimplemented
from tests.checkpoint.support import assert_same, random_array, rewrite_index, round_trip


def test_every_dtype_comes_back_bit_for_bit(root, small_shards):
    shapes = [(), (0,), (3, 0, 2), (3, 5)]
    state = {
        name: [random_array(shape, dt) for shape in shapes] for name, dt in RUNTIME_DTYPES.items()
    }
    state["scalars"] = [random_array((), dtype)[()] for dtype in RUNTIME_DTYPES.values()]
    assert_same(round_trip(root, state), state)


def test_large_and_small_arrays_come_back_writable(root):
    sizes = [5, 17_000_001, 70_000, 1 << 20, 9, (1 << 20) + 1, 5_000_000, 12_000_000]
    state = [random_array(size, "uint8", seed=size) for size in sizes]
    loaded = round_trip(root, state)
    assert_same(loaded, state)
    assert all(array.flags.writeable for array in loaded)


def test_plain_values_keep_their_types(root):
    state = {
        "numbers": [0, -1, 2**53 + 1, -(7**9000), 0.1, -0.0, 1.0, float("nan"), -float("inf")],
        "others": (None, True, False, "", "é\0", "\ud83d\ude00", b"", b"\xff\0"),
        "empty": [{}, [], ()],
        0: "an int key",
        "0": "a str key",
        7**9000: np.ones(1),
    }
    assert_same(round_trip(root, state), state)


TEXT = st.text(st.characters(exclude_categories=[]), max_size=3)
KEYS = st.sampled_from(["a", "a/a", "a~1", "0", 0, "", "__metadata__"]) | st.integers() | TEXT
ARRAYS = hnp.arrays(st.sampled_from(["u1", "f2", "i8"]), hnp.array_shapes(min_dims=0, min_side=0))
TREES = st.recursive(
    ARRAYS | st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary(),
    lambda tree: st.lists(tree) | st.tuples(tree, tree) | st.dictionaries(KEYS, tree),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None)
@given(TREES)
def test_any_tree_comes_back(state):
    assert_same(round_trip("memory://any-tree/checkpoint", state), state)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, 1::2],
        lambda a: a[3, 4, ::2],
        lambda a: np.broadcast_to(a[0, 0], (900, 401)),
        lambda a: a.astype(">i4"),
        lambda a: a[0, 0].astype(">i4"),
    ],
)
def test_strided_and_big_endian_arrays_come_back_equal(memory_root, view):
    array = view(random_array((7, 301, 401), "int32"))
    assert_same(round_trip(memory_root, array), np.ascontiguousarray(array, "=i4"))


def test_subclasses_load_as_the_plain_type(memory_root):
    point = collections.namedtuple("Point", "x y")
    color, level = enum.StrEnum("Color", "RED"), enum.IntEnum("Level", "LOW")
    state = [collections.Counter("aa"), point(1, 2), {color.RED: level.LOW}, np.str_("s")]
    assert_same(round_trip(memory_root, state), [{"a": 2}, (1, 2), {"red": 1}, "s"])


def test_random_states_give_the_same_numbers(memory_root):
    python, numpy = random.Random(1), np.random.default_rng(2)
    saved = round_trip(memory_root, [python.getstate(), numpy.bit_generator.state])
    expected = python.random(), numpy.random()
    python.setstate(saved[0])
    numpy.bit_generator.state = saved[1]
    assert (python.random(), numpy.random()) == expected


def test_tied_arrays_are_stored_once_under_the_first_name(root):
    square = random_array((4, 4))
    empty = np.empty(0)
    state = {"a": square, "b": square[:], "t": square.T, "e": empty, "f": empty}
    loaded = round_trip(root, state)
    assert loaded["a"] is loaded["b"]
    assert_same(loaded, state)
    tensors = checkpoint.inspect(root).tensors
    assert {name: t.tied for name, t in tensors.items()} == {"a": ("b",), "t": (), "e": (), "f": ()}


def test_only_names_that_collide_or_are_rejected_are_escaped(memory_root):
    keys = ["h.0.weight", "0", 0, "0~1", "__metadata__", "\ud800", "a/b"]
    state = {key: np.array([i]) for i, key in enumerate(keys)} | {"a": {"b": np.array([9])}}
    assert_same(round_trip(memory_root, state), state)
    assert list(checkpoint.inspect(memory_root).tensors) == [
        *["h.0.weight", "0", "0~2", "0~1", "__metadata__~1", "\\ud800~1", "a/b", "a/b~1"]
    ]
    assert_same(checkpoint.load(memory_root, keys="0~2"), {0: state[0]})


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (range(2), "builtins.range"),
        (object(), "builtins.object"),
        (len, "builtins.builtin_function"),
        ({1.5: 0}, "key 1.5"),
        (np.array(["a"]), "dtype <U1"),
        (np.array(["a"], np.dtypes.StringDType()), "dtype StringDType"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, [("x", "f4")]), "dtype"),
        (np.datetime64("2020"), "dtype datetime64"),
        (np.ma.masked_equal([1, 2], 1), "mask"),
    ],
)
def test_anything_else_is_refused_with_its_place_before_any_write(memory_root, value, reason):
    with pytest.raises(InvalidArgument, match=re.escape("state['a'][1]: ") + f".*{reason}"):
        checkpoint.save(f"{memory_root}/new", {"w": np.ones(3), "a": [0, value]})
    assert modfs.listdir(memory_root) == []


def test_a_tree_that_contains_itself_is_refused(memory_root):
    state = []
    state.append(state)
    with pytest.raises(InvalidArgument, match="contains itself"):
        checkpoint.save(memory_root, state)


def test_the_deepest_tree_that_saves_also_loads(memory_root):
    state = 2**70
    for _ in range(100):
        state = {"a": state}
    assert round_trip(memory_root, state) == state
    with pytest.raises(InvalidArgument, match="nested"):
        checkpoint.save(memory_root, [state])


def test_a_kind_that_the_file_names_is_never_imported(memory_root):
    checkpoint.save(memory_root, np.ones(2))
    rewrite_index(memory_root, lambda d: d["modfs"].update(types=[["this", "float64", [2]]]))
    with pytest.raises(Unimplemented, match="'this' is no installed kind"):
        checkpoint.load(memory_root)
    assert "this" not in sys.modules
    assert_same(checkpoint.load(memory_root, framework="numpy"), np.ones(2))


def test_an_installed_kind_of_array_comes_back_as_itself(tmp_path, run_python):
    (tmp_path / "boxed-1.dist-info").mkdir()
    (tmp_path / "boxed-1.dist-info/METADATA").write_text("Name: boxed\nVersion: 1\n")
    (tmp_path / "boxed-1.dist-info/entry_points.txt").write_text(
        "[modfs.array_kinds]\nboxed = boxed:Kind\n"
    )
    (tmp_path / "boxed.py").write_text("""
from modfs.checkpoint import ArrayKind

class Boxed:
    def __init__(self, array): self.array = array

class Kind(ArrayKind):
    name = "boxed"
    def owns(self, cls): return cls is Boxed
    def describe(self, box): return box.array.dtype.name, box.array.shape
    def to_numpy(self, box): return box.array
    def from_numpy(self, array, device): return Boxed(array)
""")
    program = """
import boxed, numpy
from modfs import checkpoint
checkpoint.save("saved", [boxed.Boxed(numpy.arange(3))])
print(checkpoint.load("saved")[0].array)
"""
    assert run_python(program, cwd=tmp_path) == "[0 1 2]\n"


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_save_leaves_the_garbage_collector_as_it_was(memory_root, is_enabled):
    gc.enable() if is_enabled else gc.disable()
    try:
        checkpoint.save(memory_root, {"w": np.ones(2)})
        with pytest.raises(InvalidArgument):
            checkpoint.save(memory_root, object())
        assert gc.isenabled() is is_enabled
    finally:
        gc.enable()
