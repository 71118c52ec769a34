import copy
import functools
import json
import operator
import pathlib

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, Unimplemented
from tests.checkpoint.support import (
    INDEX,
    LFS_POINTER,
    assert_same,
    flip,
    random_array,
    rewrite_index,
    shards,
)

STATE = {"first": random_array(6), "step": 7, "second": random_array(24, "uint8")}


@pytest.mark.parametrize("state", [STATE, {"step": 7}], ids=["tensors", "no tensors"])
@pytest.mark.parametrize("call", [checkpoint.load, checkpoint.verify])
def test_a_changed_byte_anywhere_is_data_loss(memory_root, small_shards, call, state):
    checkpoint.save(memory_root, state)
    for uri in [f"{memory_root}/{INDEX}", *shards(memory_root)]:
        for position in range(modfs.stat(uri).size):
            for mask in 0x01, 0x20, 0xFF:
                flip(uri, position, mask)
                with pytest.raises(DataLoss) as caught:
                    call(memory_root)
                assert caught.value.uri == uri
                flip(uri, position, mask)
    assert checkpoint.verify(memory_root).unchecked is None


def test_a_file_cut_anywhere_or_made_longer_is_data_loss(memory_root, small_shards):
    checkpoint.save(memory_root, STATE)
    for uri in [f"{memory_root}/{INDEX}", *shards(memory_root)]:
        data = modfs.read_bytes(uri)
        for damaged in [*(data[:size] for size in range(len(data))), data + b"\n"]:
            modfs.write_bytes(uri, damaged)
            with pytest.raises(DataLoss) as caught:
                checkpoint.load(memory_root)
            assert caught.value.uri == uri
        modfs.write_bytes(uri, data)


@pytest.mark.parametrize("position", [-1, -2_500_000, -4_999_999])
def test_damage_in_any_chunk_names_the_file_and_the_tensor(root, position):
    checkpoint.save(root, {"small": np.ones(3), "big": random_array(5_000_000, "uint8")})
    (shard,) = shards(root)
    flip(shard, position)
    convert = functools.partial(checkpoint.convert, dst=f"{root}/copy")
    for call in checkpoint.load, checkpoint.verify, convert:
        with pytest.raises(DataLoss, match="'big'") as caught:
            call(root)
        assert caught.value.uri == shard
    assert modfs.glob(f"{root}/copy/*") == []


def test_a_mapped_load_is_verified_too(file_root):
    checkpoint.save(file_root, STATE)
    flip(*shards(file_root), -1)
    with pytest.raises(DataLoss, match="'second'"):
        checkpoint.load(file_root, mmap=True)


def test_a_missing_shard_or_a_pointer_in_its_place_is_data_loss(root):
    checkpoint.save(root, STATE)
    (shard,) = shards(root)
    modfs.write_bytes(shard, LFS_POINTER)
    with pytest.raises(DataLoss, match="Git LFS pointer"):
        checkpoint.load(root)
    modfs.remove(shard)
    with pytest.raises(DataLoss, match="missing") as caught:
        checkpoint.load(root)
    assert caught.value.uri == shard


def test_what_still_parses_can_be_salvaged(memory_root):
    checkpoint.save(memory_root, STATE)
    (shard,) = shards(memory_root)
    flip(f"{memory_root}/{INDEX}", 25)
    flip(shard, -1)
    salvaged = checkpoint.load(memory_root, verify=False)
    assert np.flatnonzero(salvaged["second"] != STATE["second"]).tolist() == [23]

    modfs.write_bytes(shard, modfs.read_bytes(shard)[:-1])
    with pytest.raises(DataLoss, match="first tensor lost is 'second'"):
        checkpoint.load(memory_root, verify=False)
    assert list(checkpoint.inspect(memory_root, verify=False).tensors) == ["first", "second"]
    assert_same(checkpoint.load(memory_root, keys="first", verify=False), {"first": STATE["first"]})


def test_a_newer_format_is_refused_by_name_and_never_overwritten(memory_root):
    checkpoint.save(memory_root, STATE)
    rewrite_index(memory_root, lambda document: document["modfs"].update(format=3))
    with pytest.raises(Unimplemented, match="format 3"):
        checkpoint.load(memory_root)
    with pytest.raises(Unimplemented, match="format 3"):
        checkpoint.save(memory_root, STATE)


def test_an_index_stripped_of_its_checksums_is_not_taken_for_another_tools(memory_root):
    checkpoint.save(memory_root, STATE)
    document = json.loads(modfs.read_bytes(f"{memory_root}/{INDEX}"))
    del document["modfs"]
    modfs.write_bytes(f"{memory_root}/{INDEX}", json.dumps(document).encode())
    with pytest.raises(DataLoss, match="checksum"):
        checkpoint.load(memory_root)


def test_sizes_are_checked_against_the_files_before_memory_is_taken(memory_root, monkeypatch):
    def inflate(document):
        document["modfs"]["types"][0][2] = [1 << 36]
        (shard,) = document["modfs"]["shards"]
        shard.update(size=shard["header_size"] + (1 << 36), checksums="0" * 16 * (1 << 16))

    checkpoint.save(memory_root, np.ones(1, np.uint8))
    rewrite_index(memory_root, inflate)
    monkeypatch.delattr("modfs.checkpoint.loading.calls.allocate")
    with pytest.raises(DataLoss, match="cut short"):
        checkpoint.load(memory_root)


def paths(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from paths(node[key], (*path, key))


def test_a_malformed_index_with_a_good_checksum_loads_or_is_a_named_error(memory_root):
    checkpoint.save(memory_root, STATE | {"x": [b"b", 2**70, np.int8(1), float("nan")]})
    uri = f"{memory_root}/{INDEX}"
    original = modfs.read_bytes(uri)
    refused = set()
    for *parents, key in list(paths(json.loads(original)))[3:]:
        for junk in None, -1, 1 << 70, 1.5, "../x", [], [[]], {}, {"a": {}}, True:

            def edit(document, parents=parents, key=key, junk=junk):
                functools.reduce(operator.getitem, parents, document)[key] = copy.deepcopy(junk)

            rewrite_index(memory_root, edit)
            try:
                checkpoint.load(memory_root)
            except (DataLoss, Unimplemented):
                refused.add((key, str(junk)))
            modfs.write_bytes(uri, original)
    assert {("name", "../x"), ("size", "-1"), ("pieces", "[]"), ("tree", "[[]]")} <= refused


def test_a_checkpoint_of_format_1_opens_for_ever():
    loaded = checkpoint.load(pathlib.Path(__file__).parents[1] / "data/format-1")
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert loaded["tied"] is loaded["weight"]
    assert_same(
        loaded,
        {
            "weight": weight,
            "tied": weight,
            "nested": {0: np.array([1 + 2j]), "0": np.empty((0, 2), np.int8)},
            "values": (None, True, 3, 2**70, 0.5, float("inf"), "é", "\ud800", b"\0", np.int8(4)),
        },
    )


def test_a_checkpoint_of_format_1_from_three_ranks_opens_for_ever():
    directory = pathlib.Path(__file__).parents[1] / "data/format-1-ranks"
    assert_same(
        checkpoint.load(directory, framework="numpy"),
        {
            "a": np.arange(20, dtype=np.float32).reshape(5, 4),
            "columns": np.arange(8, dtype=np.int32).reshape(2, 4),
            "replicated": np.arange(3, dtype=np.uint8),
            "own": [{"seed": n, "noise": np.full(n + 1, n, np.int32)} for n in range(3)],
            "step": 7,
        },
    )
