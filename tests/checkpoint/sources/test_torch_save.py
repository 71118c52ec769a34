import argparse
import io
import json
import sys
import zipfile

import pytest
import torch

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, Unavailable, Unimplemented
from modfs.files.location import GuardedReader
from tests.checkpoint.support import flip

WEIGHT = torch.arange(12.0).reshape(3, 4)
STATE = {
    "model": {"a": WEIGHT, "tied": WEIGHT, "view": WEIGHT.T[1:], "half": WEIGHT.bfloat16()},
    "more": {0: [torch.tensor(3), torch.empty(0, 2), torch.nn.Parameter(torch.ones(2))]},
    "step": 7,
}
LEGACY = {"_use_new_zipfile_serialization": False}


def saved(state, **options):
    buffer = io.BytesIO()
    torch.save(state, buffer, **options)
    return buffer.getvalue()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_file_loads_and_converts_on_any_scheme(root, options):
    modfs.write_bytes(f"{root}/state.pt", saved(STATE, **options))
    checkpoint.convert(f"{root}/state.pt", f"{root}/ours")
    for name in "state.pt", "ours":
        state = checkpoint.load(f"{root}/{name}")
        assert_equal(state, STATE)
        assert state["model"]["a"] is state["model"]["tied"]
    assert bool(checkpoint.verify(f"{root}/state.pt").unchecked) == bool(options)


def test_a_changed_value_names_its_tensor(root):
    data = saved(STATE)
    modfs.write_bytes(f"{root}/state.pt", data)
    flip(f"{root}/state.pt", data.index(WEIGHT.numpy().tobytes()) + 5)
    with pytest.raises(DataLoss, match=r"'model/(a|view)' fails its checksum"):
        checkpoint.load(f"{root}/state.pt")
    assert_equal(checkpoint.load(f"{root}/state.pt", keys="more"), {"more": STATE["more"]})


def test_a_changed_plain_value_is_data_loss(tmp_path):
    (tmp_path / "a.pt").write_bytes(saved(STATE).replace(b"step", b"stop"))
    with pytest.raises(DataLoss, match="CRC"):
        checkpoint.load(tmp_path / "a.pt")


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_short_file_is_data_loss(tmp_path, options):
    data = saved(STATE, **options)
    for size in range(16, len(data), 7):
        (tmp_path / "a.pt").write_bytes(data[:size])
        with pytest.raises(DataLoss, match="cut short"):
            checkpoint.load(tmp_path / "a.pt")


def test_files_without_crcs_or_zipped_again_load(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(STATE, tmp_path / "bare.pt")
    assert "without checksums" in checkpoint.verify(tmp_path / "bare.pt").unchecked
    old = zipfile.ZipFile(io.BytesIO(saved(STATE)))
    with zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for name in "bare.pt", "deflated.pt":
        assert_equal(checkpoint.load(tmp_path / name, mmap=True), STATE)


def test_a_file_that_needs_code_is_refused(tmp_path):
    torch.save({"args": argparse.Namespace()}, tmp_path / "a.pt")
    with pytest.raises(Unimplemented, match=r"arbitrary code.*argparse\.Namespace"):
        checkpoint.load(tmp_path / "a.pt")


def test_without_pytorch_the_error_says_so(tmp_path, monkeypatch):
    torch.save(STATE, tmp_path / "a.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(Unimplemented, match="needs PyTorch"):
        checkpoint.load(tmp_path / "a.pt")


def test_an_unreachable_store_is_not_called_damage(memory_root, monkeypatch):
    def fail(*_):
        raise Unavailable("down")

    modfs.write_bytes(f"{memory_root}/a.pt", saved(STATE))
    monkeypatch.setattr(GuardedReader, "read_into", fail)
    with pytest.raises(Unavailable):
        checkpoint.load(f"{memory_root}/a.pt")


def test_what_a_checkpoint_cannot_hold_is_reported(tmp_path):
    torch.save({"dtype": torch.int8, "pair": [WEIGHT.to_sparse(), 1]}, tmp_path / "a.pt")
    with pytest.warns(RuntimeWarning, match=r"skipped dtype \(a torch.dtype\), pair/0"):
        assert checkpoint.load(tmp_path / "a.pt") == {"pair": [None, 1]}
    assert list(checkpoint.inspect(tmp_path / "a.pt").skipped) == ["dtype", "pair/0"]


def test_a_hugging_face_directory_loads_sharded_or_not(tmp_path):
    state = {"a": WEIGHT, "b": WEIGHT + 1}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_equal(checkpoint.load(tmp_path), state)
    (tmp_path / "pytorch_model.bin").unlink()
    names = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    for key, name in names.items():
        with pytest.raises(DataLoss, match="missing"):
            checkpoint.load(tmp_path)
        torch.save({key: state[key]}, tmp_path / name)
    assert_equal(checkpoint.load(tmp_path), state)


def test_a_file_restores_into_a_module(tmp_path):
    old, new = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    torch.save(old.state_dict(), tmp_path / "a.pt")
    checkpoint.restore(tmp_path / "a.pt", into=new)
    assert_equal(new.state_dict(), old.state_dict())
