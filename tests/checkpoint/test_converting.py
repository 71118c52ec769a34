import itertools
import json
import pickle

import pytest
import safetensors.numpy

import modfs
from modfs import checkpoint
from modfs.errors import AlreadyExists, DataLoss, FailedPrecondition, InvalidArgument, NotFound
from tests.checkpoint.support import INDEX, assert_same, flip, random_array, shards

MODEL = {"a": random_array((3, 4)), "b": random_array(3, "uint8")}
STATE = {"model": MODEL, "optimizer": {"moment": random_array(2, "float64")}, "step": 3}


def read_plain(uri):
    return dict(sorted(safetensors.numpy.load(modfs.read_bytes(uri)).items()))


def test_one_key_becomes_the_root(root):
    checkpoint.save(f"{root}/run", STATE)
    checkpoint.convert(f"{root}/run", f"{root}/new/model.safetensors", keys="model")
    checkpoint.convert(f"{root}/run", f"{root}/directory", keys=["model"])
    assert_same(read_plain(f"{root}/new/model.safetensors"), MODEL)
    assert_same(checkpoint.load(f"{root}/directory"), MODEL)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("model/a", {"a": MODEL["a"]}), (["model", "step"], {"model": MODEL, "step": 3})],
)
def test_a_leaf_or_several_keys_keep_their_names(tmp_path, keys, expected):
    checkpoint.save(tmp_path / "run", STATE)
    checkpoint.convert(tmp_path / "run", tmp_path / "out", keys=keys)
    assert_same(checkpoint.load(tmp_path / "out"), expected)


def test_a_plain_file_reports_ties_and_values(tmp_path):
    checkpoint.save(tmp_path, {"a": MODEL["a"], "b": MODEL["a"], "step": 3})
    with pytest.warns(RuntimeWarning) as caught:
        checkpoint.convert(tmp_path, tmp_path / "out.safetensors")
    assert [str(w.message).split(" were ")[1] for w in caught] == [
        "left out: step",
        "written as copies: b",
    ]
    assert_same(read_plain(tmp_path / "out.safetensors"), {"a": MODEL["a"], "b": MODEL["a"]})


def test_a_failed_export_keeps_the_old_file(root):
    src, dst = f"{root}/run", f"{root}/out.safetensors"
    checkpoint.save(src, STATE)
    modfs.write_bytes(dst, b"old")
    flip(shards(src)[0], -1)
    for error, options in [
        (DataLoss, {}),
        (AlreadyExists, {"overwrite": False}),
        (NotFound, {"keys": "modle"}),
        (InvalidArgument, {"keys": "step"}),
    ]:
        with pytest.raises(error):
            checkpoint.convert(src, dst, **options)
    assert modfs.read_bytes(dst) == b"old"


def test_an_export_never_hides_a_checkpoint(tmp_path):
    checkpoint.save(tmp_path, STATE)
    with pytest.raises(FailedPrecondition, match="hide the checkpoint"):
        checkpoint.convert(tmp_path, tmp_path / "model.safetensors")


LORA = {"format": "np", "lora_adapter_metadata": '{"r": 2, "lora_alpha": 32}', "é": "\n"}


def test_metadata_survives_a_file_and_a_checkpoint_of_format_1(tmp_path):
    steps = [
        tmp_path / name for name in ("a.safetensors", "b.SAFETENSORS", "c", "d", "e.safetensors")
    ]
    safetensors.numpy.save_file(MODEL, steps[0], LORA)
    for src, dst in itertools.pairwise(steps):
        checkpoint.convert(src, dst)
        assert checkpoint.inspect(dst).metadata == LORA
    for file in (steps[1], steps[4]):
        assert safetensors.safe_open(file, "np").metadata() == LORA
    assert safetensors.safe_open(*shards(steps[2]), "np").metadata() == LORA | {"format": "pt"}
    assert checkpoint.inspect(steps[2]).format == "modfs 1"


def test_metadata_on_which_shards_disagree_is_reported(tmp_path):
    names = {key: f"{key}.safetensors" for key in MODEL}
    for key, name in names.items():
        safetensors.numpy.save_file({key: MODEL[key]}, tmp_path / name, {"alpha": key, key: "1"})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": names}))
    with pytest.warns(RuntimeWarning, match="disagreed.*: alpha$"):
        checkpoint.convert(tmp_path, tmp_path / "out")
    assert checkpoint.inspect(tmp_path / "out").metadata == {"alpha": "a", "a": "1", "b": "1"}


def test_a_summary_with_metadata_is_still_a_tuple_of_six(tmp_path):
    safetensors.numpy.save_file(MODEL, tmp_path / "a.safetensors", LORA)
    summary = checkpoint.inspect(tmp_path)
    assert len(summary) == len(summary._fields) == 6
    assert checkpoint.Summary(*summary).metadata == {}
    assert pickle.loads(pickle.dumps(summary)).metadata == LORA
    assert summary._replace(nbytes=0).metadata == LORA
    assert "lora_alpha" in repr(summary)
