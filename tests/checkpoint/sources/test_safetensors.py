"""Other tools' files, with the safetensors library as the judge in both directions."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import modfs
from modfs import checkpoint
from modfs.dtypes import CODES, DTYPES
from modfs.errors import DataLoss, InvalidArgument, NotFound, Unimplemented
from tests.checkpoint.support import INDEX, LFS_POINTER, assert_same, random_array, shards

STATE = {"a": random_array((3, 4)), "b": random_array(200, "int64")}
WEIGHT_MAP = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
INDEX_TEXT = json.dumps({"metadata": {}, "weight_map": WEIGHT_MAP}, indent=2)


def write_sharded(root):
    for key, name in WEIGHT_MAP.items():
        modfs.write_bytes(f"{root}/{name}", safetensors.numpy.save({key: STATE[key]}))
    modfs.write_bytes(f"{root}/{INDEX}", INDEX_TEXT.encode())


def describe(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


def every_dtype():
    data = torch.from_numpy(random_array((3, 16), "uint8"))
    state = {name: data.clone().view(getattr(torch, name)) for name in CODES}
    return state | {"bool": data > 99, "scalar": torch.tensor(2.0), 'é"\n': torch.empty(0, 3)}


def test_the_library_reads_every_shard(file_root, small_shards):
    state = every_dtype()
    checkpoint.save(file_root, state | {"complex128": np.array([1 + 2j])})
    weight_map = json.loads(modfs.read_bytes(f"{file_root}/{INDEX}"))["weight_map"]
    files = {os.path.basename(uri): safetensors.torch.load_file(uri) for uri in shards(file_root)}
    assert files[weight_map.pop("complex128")]["complex128"].tolist() == [[1.0, 2.0]]
    found = {key: describe(files[name][key]) for key, name in weight_map.items()}
    assert found == {key: describe(tensor) for key, tensor in state.items()}


def test_the_library_accepts_escaped_names(file_root):
    checkpoint.save(file_root, {key: np.ones(1) for key in ["__metadata__", "\ud800", "", 0, "0"]})
    assert len(safetensors.numpy.load_file(*shards(file_root))) == 5


def test_what_the_library_wrote_loads(root):
    state = every_dtype()
    modfs.write_bytes(f"{root}/w.safetensors", safetensors.torch.save(state, {"format": "pt"}))
    loaded = checkpoint.load(f"{root}/w.safetensors", framework="torch")
    assert {k: describe(t) for k, t in loaded.items()} == {k: describe(t) for k, t in state.items()}
    assert checkpoint.load(root)["bfloat16"].dtype == DTYPES["bfloat16"]


def test_a_sharded_directory_loads_and_verify_says_what_it_could_not_check(root):
    write_sharded(root)
    assert_same(checkpoint.load(root), STATE)
    assert_same(checkpoint.load(f"{root}/{INDEX}"), STATE)
    assert "no checksums" in checkpoint.verify(root).unchecked


def test_a_single_file_wins_over_a_stale_index_as_in_transformers(memory_root):
    write_sharded(memory_root)
    modfs.write_bytes(f"{memory_root}/model.safetensors", safetensors.numpy.save({"c": STATE["a"]}))
    assert list(checkpoint.load(memory_root)) == ["c"]


def test_a_cache_of_symbolic_links_loads(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    write_sharded(blobs)
    for number, name in enumerate(sorted(os.listdir(blobs))):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert_same(checkpoint.load(snapshot), STATE)
    (blobs / "0").unlink()
    with pytest.raises(DataLoss, match=r"00001-of-00002.*missing"):
        checkpoint.load(snapshot)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_loads(memory_root, encoding):
    write_sharded(memory_root)
    modfs.write_bytes(f"{memory_root}/{INDEX}", INDEX_TEXT.replace("\n", "\r\n").encode(encoding))
    assert_same(checkpoint.load(memory_root), STATE)


@pytest.mark.parametrize("call", [checkpoint.load, checkpoint.inspect, checkpoint.verify])
@pytest.mark.parametrize("name", [INDEX, WEIGHT_MAP["b"]])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: data[:-20], "partly downloaded"),
        (lambda data: data[:20], "partly downloaded"),
        (lambda data: data[:5], "partly downloaded"),
        (lambda data: b"", "empty"),
        (lambda data: bytes(len(data)), "blank"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "web page"),
    ],
)
def test_a_bad_download_is_called_what_it_is(memory_root, call, name, spoil, message):
    write_sharded(memory_root)
    uri = f"{memory_root}/{name}"
    modfs.write_bytes(uri, spoil(modfs.read_bytes(uri)))
    with pytest.raises(DataLoss, match=message) as caught:
        call(memory_root)
    assert caught.value.uri == uri


@pytest.mark.parametrize("name", ["../w.safetensors", "/w.safetensors", "", 7, ["a"]])
def test_shard_names_stay_inside_the_directory(tmp_path, name):
    safetensors.numpy.save_file(STATE, tmp_path / "w.safetensors")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(DataLoss, match="inside its directory"):
        checkpoint.load(tmp_path / "model")


def test_a_tensor_that_the_index_promises_must_be_there(memory_root):
    write_sharded(memory_root)
    modfs.copy(f"{memory_root}/{WEIGHT_MAP['a']}", f"{memory_root}/{WEIGHT_MAP['b']}")
    with pytest.raises(DataLoss, match="lacks 'b'"):
        checkpoint.load(memory_root)


def entry(shape, start, stop, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "error", "message"),
    [
        ({"a": entry([1 << 50], 0, 1 << 50)}, DataLoss, "cut short"),
        ({"a": entry([1 << 50], 0, 4)}, DataLoss, "its shape needs"),
        ({"a": entry([0, 1 << 62, 1 << 62], 0, 0)}, DataLoss, "too large"),
        ({"a": entry([-2, -2], 0, 4)}, DataLoss, "not a shape"),
        ({"a": entry([4], 0, 4), "b": entry([4], 0, 4)}, DataLoss, "overlaps"),
        ({"a": entry([2], 0, 2)}, DataLoss, "should have only"),
        ({"a": 1}, DataLoss, "malformed"),
        ({"a": entry([16], 0, 4, "F2")}, Unimplemented, "F2"),
        ({"a": entry([6], 0, 4, "F4")}, DataLoss, "its shape needs"),
        ({"a": entry([4], 0, 4, 7)}, DataLoss, "not a dtype"),
        ({"a": entry([4], 0, 6, "F2"), "b": entry([4], 6, 4, "F2")}, DataLoss, "overlaps"),
    ],
)
def test_a_header_is_checked_before_memory_is_taken(tmp_path, header, error, message):
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"1234")
    with pytest.raises(error, match=message):
        checkpoint.load(tmp_path)


def test_a_place_without_a_checkpoint_says_what_is_there(root):
    with pytest.raises(NotFound):
        checkpoint.load(f"{root}/missing")
    with pytest.raises(NotFound, match="no checkpoint"):
        checkpoint.load(root)
    modfs.write_bytes(f"{root}/notes.txt", b"Not a model at all.")
    with pytest.raises(InvalidArgument, match="not a checkpoint"):
        checkpoint.load(f"{root}/notes.txt")
    write_sharded(root)
    modfs.remove(f"{root}/{INDEX}")
    with pytest.raises(NotFound, match="partial download"):
        checkpoint.load(root)


def test_an_unknown_dtype_blocks_only_its_own_tensors(tmp_path):
    header = {"six": entry([4], 0, 3, "F6_E2M3"), "odd": entry([2, 1], 3, 4, "F4")}
    text = json.dumps(header | {"w": entry([2], 4, 6)}).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(range(6))
    assert len(safetensors.deserialize(data)) == 3
    (tmp_path / "model.safetensors").write_bytes(data)
    assert checkpoint.load(tmp_path, keys="w")["w"].tolist() == [4, 5]
    assert list(checkpoint.inspect(tmp_path).skipped) == ["six", "odd"]
    with pytest.warns(RuntimeWarning, match="skipped six .*F6_E2M3.*, odd"):
        assert list(checkpoint.load(tmp_path)) == ["w"]
    with pytest.raises(Unimplemented, match="F6_E2M3"):
        checkpoint.load(tmp_path, keys=["w", "six"])
