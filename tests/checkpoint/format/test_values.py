import dataclasses
import enum
import json
import re
import sys
import tracemalloc
from argparse import Namespace
from collections import deque
from datetime import date, datetime, timedelta, timezone, tzinfo
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from upath import UPath

import modfs
from modfs import checkpoint
from modfs.checkpoint import PerRank
from modfs.checkpoint.frameworks import flatten
from modfs.errors import DataLoss, InvalidArgument
from tests.checkpoint.format.ordinary import FIXTURE, VALUES
from tests.checkpoint.support import INDEX, assert_same, flip, rewrite_index, round_trip, shards

Mode = enum.Enum("Mode", {"TRAIN": "train", "ONE": 1, "PAIR": (1, 2), "ODD": object()})
Access = enum.Flag("Access", "READ WRITE")


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    mode: Mode
    more: object = None


class Seasonal(tzinfo):
    def utcoffset(self, when):
        return when and timedelta(hours=when.month > 3)


class Eastern(tzinfo):
    def utcoffset(self, when):
        return timedelta(hours=2)

    def tzname(self, when):
        return "EET"


def set_tree(root, node):
    checkpoint.save(root, [1j, np.ones(1)])
    rewrite_index(root, lambda document: document["modfs"].update(tree=node))


@pytest.mark.parametrize("name", VALUES)
def test_an_ordinary_value_comes_back_as_itself_in_format_2(memory_root, name):
    for state in VALUES[name], {"a": [(VALUES[name],)]}:
        assert_same(round_trip(memory_root, state), state)
        assert checkpoint.inspect(memory_root).format == "modfs 2"


def test_the_fixture_of_format_2_loads_and_is_what_a_save_writes(memory_root):
    assert_same(checkpoint.load(FIXTURE), VALUES)
    checkpoint.save(memory_root, VALUES)
    then, now = (json.loads(modfs.read_bytes(f"{at}/{INDEX}")) for at in (FIXTURE, memory_root))
    assert now["modfs"]["tree"] == then["modfs"]["tree"]
    assert list(now["weight_map"]) == list(then["weight_map"])


def test_dataclasses_and_enums_save_as_plain_values_in_format_1(memory_root):
    state = {Mode.TRAIN: Config(Mode.PAIR, [Access.READ | Access.WRITE, np.ones(1)]), Mode.ONE: 0}
    expected = {"train": {"mode": (1, 2), "more": [3, np.ones(1)]}, 1: 0}
    assert_same(round_trip(memory_root, state), expected)
    summary = checkpoint.inspect(memory_root)
    assert (summary.format, list(summary.tensors)) == ("modfs 1", ["train/more/1"])


def test_a_class_registered_with_jax_saves_as_its_children(memory_root):
    @dataclasses.dataclass
    class Layer:
        weight: int
        static: int

    class Options(SimpleNamespace):
        pass

    jax.tree_util.register_dataclass(Layer, ["weight"], ["static"])
    jax.tree_util.register_pytree_node(Options, lambda it: ([it.a], None), lambda *_: None)
    assert_same(round_trip(memory_root, [Layer(1, 2), Options(a=3)]), [{"weight": 1}, {0: 3}])


def test_a_fixed_zone_of_another_class_comes_back_as_a_timezone(memory_root):
    loaded = round_trip(memory_root, datetime(2024, 1, 1, tzinfo=Eastern()))
    assert_same(loaded, datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=2), "EET")))


def test_keys_reach_into_deques_namespaces_and_tuple_keys(memory_root):
    names = ["deque/1", "namespace/mean", "tuple_keys/('a', 1)"]
    assert list(checkpoint.inspect(FIXTURE).tensors) == names
    expected = {
        "set": VALUES["set"],
        "deque": {1: VALUES["deque"][1]},
        "namespace": Namespace(mean=VALUES["namespace"].mean),
        "tuple_keys": {("a", 1): np.zeros(1, "uint8")},
    }
    assert_same(checkpoint.load(FIXTURE, keys=[*names, "set"]), expected)


def test_format_2_is_converted_copied_and_managed_like_format_1(root):
    checkpoint.convert(FIXTURE, f"{root}/converted")
    modfs.copytree(f"{root}/converted", f"{root}/copied")
    assert_same(checkpoint.load(f"{root}/copied"), VALUES)
    checkpoint.convert(FIXTURE, f"{root}/part", keys="namespace/mean")
    assert checkpoint.inspect(f"{root}/part").format == "modfs 1"
    with checkpoint.Manager(f"{root}/run", keep_last=1) as manager:
        for step, state in enumerate([VALUES, {"a": 1}, VALUES]):
            manager.save(step, state)
    assert modfs.glob(f"{root}/run/step-*") == [f"{root}/run/step-2"]
    assert_same(checkpoint.Manager(f"{root}/run").load_latest()[1], VALUES)
    flip(shards(f"{root}/copied")[0], -1)
    with pytest.raises(DataLoss):
        checkpoint.verify(f"{root}/copied")


def test_a_set_is_stored_alike_however_strings_hash(tmp_path, run_python, monkeypatch):
    program = """
import numpy
from modfs.checkpoint.frameworks.flatten import flatten
words = frozenset("abcdefgh")
flat = flatten({(words,): numpy.ones(1), "set": {words, *words}})
print(flat.tree, flat.tensors[0].key)
"""
    outputs = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        outputs.add(run_python(program))
    assert len(outputs) == 1


def test_without_pytorch_its_values_convert_whole_and_load_as_names(memory_root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        checkpoint.convert(FIXTURE, memory_root)
        with pytest.warns(RuntimeWarning, match="loads as a string, since PyTorch is missing"):
            loaded = checkpoint.load(memory_root)
    assert (loaded["dtype"], loaded["device"]) == ("torch.bfloat16", "cuda:1")
    assert "torch.int8" in loaded["set"]
    assert_same(checkpoint.load(memory_root), VALUES)


def test_pytorch_is_imported_only_to_load_one_of_its_values(run_python):
    program = f"""
import sys
from modfs import checkpoint
checkpoint.inspect({str(FIXTURE)!r}), checkpoint.load({str(FIXTURE)!r}, keys="path")
print("torch" in sys.modules, checkpoint.load({str(FIXTURE)!r}, keys="device"))
"""
    assert run_python(program) == "False {'device': device(type='cuda', index=1)}\n"


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"torch_dtype": "load"}, "torch.load"),
        ({"torch_device": "abacus:0"}, "abacus:0"),
        ({"path": "C:/a", "class": "WindowsPath"}, PureWindowsPath("C:/a")),
        (
            {"datetime": "2024-01-01T00:00:00", "fold": 0, "offset": 10**6, "zone": "../this"},
            datetime(2024, 1, 1, tzinfo=timezone(timedelta(seconds=1))),
        ),
    ],
)
def test_what_this_system_lacks_loads_as_the_nearest_value_with_a_warning(root, node, expected):
    set_tree(root, node)
    with pytest.warns(RuntimeWarning, match="^this system|this PyTorch"):
        assert_same(checkpoint.load(root), expected)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({torch.ones(1)}, "an array cannot be in a key or a set"),
        ({(1, torch.ones(1)): 0}, "an array cannot be in a key or a set"),
        ({(object(),): 0}, "its key .*builtins.object"),
        ({Config(Mode.ONE)}, "holds, a list, a dict or a set"),
        ({(PerRank(1),): 0}, "a key holds a list"),
        ({Mode.ONE, 1}, "two members of a set are the same"),
        ({Mode.ONE: 0, 1: 0}, "two keys are the same"),
        (Mode.ODD, "builtins.object"),
        (Config, "builtins.type"),
        (datetime(2024, 1, 1, tzinfo=Seasonal()), "a Seasonal, is neither a fixed offset"),
        (type("Stamp", (datetime,), {"nanosecond": 1})(2024, 1, 1), "microseconds"),
        (UPath("memory://bucket/a"), "MemoryPath"),
    ],
)
def test_what_would_not_come_back_is_refused_with_its_place(memory_root, value, reason):
    with pytest.raises(InvalidArgument, match=re.escape("state['a']: ") + f".*{reason}"):
        checkpoint.save(memory_root, Namespace(a=value))
    assert modfs.listdir(memory_root) == []


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: deque([inner]),
        lambda inner: Namespace(a=inner),
        lambda inner: frozenset({inner}),
        lambda inner: {(): inner},
    ],
)
def test_the_deepest_nesting_that_saves_also_loads(memory_root, wrap):
    state = complex("inf")
    for _ in range(100):
        state = wrap(state)
    assert round_trip(memory_root, state) == state
    with pytest.raises(InvalidArgument, match="nested more than 100 deep"):
        checkpoint.save(memory_root, wrap(state))


@pytest.mark.parametrize(
    "state",
    [
        [Path("a" * 600)] * 2,
        [{"a" * 600: 0}] * 2,
        {("a" * 600, "b" * 600): 0},
        {"a" * 600: [np.ones(1), np.ones(1)]},
    ],
)
def test_long_paths_keys_and_names_count_towards_the_index(memory_root, monkeypatch, state):
    monkeypatch.setattr(flatten, "MAX_INDEX_SIZE", 1000)
    with pytest.raises(InvalidArgument, match="over the limit of 1000 bytes"):
        checkpoint.save(memory_root, state)


def test_a_long_key_is_not_spelt_for_values_or_ties_below_it():
    tied = np.ones(1)
    state = {"first": tied, "k" * 10**7: [[tied, 1, PerRank(2)]] * 10}
    tracemalloc.start()
    try:
        flatten.flatten(state)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


NOON = {"time": "12:00:00", "fold": 0}


@pytest.mark.parametrize(
    "node",
    [
        {"set": [[0]]},
        {"set": [{"list": []}]},
        {"frozenset": [1, 1]},
        {"deque": [1, 2], "maxlen": 1},
        {"deque": [], "maxlen": 2**64},
        {"deque": [], "maxlen": True},
        {"deque": []},
        {"namespace": [1], "keys": [1], "class": "Namespace"},
        {"namespace": [], "keys": ["a"], "class": "Namespace"},
        {"namespace": [], "keys": [], "class": "Popen"},
        {"dict": [1], "keys": [{"tuple": [[0]]}]},
        {"dict": [1], "keys": [{"tuple": [{"set": []}]}]},
        {"path": 1, "class": "PosixPath"},
        {"path": "a", "class": "os.system"},
        {"complex": [1.0]},
        {"complex": ["1", 1.0]},
        {"date": "2023-02-29"},
        {"datetime": "2024-01-01T00:00:00+01:00", "fold": 0},
        NOON | {"fold": 2**70},
        NOON | {"offset": 10**11},
        NOON | {"offset": 10**30},
        NOON | {"zone": None},
        {"timedelta": [10**9, 0, 0]},
        {"timedelta": [0.5, 0, 0]},
        {"torch_dtype": "nn.Module"},
        {"torch_device": "cuda:-1"},
    ],
    ids=json.dumps,
)
def test_a_malformed_node_is_data_loss(memory_root, node):
    set_tree(memory_root, node)
    with pytest.raises(DataLoss, match="malformed"):
        checkpoint.load(memory_root)


def test_an_index_of_format_1_may_not_hold_a_node_of_format_2(memory_root):
    checkpoint.save(memory_root, [date.min])
    rewrite_index(memory_root, lambda document: document["modfs"].update(format=1))
    with pytest.raises(DataLoss, match="that format 1 lacks"):
        checkpoint.load(memory_root)
