"""Exported folders, with the safetensors library as the judge."""

import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import modfs
from modfs import checkpoint
from modfs.errors import AlreadyExists, DataLoss, FailedPrecondition, InvalidArgument, NotFound
from modfs.files.location import GuardedWriter, Location
from tests.checkpoint.support import INDEX, assert_same, flip, random_array, shards

MODEL = {name: random_array(25, seed=seed) for seed, name in enumerate(["a.w", "b.w", "c.w"])}
CONFIG = {"model_type": "gpt2", "dtype": "float32", "text_config": {"torch_dtype": "float32"}}


@pytest.fixture
def src(tmp_path):
    checkpoint.save(tmp_path / "src", MODEL)
    (tmp_path / "src/config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "src"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_model_is_found_only_where_there_is_no_doubt(src, out):
    checkpoint.save(src, {"state": {"model": MODEL}, "step": 3})
    checkpoint.export(src, out)
    assert_same(checkpoint.load(out), MODEL)
    checkpoint.save(src, {"model": MODEL, "ema": {"w": np.ones(1)}})
    with pytest.raises(InvalidArgument, match="with keys: model, ema"):
        checkpoint.export(src, out)
    with pytest.warns(RuntimeWarning, match="joined with dots"):
        checkpoint.export(src, out, keys=["ema", "model/a.w"])
    assert set(checkpoint.load(out)) == {"model.a.w", "ema.w"}


def test_shards_are_named_and_indexed_as_transformers_does(src, root):
    checkpoint.export(src, root, max_shard_size=200)
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert json.loads(modfs.read_bytes(f"{root}/{INDEX}")) == {
        "metadata": {"total_size": 300},
        "weight_map": {"a.w": first, "b.w": first, "c.w": second},
    }
    assert_same(safetensors.numpy.load(modfs.read_bytes(f"{root}/{second}")), {"c.w": MODEL["c.w"]})
    checkpoint.export(src, root)
    assert sorted(modfs.listdir(root)) == ["config.json", "model.safetensors"]


def test_only_floating_tensors_are_cast_and_the_config_follows(src, out):
    kept = [torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn]
    state = {str(dtype): torch.ones(3).to(dtype) for dtype in kept}
    floats = {
        "big": torch.randn(700_001),
        "empty": torch.ones(0),
        "far": torch.tensor(1e9).double(),
    }
    checkpoint.save(src, state | floats)
    with pytest.warns(RuntimeWarning, match="became infinite: far$"):
        checkpoint.export(src, out, dtype="float16")
    found = safetensors.torch.load_file(out / "model.safetensors")
    assert [found[name].dtype for name in state] == kept
    assert all(torch.equal(found[name], tensor.half()) for name, tensor in floats.items())
    config = json.loads((out / "config.json").read_text())
    assert config == CONFIG | {"dtype": "float16", "text_config": {"torch_dtype": "float16"}}


def test_the_config_and_tokenizer_come_from_beside_the_source_or_as_named(tmp_path, src, out):
    for name in ["tokenizer.json", "merges.txt", "training_args.bin", "train.py", "._vocab.json"]:
        (src / name).write_text("beside")
    (tmp_path / "base").mkdir()
    for name in ["base/tokenizer.json", "base/spiece.model", "base/model.safetensors", "LICENSE"]:
        (tmp_path / name).write_text("named")
    checkpoint.export(src, out, files=[tmp_path / "base", tmp_path / "LICENSE"])
    assert {file.name: file.read_text() for file in out.iterdir() if file.stem != "model"} == {
        "config.json": json.dumps(CONFIG),
        "merges.txt": "beside",
        **dict.fromkeys(["tokenizer.json", "spiece.model", "LICENSE"], "named"),
    }


def test_a_runs_own_settings_are_not_taken_for_the_models_config(tmp_path, src, out):
    (src / "config.json").unlink()
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    with pytest.warns(RuntimeWarning, match="needs a config"):
        checkpoint.export(src, out)
    assert os.listdir(out) == ["model.safetensors"]


@pytest.mark.parametrize("old_size", [None, 100, 1000])
@pytest.mark.parametrize("size", [100, 1000])
def test_at_every_moment_the_folder_is_one_whole_model_or_none(
    src, out, monkeypatch, old_size, size
):
    if old_size:
        checkpoint.export(src, out, max_shard_size=old_size)
    new = {name: np.zeros_like(array) for name, array in MODEL.items()}
    checkpoint.save(src, new)
    (src / "vocab.txt").write_text("new")
    seen = []

    def look():
        try:
            state = checkpoint.load(out)
        except NotFound:
            return
        is_new = (out / "vocab.txt").exists()
        assert_same(state, new if is_new else MODEL)
        seen.append(is_new)

    for cls, name in [(GuardedWriter, "commit"), (Location, "change")]:
        step = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *a, step=step, **k: (step(*a, **k), look())[0])
    monkeypatch.setattr("modfs.checkpoint.exporting.calls.threads_for", lambda location: 1)
    checkpoint.export(src, out, max_shard_size=size)
    assert seen[-1]
    assert (False in seen) == bool(old_size)


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_damaged_source_changes_nothing(tmp_path, src, out, dtype):
    checkpoint.export(src, out, max_shard_size=100)
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    flip(*shards(src), -1)
    for folder in (out, tmp_path / "fresh"):
        with pytest.raises(DataLoss):
            checkpoint.export(src, folder, dtype=dtype, max_shard_size=100)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    assert not os.listdir(tmp_path / "fresh")


def test_an_export_replaces_neither_a_checkpoint_nor_its_source(src, out):
    checkpoint.export(src, out, max_shard_size=100)
    for origin, folder in [(out, src), (out, out), (out / INDEX, out)]:
        with pytest.raises(FailedPrecondition, match="another directory"):
            checkpoint.export(origin, folder)
    with pytest.raises(AlreadyExists):
        checkpoint.export(src, out, overwrite=False)


def test_a_lone_shard_is_not_exported(tmp_path, src, out):
    checkpoint.export(src, out, max_shard_size=100)
    with pytest.warns(RuntimeWarning), pytest.raises(InvalidArgument, match="one shard"):
        checkpoint.export(shards(out)[0], tmp_path / "again")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": "int8"}, InvalidArgument),
        ({"max_shard_size": "big"}, InvalidArgument),
        ({"max_shard_size": 0}, InvalidArgument),
        ({"keys": []}, InvalidArgument),
        ({"keys": "net."}, NotFound),
        ({"files": "no-such-file.json"}, NotFound),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(src, out, options, error):
    with pytest.raises(error):
        checkpoint.export(src, out, **options)
    assert not out.exists()


def test_a_tensor_is_cast_without_being_held_whole(src, out):
    checkpoint.save(src, {"w": np.broadcast_to(np.float32(1), 16 << 20)})
    tracemalloc.start()
    try:
        checkpoint.export(src, out, dtype="bfloat16")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    assert checkpoint.inspect(out).nbytes == 32 << 20


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_is_written_as_transformers_reads_it(src, out, encoding):
    (src / "config.json").write_text(json.dumps(CONFIG), encoding)
    checkpoint.export(src, out)
    assert json.loads((out / "config.json").read_text("utf-8")) == CONFIG


def test_a_config_that_is_not_json_is_reported(src, out):
    (src / "config.json").write_text('{"dtype": "float32",}')
    with pytest.warns(RuntimeWarning, match=r"config\.json is not a JSON object"):
        checkpoint.export(src, out, dtype="float64")


def test_lightnings_prefix_is_suggested(src, out):
    state = {f"net.{name}": array for name, array in MODEL.items()}
    checkpoint.save(src, {"state_dict": state, "pytorch-lightning_version": "2.5.0"})
    with pytest.warns(RuntimeWarning, match=r"keys='state_dict/net\.'"):
        checkpoint.export(src, out, keys="state_dict")
    checkpoint.export(src, out, keys="state_dict/net.")
    assert_same(checkpoint.load(out), MODEL)


def test_a_model_that_peft_still_wraps_is_reported(src, out):
    checkpoint.save(src, {"base_model.model.a.base_layer.weight": MODEL["a.w"]})
    with pytest.warns(RuntimeWarning, match="merge_and_unload"):
        checkpoint.export(src, out)


@pytest.mark.parametrize("call", [checkpoint.convert, checkpoint.export])
def test_a_number_is_refused_as_keys(src, out, call):
    with pytest.raises(InvalidArgument, match="keys are"):
        call(src, out, keys=3)
