import json

import numpy as np
import pytest
import safetensors.numpy

from modfs import checkpoint
from tests.checkpoint.support import LFS_POINTER, assert_same, flip, shards

STATE = {"weight": np.arange(6, dtype=np.float32).reshape(2, 3)}


def assert_fails_in_one_line(result, text):
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert text in line


@pytest.mark.parametrize("store", ["file_root", "gs_root"])
def test_convert_makes_a_checkpoint_that_verifies(request, store, tmp_path, run_modfs):
    root = request.getfixturevalue(store)
    safetensors.numpy.save_file(STATE, tmp_path / "w.safetensors")
    result = run_modfs("checkpoint", "convert", tmp_path / "w.safetensors", root)
    assert (result.returncode, result.stderr) == (0, "")
    assert "saved 1 tensor," in result.stdout
    assert_same(checkpoint.load(root), STATE)
    assert run_modfs("checkpoint", "verify", root).stdout.endswith("intact\n")


def test_inspect_lists_tensors_and_ties_with_control_characters_escaped(file_root, run_modfs):
    checkpoint.save(file_root, STATE | {"\x1b[2Jhead": STATE["weight"]})
    row, total = run_modfs("checkpoint", "inspect", file_root).stdout.splitlines()
    assert row.startswith("weight  float32  [2, 3]")
    assert row.endswith("[2Jhead")
    assert "\x1b" not in row
    assert total.endswith("in 1 shard; format: modfs 1")


def test_verify_names_the_damaged_tensor(file_root, run_modfs):
    checkpoint.save(file_root, STATE)
    flip(*shards(file_root), -1)
    assert_fails_in_one_line(run_modfs("checkpoint", "verify", file_root), "'weight'")


def test_verify_does_not_call_another_tools_file_intact(tmp_path, run_modfs):
    safetensors.numpy.save_file(STATE, tmp_path / "model.safetensors")
    output = run_modfs("checkpoint", "verify", tmp_path).stdout
    assert "not checked: the tensors' values" in output
    assert "intact" not in output


def test_converting_a_pointer_says_what_it_is_and_writes_nothing(tmp_path, run_modfs):
    (tmp_path / "model.safetensors").write_bytes(LFS_POINTER)
    result = run_modfs("checkpoint", "convert", tmp_path, tmp_path / "out")
    assert_fails_in_one_line(result, "Git LFS pointer")
    assert not (tmp_path / "out").exists()


def test_keys_export_a_model_that_inspect_describes_as_json(tmp_path, run_modfs):
    checkpoint.save(tmp_path / "run", {"model": STATE, "step": 1})
    out = tmp_path / "model.safetensors"
    result = run_modfs("checkpoint", "convert", tmp_path / "run", out, "--keys", "model")
    assert (result.returncode, result.stderr) == (0, "")
    summary = json.loads(run_modfs("checkpoint", "inspect", "--json", out).stdout)
    assert (summary["format"], summary["tensors"]["weight"]["shape"]) == ("safetensors", [2, 3])


def test_gc_deletes_only_when_it_is_no_dry_run(tmp_path, run_modfs):
    orphan = tmp_path / f"model-{'0' * 32}-00001-of-00001.safetensors"
    orphan.write_bytes(b"x")
    gc = "checkpoint", "gc", tmp_path, "--min-age"
    assert "would delete 1 file" in run_modfs(*gc, "0", "--dry-run").stdout
    assert "deleted 0 files" in run_modfs(*gc, "1h").stdout
    assert orphan.name in run_modfs(*gc, "0s").stdout
    assert not orphan.exists()


def test_inspect_cuts_long_metadata_short_except_in_json(tmp_path, run_modfs):
    file, tokens = tmp_path / "a.safetensors", "token " * 1000
    safetensors.numpy.save_file({"w": np.ones(1)}, file, {"tokens": tokens})
    table = run_modfs("checkpoint", "inspect", file).stdout
    assert len(table) < 2000
    assert "6000 characters" in table
    assert tokens in run_modfs("checkpoint", "inspect", "--json", file).stdout


def test_inspect_shows_metadata(tmp_path, run_modfs):
    safetensors.numpy.save_file(STATE, tmp_path / "w.safetensors", {"alpha": "32"})
    assert "metadata: alpha = 32\n" in run_modfs("checkpoint", "inspect", tmp_path).stdout
    described = json.loads(run_modfs("checkpoint", "inspect", "--json", tmp_path).stdout)
    assert described["metadata"] == {"alpha": "32"}


def test_export_writes_a_folder_with_the_named_config(tmp_path, run_modfs):
    checkpoint.save(tmp_path / "run", {"model": {"module.w": STATE["weight"]}, "ema": STATE})
    (config := tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    options = ["--keys", "model", "--dtype", "float64", "--files", config]
    result = run_modfs("checkpoint", "export", tmp_path / "run", tmp_path / "out", *options)
    assert (result.returncode, result.stderr) == (0, "")
    assert "exported 1 tensor," in result.stdout
    found = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert_same(found, {"w": STATE["weight"].astype("float64")})
    assert (tmp_path / "out/config.json").exists()
