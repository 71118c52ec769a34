"""PyTorch's distributed checkpoint, as `torch.distributed.checkpoint.save` writes it."""

import argparse
import collections
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, InvalidArgument, NotFound, Unimplemented
from tests.checkpoint.ranks.launch import launch, mesh, world
from tests.checkpoint.sources.torch_support import assert_equal, bytes_read, misread
from tests.checkpoint.support import flip

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

GRID = torch.arange(35.0).reshape(7, 5)
LARGE = torch.arange(1_500_000, dtype=torch.int32).reshape(1000, 1500)
MODEL = {
    "rows.weight": GRID,
    "columns.weight": GRID.bfloat16(),
    "both": GRID + 1,
    "fewer than ranks": torch.arange(2),
    "replicated": GRID + 2,
    "large": LARGE,
    "scalar": torch.tensor(3.0),
    "empty": torch.empty(0, 3),
}
REST = {"step": 7, "layers": [{"w": GRID + 3}, GRID + 4], "pair": (GRID + 5, 1), "betas": [0.9, 1]}


def save_and_restore_on_ranks(rank, directory):
    line, square = mesh(), mesh(2, 2)
    layouts = {
        "rows.weight": (line, [Shard(0)]),
        "columns.weight": (line, [Shard(1)]),
        "both": (square, [Shard(0), Shard(1)]),
        "fewer than ranks": (line, [Shard(0)]),
        "replicated": (square, [Replicate(), Shard(0)]),
        "large": (line, [Shard(1)]),
    }
    model = MODEL | {name: distribute_tensor(MODEL[name], *how) for name, how in layouts.items()}
    dcp.save({"model": model, **REST, "ranks": {str(rank): rank}}, checkpoint_id=directory)
    dcp.save(
        {"model": model, "rank": rank}, checkpoint_id=directory / "apart", use_collectives=False
    )
    target = {name: distribute_tensor(MODEL[name] * 0, line, [Shard(0)]) for name in layouts}
    checkpoint.restore(directory, {"model": target}, strict=False, group=world())
    return all(torch.equal(value.full_tensor(), MODEL[name]) for name, value in target.items())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    return directory, launch(4, save_and_restore_on_ranks, directory)


@pytest.fixture
def sharded(run, tmp_path):
    return shutil.copytree(run[0], tmp_path / "sharded", ignore=shutil.ignore_patterns("apart"))


EVERYTHING = {"model": MODEL, **REST, "ranks": {str(rank): rank for rank in range(4)}}


def test_uneven_shards_load_verify_and_convert_on_any_scheme(sharded, root):
    modfs.copytree(sharded, f"{root}/theirs")
    checkpoint.convert(f"{root}/theirs", f"{root}/ours")
    for name in "theirs", "theirs/.metadata", "ours":
        assert_equal(checkpoint.load(f"{root}/{name}"), EVERYTHING)
    assert checkpoint.verify(f"{root}/theirs").tensors == len(MODEL) + 3
    summary = checkpoint.inspect(f"{root}/theirs")
    assert (summary.format, len(summary.shards)) == ("torch.distributed.checkpoint", 4)
    assert summary.tensors["model/both"].shape == GRID.shape


def test_ranks_restore_into_another_sharding(run):
    assert run[1] == [True] * 4


def test_a_lone_shard_is_never_the_whole(sharded):
    assert_equal(checkpoint.load(sharded / "__1_0.distcp"), EVERYTHING)
    (sharded / ".metadata").unlink()
    for uri in sharded, sharded / "__1_0.distcp":
        with pytest.raises(NotFound, match=r"\.metadata is missing"):
            checkpoint.load(uri)


def test_a_missing_or_short_shard_is_data_loss(sharded):
    victim = sharded / "__2_0.distcp"
    victim.write_bytes(victim.read_bytes()[:-1])
    with pytest.raises(DataLoss, match=r"__2_0.*cut short"):
        checkpoint.inspect(sharded)
    victim.unlink()
    with pytest.raises(DataLoss, match=r"__2_0.*missing"):
        checkpoint.load(sharded)


def test_a_changed_chunk_names_its_tensor_once_it_is_read_again(sharded, monkeypatch):
    with misread(monkeypatch, 500_000):
        assert_equal(checkpoint.load(sharded), EVERYTHING)
    flip(sharded / "__3_0.distcp", 500_000)
    with pytest.raises(DataLoss, match=r"__3_0.*'model/large' fails its checksum"):
        checkpoint.verify(sharded)
    assert_equal(checkpoint.load(sharded, keys="layers"), {"layers": REST["layers"]})


def test_metadata_that_swaps_in_another_ranks_file_is_refused(sharded):
    index = sharded / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"__1_0", b"__0_0"))
    with pytest.raises(DataLoss, match="two chunks in one place"):
        checkpoint.load(sharded)


def test_keys_fetch_no_other_tensor_or_value(tmp_path, monkeypatch):
    dcp.save(
        {"w": GRID, "large": LARGE, "pair": (GRID, LARGE + 1), "blob": b"x" * 100_000, "n": 1},
        checkpoint_id=tmp_path / "a",
    )
    with bytes_read(monkeypatch) as sizes:
        assert_equal(checkpoint.load(tmp_path / "a", keys="pair/0"), {"pair": {0: GRID}})
        assert_equal(checkpoint.load(tmp_path / "a", keys=["w", "n"]), {"w": GRID, "n": 1})
        checkpoint.convert(tmp_path / "a", tmp_path / "w.safetensors", keys="w")
    assert sum(sizes) < 50_000


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD])
def test_a_module_and_its_optimizer_restore(tmp_path, make):
    old, new = (
        {"model": (m := torch.nn.Linear(2, 2)), "optimizer": make(m.parameters())} for _ in "ab"
    )
    old["model"](torch.ones(2)).sum().backward()
    old["optimizer"].step()
    dcp.save(old, checkpoint_id=tmp_path)
    checkpoint.restore(tmp_path, new)
    assert_equal(new["model"].state_dict(), old["model"].state_dict())
    restored, expected = (each["optimizer"].state_dict() for each in (new, old))
    assert_equal(restored["state"], expected["state"])
    assert restored["param_groups"] == expected["param_groups"]


def test_values_are_rebuilt_or_skipped_by_name(tmp_path):
    plain = {"args": argparse.Namespace(lr=0.1), "best": np.float32(0.5), "none": None}
    dcp.save({**plain, "hooks": {"f": print, "name": "x"}}, checkpoint_id=tmp_path)
    with pytest.warns(RuntimeWarning, match="skipped hooks/f"):
        assert checkpoint.load(tmp_path) == {**plain, "hooks": {"name": "x"}}


def test_other_settings_of_the_writer_load(tmp_path):
    state = {"a.b": GRID, "c": GRID.T + 1, "n": {"x": 1}}
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, thread_count=2)
    dcp.save(state, storage_writer=writer, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    assert_equal(checkpoint.load(tmp_path), state)


WRITERS = {
    "safetensors": {"serialization_format": dcp.filesystem.SerializationFormat.SAFETENSORS},
    "zstandard": {"_extensions": [ZStandard()]},
}


@pytest.mark.parametrize("layout", WRITERS)
def test_each_layout_of_chunks_loads_and_converts(tmp_path, memory_root, layout):
    state = {"model": MODEL, **REST}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, **WRITERS[layout]))
    assert_equal(checkpoint.load(tmp_path), state)
    checkpoint.convert(tmp_path, memory_root)
    assert_equal(checkpoint.load(memory_root), state)
    assert ("values" in checkpoint.verify(tmp_path).unchecked) == (layout == "safetensors")


@pytest.mark.parametrize("layout", WRITERS)
def test_no_flipped_bit_in_another_layout_gives_a_raw_error(tmp_path, memory_root, layout):
    state = {"a": GRID, "b": GRID + 1, "pair": (GRID + 2, 7)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, **WRITERS[layout]))
    modfs.copytree(tmp_path, f"{memory_root}/a")
    data, rng, refused = (tmp_path / "__0_0.distcp").read_bytes(), random.Random(0), 0
    for at in rng.sample(range(len(data)), 100):
        changed = bytearray(data)
        changed[at] ^= 1 << rng.randrange(8)
        modfs.write_bytes(f"{memory_root}/a/__0_0.distcp", changed)
        try:
            loaded = checkpoint.load(f"{memory_root}/a")
        except (DataLoss, Unimplemented):
            refused += 1
        else:
            assert_equal(loaded["pair"], state["pair"])
            if layout == "zstandard":
                assert_equal(loaded, state)
    assert refused > 20


def test_one_rank_that_saved_without_collectives_is_the_checkpoint(tmp_path):
    dcp.save(REST, checkpoint_id=tmp_path, use_collectives=False)
    for uri in tmp_path, tmp_path / "__0_0.distcp":
        assert_equal(checkpoint.load(uri), REST)


def test_ranks_that_saved_without_collectives_each_have_a_state_with_whole_tensors(run, tmp_path):
    apart = shutil.copytree(run[0] / "apart", tmp_path / "apart")
    with pytest.raises(InvalidArgument, match=r"name one: __0\.metadata, __1"):
        checkpoint.load(apart)
    assert_equal(checkpoint.load(apart / "__2.metadata"), {"model": MODEL, "rank": 2})
    for rank in 1, 2, 3:
        (apart / f"__{rank}.metadata").unlink()
    with pytest.raises(NotFound, match=r"__1\.metadata"):
        checkpoint.load(apart)
    with pytest.raises(DataLoss, match="leave a part of it out"):
        checkpoint.load(apart / "__0.metadata")


def edit_metadata(directory, edit):
    metadata = pickle.loads((directory / ".metadata").read_bytes())
    edit(metadata)
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))


def test_an_unknown_extension_is_refused_by_name(sharded):
    def encrypt(metadata):
        for info in metadata.storage_data.values():
            info.transform_descriptors = ["stream.rot13/1"]

    edit_metadata(sharded, encrypt)
    with pytest.raises(Unimplemented, match="rot13"):
        checkpoint.load(sharded)


def test_neighbouring_small_entries_come_in_one_request(tmp_path, monkeypatch):
    state = {
        f"{kind}{n}": make(n) for n in range(30) for kind, make in (("t", torch.tensor), ("v", int))
    }
    dcp.save(state, checkpoint_id=tmp_path)
    with bytes_read(monkeypatch) as sizes:
        assert_equal(checkpoint.load(tmp_path), state)
    assert len(sizes) <= 3


def test_places_in_a_chain_of_maps_load(sharded):
    edit_metadata(
        sharded, lambda m: setattr(m, "planner_data", collections.ChainMap({}, m.planner_data))
    )
    assert_equal(checkpoint.load(sharded), EVERYTHING)


def test_the_metadata_runs_no_code(sharded):
    class Marker:
        def __reduce__(self):
            return modfs.makedirs, (str(sharded / "ran"),)

    edit_metadata(sharded, lambda metadata: setattr(metadata, "storage_meta", Marker()))
    assert_equal(checkpoint.load(sharded), EVERYTHING)
    assert not (sharded / "ran").exists()


EDITS = {
    "not a file inside": lambda m: vars(next(iter(m.storage_data.values()))).update(
        relative_path="../elsewhere"
    ),
    "leave a part of it out": lambda m: m.state_dict_metadata["model.both"].chunks.pop(),
    "is not what .metadata describes": lambda m: vars(
        m.state_dict_metadata["model.both"].properties
    ).update(dtype=torch.int32),
    "chunk of 'model/both'": lambda m: vars(m.state_dict_metadata["model.both"].properties).update(
        dtype=torch.bits8
    ),
    "two names": lambda m: m.planner_data.update(step=("stop",)),
}


@pytest.mark.parametrize("reason", EDITS)
def test_metadata_that_contradicts_itself_or_the_shards_is_refused(sharded, reason):
    edit_metadata(sharded, EDITS[reason])
    with pytest.raises(DataLoss, match=reason):
        checkpoint.load(sharded)


@pytest.mark.parametrize("victim", [".metadata", "__0_0.distcp"])
def test_no_flipped_bit_gives_wrong_values(tmp_path, memory_root, victim):
    state = {"model": {"a": GRID, "b": GRID + 1}, "more": [GRID + 2, {"step": 7}]}
    dcp.save(state, checkpoint_id=tmp_path)
    modfs.copytree(tmp_path, f"{memory_root}/a")
    data, rng, refused = (tmp_path / victim).read_bytes(), random.Random(0), 0
    for at in rng.sample(range(len(data)), 400):
        changed = bytearray(data)
        changed[at] ^= 1 << rng.randrange(8)
        modfs.write_bytes(f"{memory_root}/a/{victim}", changed)
        try:
            assert_equal(checkpoint.load(f"{memory_root}/a"), state)
        except (DataLoss, Unimplemented):
            refused += 1
    assert refused > 100
