import pickle
import re

import numpy as np
import pytest
import torch

from modfs import checkpoint
from modfs.dtypes import DTYPES
from modfs.errors import InvalidArgument, NotFound
from tests.checkpoint.support import assert_same, restored

pytestmark = pytest.mark.filterwarnings("error")

ONE, TWO = np.ones(2), np.full(2, 2.0)


def blank(state):
    if isinstance(state, dict):
        return {key: blank(child) for key, child in state.items()}
    return [blank(child) for child in state] if isinstance(state, list) else state * 0


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("model", {"w": ONE, "b": [TWO, 3]}),
        ("model/b", [TWO, 3]),
        ("model/w", {"w": ONE}),
        ("model/w", ONE),
        (["model/w", "step"], {"model": {"w": ONE}, "step": 7}),
    ],
)
def test_one_key_is_the_root_and_several_keep_their_places(memory_root, keys, expected):
    state = {"model": {"w": ONE, "b": [TWO, 3]}, "step": 7, "other": ONE}
    assert_same(restored(memory_root, state, blank(expected), keys=keys), expected)


def test_an_unknown_key_is_not_found(memory_root):
    with pytest.raises(NotFound, match="nearest name is 'model'"):
        restored(memory_root, {"model": ONE}, None, keys="modle")


@pytest.mark.parametrize(
    ("state", "rename", "expected"),
    [
        ({"a.w": ONE, "b.w": TWO}, {"a.": "b.", "b.": "a."}, {"a.w": TWO, "b.w": ONE}),
        ({"h.1.w": ONE, "h.10.w": TWO}, {"h.1": "g"}, {"g.w": ONE, "h.10.w": TWO}),
        ({"a.w": ONE, "a.b.w": TWO}, {"a": "", "a.b": "c"}, {"w": ONE, "c.w": TWO}),
        ({"_orig_mod.a.w": ONE, "_orig_mod.b.w": TWO}, {"a": "c"}, {"c.w": ONE, "b.w": TWO}),
        ({"old_w": ONE}, {"old_": "new_"}, {"new_w": ONE}),
        ({"w": ONE}, {"": "net."}, {"net.w": ONE}),
        ({"w": ONE, "n": 1}, {"": "model/"}, {"model": {"w": ONE, "n": 1}}),
        ({"m": {"w": ONE}, "n": 1}, {"m/": ""}, {"w": ONE, "n": 1}),
        ({"m": [ONE, TWO]}, {"m": ""}, [ONE, TWO]),
        ({"a": {"x": ONE}, "b": {"y": TWO}}, {"a/x": "b/x"}, {"b": {"x": ONE, "y": TWO}}),
        ({"a": ONE, "b": TWO}, {"a": "l/1", "b": "l/0"}, {"l": [TWO, ONE]}),
        ({"l": [ONE, TWO]}, {"l/": "flat/"}, {"flat": [ONE, TWO]}),
        ({"l/a": ONE, "l/b": TWO}, {"l/a": "k/a"}, {"k/a": ONE, "l/b": TWO}),
        ({"w": ONE, "head": {"w": TWO}}, {"head": None}, {"w": ONE}),
        ({"a": {3: ONE}, "b": 1}, str.upper, {"A": {3: ONE}, "B": 1}),
        ({"a": ONE, "b": TWO}, lambda name: None if name == "a" else name, {"b": TWO}),
    ],
)
def test_rename_moves_entries_to_the_targets_names(memory_root, state, rename, expected):
    assert_same(restored(memory_root, state, blank(expected), rename=rename), expected)


def test_what_is_renamed_into_none_keeps_its_keys(memory_root):
    state = {"a": {1: {"x": ONE, "y": 2}, 2: (TWO,)}}
    result = restored(memory_root, state, None, rename={"a/1/y": None})
    assert_same(result, {"a": {1: {"x": ONE}, 2: (TWO,)}})


@pytest.mark.parametrize(
    ("rename", "reason"),
    [
        ({"a": "b"}, "both 'a' and 'b' at 'b'"),
        (lambda _: "x", "both 'a' and 'b' at 'x'"),
        ({"a": "c"}, "both 'a' and 'c' at 'c'"),
        ({"c/d": "a/d"}, "both 'a' and 'c' at 'a'"),
        (len, "not a name"),
        ({"a": 1}, "each prefix"),
        ("a", "mapping of prefixes"),
    ],
)
def test_a_rename_that_loses_an_entry_is_refused(memory_root, rename, reason):
    with pytest.raises(InvalidArgument, match=reason):
        restored(memory_root, {"a": 1, "b": 2, "c": {"d": 3}}, None, rename=rename, strict=False)


@pytest.mark.parametrize("wanted", ["float64", "bfloat16", "float8_e4m3fn", "uint8", "complex64"])
@pytest.mark.parametrize("saved", ["float32", "bfloat16", "float8_e5m2", "int64", "complex128"])
def test_cast_fills_an_array_of_another_dtype(memory_root, saved, wanted):
    target = np.zeros((2, 2), DTYPES[wanted]).T
    values = np.array([[0, 1], [2, 12]])
    assert restored(memory_root, values.astype(DTYPES[saved]), target, cast=True) is target
    assert target.tolist() == values.tolist()


def test_cast_rounds_floats_and_keeps_what_is_not_finite(memory_root):
    values = np.array([0.1, 1e-30, np.inf, np.nan])
    assert_same(restored(memory_root, values, np.zeros(4, "f2"), cast=True), values.astype("f2"))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e6, "float16"),
        (np.inf, "float8_e4m3fn"),
        (70_000, "float16"),
        (0.5, "int32"),
        (np.nan, "int64"),
        (2.0**63, "int64"),
        (-1, "uint64"),
        (300, "int8"),
        (8, "int4"),
        (2, "bool"),
        (1j, "float64"),
    ],
)
def test_cast_refuses_a_value_that_does_not_fit(memory_root, value, dtype):
    target = {"w": np.zeros(2, DTYPES[dtype])}
    with pytest.raises(InvalidArgument, match=f"'w' holds .* which {dtype} cannot hold"):
        restored(memory_root, {"w": np.array([1, value])}, target, cast=True)
    assert not target["w"].any()


def test_compare_lists_the_differences_and_reads_no_tensor(memory_root, reads):
    state = {"ok": np.ones(1 << 20), "old": 1, "shape": ONE, "type": ONE, "x": 1}
    checkpoint.save(memory_root, {"m": state})
    target = {"ok": np.zeros(1 << 20), "new": 2, "shape": np.zeros(3), "type": np.zeros(2, "f4")}
    found = checkpoint.compare(memory_root, {"m": target | {"x": object()}})
    assert found == (
        ("m/new",),
        ("m/old",),
        {"m/shape": ((2,), (3,))},
        {"m/type": ("float64", "float32")},
        {"m/x": "a object holds no state"},
    )
    assert not found.matches
    assert pickle.loads(pickle.dumps(found)) == found
    del target["shape"]
    rename = {"old": "new", "shape": None, "x": None}
    assert checkpoint.compare(memory_root, target, keys="m", rename=rename, cast=True).matches
    assert sum(reads) < 10_000
    assert not target["ok"].any()


@pytest.mark.parametrize(
    ("state", "expected", "advice"),
    [
        ({"net.w": ONE, "net.b": TWO}, {"w": ONE, "b": TWO}, {"net.": ""}),
        ({"w": ONE}, {"net.w": ONE}, {"": "net."}),
        ({"state_dict": {"w": ONE}}, {"w": ONE}, {"state_dict/": ""}),
        ({"m": {"a.w": ONE}, "n": 0}, {"m": {"b.w": ONE}, "n": 0}, {"m/a.": "m/b."}),
        ({"old": {"w": ONE}, "n": 0}, {"new": {"w": ONE}, "n": 0}, {"old/": "new/"}),
    ],
)
def test_a_subtree_of_which_nothing_matched_gets_advice_that_works(
    memory_root, state, expected, advice
):
    hint = re.escape(f"rename={advice}")
    with pytest.warns(RuntimeWarning, match=f"(?s)nothing matched.*{hint}"):
        restored(memory_root, state, blank(expected), strict=False)
    with pytest.raises(InvalidArgument, match=hint):
        checkpoint.restore(memory_root, blank(expected))
    assert_same(checkpoint.restore(memory_root, blank(expected), rename=advice), expected)


def test_without_strict_only_a_lone_missing_entry_passes_in_silence(memory_root):
    restored(memory_root, {"l": [ONE, TWO]}, {"l": blank([ONE, TWO]), "new": ONE}, strict=False)
    with pytest.warns(RuntimeWarning, match=r"extra in the checkpoint: state\['l'\]\[1\]"):
        checkpoint.restore(memory_root, {"l": blank([ONE])}, strict=False)
    with pytest.warns(RuntimeWarning, match=r"nothing matched: state\['ema'\]"):
        checkpoint.restore(memory_root, {"l": None, "ema": {"w": ONE}}, strict=False)


@pytest.mark.parametrize("keys", [3, [3], b"a"])
def test_keys_that_are_not_names_are_refused(memory_root, keys):
    checkpoint.save(memory_root, {"a": 1})
    with pytest.raises(InvalidArgument, match="keys are names"):
        checkpoint.restore(memory_root, {"a": 0}, keys=keys)
    with pytest.raises(InvalidArgument, match="keys are names"):
        checkpoint.load(memory_root, keys=keys)


@pytest.mark.filterwarnings("error")
def test_what_is_skipped_outside_the_keys_goes_unmentioned(tmp_path):
    torch.save({"model": {"w": torch.ones(2)}, "function": print}, tmp_path / "a.pt")
    target = {"w": torch.zeros(2)}
    assert checkpoint.compare(tmp_path / "a.pt", target, keys="model").matches
    assert checkpoint.restore(tmp_path / "a.pt", target, keys="model")["w"].all()
