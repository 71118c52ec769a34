import functools
import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy
import torch

import modfs
from modfs import checkpoint
from modfs.checkpoint.format import index, limits
from modfs.checkpoint.frameworks import flatten
from modfs.checkpoint.saving import shards as shard_writer
from modfs.errors import DataLoss, InvalidArgument
from tests.checkpoint.support import INDEX, assert_same, rewrite_index, round_trip


def tensors(count):
    return {f"t{number}": np.full(2, number) for number in range(count)}


def write_safetensors(uri, header):
    modfs.write_bytes(uri, len(header).to_bytes(8, "little") + header)


def test_the_manual_states_each_limit():
    manual = (pathlib.Path(__file__).parents[3] / "docs/checkpoints.md").read_text()
    assert f"| {limits.MAX_INDEX_SIZE >> 30} GiB |" in manual
    assert f"| {limits.MAX_HEADER_SIZE:,} bytes |" in manual
    assert f"| {limits.MAX_TENSORS:,} |" in manual
    assert f"| {limits.MAX_DEPTH} levels |" in manual
    assert f"{limits.MAX_SPELT_TIES:,} characters, plus {limits.MAX_SPELT_TIE} for each" in manual


def test_the_most_tensors_that_save_also_load_and_one_more_is_refused(memory_root, monkeypatch):
    for module in limits, flatten, index:
        monkeypatch.setattr(module, "MAX_TENSORS", 3)
    with pytest.raises(InvalidArgument, match=r"state\['t3'\].*tensors over the limit of 3"):
        checkpoint.save(memory_root, tensors(4))
    assert modfs.listdir(memory_root) == []
    state = tensors(3)
    state["tied"] = state["t0"]
    assert_same(round_trip(memory_root, state), state)


def test_an_index_that_lists_too_many_tensors_is_refused(memory_root):
    checkpoint.save(memory_root, tensors(1))
    too_many = [0] * (limits.MAX_TENSORS + 1)
    rewrite_index(memory_root, lambda document: document["modfs"].update(tensors=too_many))
    with pytest.raises(DataLoss, match="2000001 tensors, over the limit of 2000000"):
        checkpoint.load(memory_root)


def test_other_tools_files_may_not_hold_too_many_tensors(memory_root, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 3)
    modfs.write_bytes(f"{memory_root}/one.safetensors", safetensors.numpy.save(tensors(4)))
    weight_map = dict.fromkeys(tensors(4), "never-opened.safetensors")
    modfs.write_bytes(f"{memory_root}/{INDEX}", json.dumps({"weight_map": weight_map}).encode())
    for uri in memory_root, f"{memory_root}/one.safetensors":
        with pytest.raises(DataLoss, match="4 tensors, over the limit of 3"):
            checkpoint.load(uri)


def test_bulky_plain_values_are_refused_before_any_write(memory_root):
    with pytest.raises(InvalidArgument, match=r"state\['blob'\].*index over the limit"):
        checkpoint.save(memory_root, {"w": np.ones(2), "blob": bytes(limits.MAX_INDEX_SIZE)})
    assert modfs.listdir(memory_root) == []


@pytest.mark.parametrize(
    ("module", "limit"), [(index, "MAX_INDEX_SIZE"), (shard_writer, "MAX_HEADER_SIZE")]
)
def test_a_save_past_a_size_keeps_the_old_checkpoint(memory_root, monkeypatch, module, limit):
    checkpoint.save(memory_root, tensors(1))
    before = modfs.listdir(memory_root)
    monkeypatch.setattr(module, limit, 2000)
    with pytest.raises(InvalidArgument, match="over the limit of 2000"):
        checkpoint.save(memory_root, tensors(100))
    assert modfs.listdir(memory_root) == before
    assert_same(checkpoint.load(memory_root), tensors(1))


@pytest.mark.parametrize(
    ("name", "opening", "limit"),
    [
        (INDEX, b'{"modfs":', limits.MAX_INDEX_SIZE),
        (INDEX, b'{"weight_map":', limits.MAX_INDEX_SIZE),
        ("model.safetensors", (1 << 30).to_bytes(8, "little") + b'{"w":', limits.MAX_HEADER_SIZE),
    ],
    ids=["our index", "another tool's index", "header"],
)
def test_an_oversized_file_is_refused_unread(tmp_path, reads, name, opening, limit):
    with (tmp_path / name).open("wb") as file:
        file.write(opening)
        file.truncate(2 << 30)
    with pytest.raises(DataLoss, match=f"over the limit of {limit}"):
        checkpoint.load(tmp_path)
    assert sum(reads) <= 2 << 20


@pytest.mark.parametrize(
    "wrap",
    [
        lambda node: {"list": [node]},
        lambda node: {"dict": [None], "keys": [node]},
        lambda node: {"dict": [], "keys": [], "metadata": node},
    ],
    ids=["values", "keys", "metadata"],
)
def test_a_tree_nested_too_deep_is_refused(memory_root, wrap):
    node = None
    for _ in range(limits.MAX_DEPTH + 2):
        node = wrap(node)
    checkpoint.save(memory_root, None)
    rewrite_index(memory_root, lambda document: document["modfs"].update(tree=node))
    with pytest.raises(DataLoss, match="nested more than 100 deep"):
        checkpoint.load(memory_root)


def test_json_nested_too_deep_to_parse_is_refused(memory_root):
    text = b'{"a":' * 200_000 + b"0" + b"}" * 200_000
    write_safetensors(f"{memory_root}/one.safetensors", text)
    modfs.write_bytes(f"{memory_root}/{INDEX}", text)
    for uri in memory_root, f"{memory_root}/one.safetensors":
        with pytest.raises(DataLoss, match="nested too deep"):
            checkpoint.load(uri)


def nested(depth, copies):
    return functools.reduce(lambda inner, _: [inner] * copies, range(depth), None)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nested(limits.MAX_DEPTH + 1, copies=1), "nested more than 100 deep"),
        (lambda: nested(60, copies=2), "repeats values, over the limit of 1000000"),
        (lambda: {"w": torch.ones(1).expand(1 << 36)}, "'w' expands its storage, over the limit"),
    ],
    ids=["deep", "repeated", "expanded"],
)
def test_a_small_torch_save_file_cannot_unfold_without_bound(tmp_path, build, message):
    torch.save(build(), tmp_path / "small.pt")
    with pytest.raises(DataLoss, match=f"small.pt.*{message}"):
        checkpoint.inspect(tmp_path / "small.pt")


def test_a_torch_save_file_may_repeat_and_expand_in_moderation(tmp_path):
    state = {"lists": nested(5, copies=2), "w": torch.ones(1).expand(1000)}
    torch.save(state, tmp_path / "small.pt")
    loaded = checkpoint.load(tmp_path / "small.pt", framework="numpy")
    assert_same(loaded, state | {"w": np.ones(1000, np.float32)})


@pytest.mark.parametrize("double", [lambda x: [x, x], lambda x: {"": x, 0: x}])
@pytest.mark.parametrize("leaf", [0, np.ones(1)])
def test_a_state_that_doubles_at_each_level_is_refused_unexpanded(memory_root, double, leaf):
    with pytest.raises(InvalidArgument, match="index over the limit"):
        checkpoint.save(memory_root, functools.reduce(lambda x, _: double(x), range(60), leaf))


def test_a_large_value_that_is_repeated_loads_as_copies(memory_root):
    large = [np.ones(1), np.ones(0), "a" * 100_000]
    state = [large, large, large[::2], checkpoint.PerRank(large)]
    loaded = round_trip(memory_root, state + state[2:3] * 2)
    assert loaded[4] is not loaded[5]
    assert loaded[0][0] is loaded[5][0] is not loaded[3][0][0]
    assert_same(loaded[5], large[::2])
