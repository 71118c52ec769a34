import copy
import functools
import json
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import modfs
from modfs import checkpoint
from modfs.checkpoint.format import selection
from modfs.checkpoint.loading import calls
from modfs.cli import checkpoint as commands
from modfs.errors import InvalidArgument, NotFound

PLACES = 2000
ROOM = 12 << 20  # The names of the places below take 100 MB or more.
KEYS = {
    "long": ["k" * 50_000],
    "slashes": ["k/" * 25_000],
    "deep": ["k" * 600] * 90,
}


def below(keys, value):
    return functools.reduce(lambda inner, key: {key: inner}, reversed(keys), value)


def in_little_memory(call, *args, **kwargs):
    tracemalloc.start()
    try:
        return call(*args, **kwargs)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < ROOM


@pytest.fixture(params=KEYS)
def keys(request):
    return KEYS[request.param]


@pytest.fixture
def tied(memory_root, keys):
    checkpoint.save(memory_root, below(keys, [np.ones(1)] * PLACES) | {"x": 1})
    return memory_root


def test_inspect_does_not_hold_a_key_once_for_each_tie(tied, keys):
    name = "/".join(keys)
    (info,) = in_little_memory(checkpoint.inspect, tied).tensors.values()
    assert (info.name, len(info.tied)) == (f"{name}/0", PLACES - 1)
    assert (info.tied[0], info.tied[-1]) == (f"{name}/1", f"{name}/{PLACES - 1}")


def test_keys_do_not_hold_a_key_once_for_each_place(tied, keys):
    assert in_little_memory(checkpoint.load, tied, keys="x") == {"x": 1}
    part = in_little_memory(checkpoint.load, tied, keys="/".join([*keys, "7"]))
    assert part == below(keys, {7: np.ones(1)})
    with pytest.raises(NotFound, match="has no 'xx'; the nearest name is 'x'"):
        in_little_memory(checkpoint.load, tied, keys="xx")


def test_restoring_and_converting_spell_no_name_of_a_tie(tied, keys, tmp_path):
    state = in_little_memory(checkpoint.restore, tied, None)
    assert len(functools.reduce(dict.get, keys, state)) == PLACES
    in_little_memory(checkpoint.convert, tied, tmp_path, keys="/".join(keys))
    assert checkpoint.load(tmp_path) == [np.ones(1)] * PLACES


def test_a_rank_takes_its_values_without_spelling_a_name(monkeypatch, keys):
    monkeypatch.setattr(selection.Place, "__str__", lambda _: pytest.fail("a name was spelt"))
    kept = selection.select_rank(below(keys, [selection.RankValues([3, 4])]), 1, 2, "")
    assert functools.reduce(dict.get, keys, kept)[0].value == 4


def test_convert_names_a_few_of_the_values_that_it_leaves_out(memory_root, keys, tmp_path):
    checkpoint.save(memory_root, below(keys, [0] * PLACES) | {"x": np.ones(1)})
    with pytest.warns(RuntimeWarning, match="/4, and 1,995 more"):
        in_little_memory(checkpoint.convert, memory_root, tmp_path / "x.safetensors")


@pytest.mark.parametrize("destination", ["directory", "one.safetensors"])
def test_convert_refuses_names_past_a_limit_before_it_spells_them(tmp_path, destination):
    arrays, key = [np.ones(1) for _ in range(PLACES)], "k" * 600_000
    checkpoint.save(tmp_path / "source", {"first": arrays, key: arrays, "x": 1})
    with pytest.raises(InvalidArgument, match=r"names would take 12\d{8} bytes, over the limit"):
        in_little_memory(
            checkpoint.convert, tmp_path / "source", tmp_path / destination, keys=[key, "x"]
        )
    assert modfs.listdir(tmp_path) == ["source"]


def test_the_names_in_a_torch_save_file_are_held_once(tmp_path):
    torch.save({"k" * 50_000: [torch.ones(1) for _ in range(120)]}, tmp_path / "small.pt")
    checkpoint.inspect(tmp_path / "small.pt")  # Its imports are not to be counted.
    assert len(in_little_memory(checkpoint.inspect, tmp_path / "small.pt").tensors) == 120


@pytest.mark.parametrize("as_json", [False, True])
def test_the_inspect_command_prints_every_tie_without_holding_them(tied, as_json, monkeypatch):
    sizes = []
    monkeypatch.setattr(commands.click, "echo", lambda text, nl=True: sizes.append(len(text)))
    in_little_memory(commands.inspect.callback, tied, as_json)
    assert sum(sizes) > 50_000 * PLACES


def test_one_long_name_does_not_pad_every_row_of_the_table(memory_root, capsys):
    checkpoint.save(memory_root, {"k" * 50_000: np.ones(1), "x": list(np.ones((100, 1)))})
    commands.inspect.callback(memory_root, False)
    assert 50_000 < len(capsys.readouterr().out) < 100_000


def test_ties_that_are_spelt_late_behave_as_the_tuple(memory_root, monkeypatch, capsys):
    array = np.ones(1)
    checkpoint.save(memory_root, {"a": [array] * 3, 5: {"": array}, "alone": np.ones(2)})

    def printed():
        for as_json in False, True:
            commands.inspect.callback(memory_root, as_json)
        return capsys.readouterr().out

    plain, text = checkpoint.inspect(memory_root), printed()
    names = plain.tensors["a/0"].tied
    assert type(names) is tuple
    assert json.dumps(names) == '["a/1", "a/2", "5/"]'
    monkeypatch.setattr(calls, "MAX_SPELT_TIES", -sys.maxsize)
    summary = checkpoint.inspect(memory_root)
    late = summary.tensors["a/0"].tied
    assert type(late) is not tuple
    assert (summary, plain, printed()) == (plain, summary, text)
    assert late not in (names[:2], names[::-1], list(names))
    assert (late[1:], late[::-1], hash(late)) == (names[1:], names[::-1], hash(names))
    assert (late + names, names + late, late + late) == (names * 2,) * 3
    assert ("a/2" in late, late.index("5/"), late.count("a")) == (True, 2, 0)
    for copied in pickle.loads(pickle.dumps(late)), copy.deepcopy(late):
        assert (type(copied), copied) == (tuple, names)
