"""Which file a directory gives, and what is said of files that cannot be read."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, InvalidArgument, NotFound, Unimplemented
from tests.checkpoint.support import INDEX, LFS_POINTER, shards

DIFFUSION = "diffusion_pytorch_model"


def write(root, *names):
    """Write files that each hold one tensor, under the file's own name."""
    for name in names:
        state, buffer = {name: torch.ones(1)}, io.BytesIO()
        torch.save(state, buffer)
        is_safe = name.lower().endswith(".safetensors")
        modfs.write_bytes(
            f"{root}/{name}", safetensors.torch.save(state) if is_safe else buffer.getvalue()
        )


def write_json(uri, value):
    modfs.write_bytes(uri, json.dumps(value).encode())


def write_sharded(root, index, pattern):
    names = [pattern.format(f"-0000{number}-of-00002") for number in (1, 2)]
    write(root, *names)
    write_json(f"{root}/{index}", {"weight_map": {name: name for name in names}})
    return names


@pytest.mark.parametrize(
    "names",
    [
        "pytorch_model.bin value_head.safetensors",
        "model.safetensors pytorch_model.bin model.fp16.safetensors model_1.safetensors",
        "pytorch_model.bin model.fp16.safetensors",
        f"{DIFFUSION}.bin {DIFFUSION}.ema.safetensors",
        f"{DIFFUSION}.safetensors {DIFFUSION}.bin {DIFFUSION}.fp16.safetensors",
        "model.fp16.safetensors pytorch_model.fp16.bin",
        "adapter_model.safetensors adapter_model.bin training_args.bin optimizer.pt extra.pt",
        "pytorch_lora_weights.safetensors optimizer.bin scheduler.bin",
        "last.pt optimizer.safetensors rng_state_3.pth scaler.pt tokenizer.bin",
        "v1.safetensors v1.ckpt",
        "w.SafeTensors ._w.SafeTensors ._model.safetensors",
        "pytorch_model.BIN other.safetensors",
    ],
)
def test_a_directory_gives_the_model_and_no_side_file(memory_root, names):
    write(memory_root, *names.split())
    assert list(checkpoint.load(memory_root)) == names.split()[:1]


@pytest.mark.parametrize(
    "names",
    [
        "model.fp16.safetensors model.bf16.safetensors",
        "model.pt head.safetensors",
        "model.onnx head.safetensors",
        "best.pt head.safetensors",
        "a.pt b.npz",
        f"model.safetensors {DIFFUSION}.safetensors",
        "adapter_model.safetensors model.fp16.safetensors",
        "model.SAFETENSORS model.SafeTensors",
    ],
)
def test_a_doubt_is_refused_with_every_candidate(memory_root, names):
    write(memory_root, *names.split())
    with pytest.raises(InvalidArgument, match="name one") as caught:
        checkpoint.load(memory_root)
    assert all(name in caught.value.message for name in names.split())


@pytest.mark.parametrize(
    "names",
    [
        f"{DIFFUSION}-00001-of-00002.fp16.safetensors",
        "model.fp16-00001-of-00002.safetensors",
        "model-00001-of-00002.safetensors head.safetensors",
        "model-00001-of-00002.SAFETENSORS adapter_model.safetensors",
        "pytorch_model-00002-of-00002.bin",
        "model_world_size_8_rank_0.pt",
        "consolidated.01.pth",
        "optimizer.safetensors training_args.bin",
    ],
)
def test_a_lone_shard_or_side_file_is_not_a_directorys_checkpoint(memory_root, names):
    write(memory_root, *names.split())
    with pytest.raises(NotFound) as caught:
        checkpoint.load(memory_root)
    assert all(name in caught.value.message for name in names.split())


@pytest.mark.parametrize(
    ("index", "pattern"),
    [
        ("model.safetensors.index.fp16.json", "model.fp16{}.safetensors"),
        (f"{DIFFUSION}.safetensors.fp16.index.json", DIFFUSION + "{}.fp16.safetensors"),
        ("pytorch_model.bin.index.fp16.json", "pytorch_model.fp16{}.bin"),
        (f"{DIFFUSION}.bin.index.json", DIFFUSION + "{}.bin"),
        ("model.safetensors.INDEX.JSON", "model{}.SAFETENSORS"),
    ],
)
def test_every_spelling_of_an_index_joins_its_shards(memory_root, index, pattern):
    names = write_sharded(memory_root, index, pattern)
    assert list(checkpoint.load(memory_root)) == names
    assert list(checkpoint.load(f"{memory_root}/{index}")) == names
    with pytest.warns(RuntimeWarning, match="one shard of several"):
        assert list(checkpoint.load(f"{memory_root}/{names[0]}")) == names[:1]


def test_an_index_that_is_named_is_read_whatever_lies_beside_it(root):
    names = write_sharded(root, INDEX, "model{}.safetensors")
    write(root, "model.safetensors")
    assert list(checkpoint.load(root)) == ["model.safetensors"]
    assert list(checkpoint.load(f"{root}/{INDEX}")) == names


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gpt2"}, "model.safetensors"),
        ({"_diffusers_version": "0.30.0"}, f"{DIFFUSION}.bin"),
        ({"model_type": "gpt2", "transformers_weights": "own.safetensors"}, "own.safetensors"),
    ],
)
def test_the_config_says_which_weights_are_the_models(memory_root, config, expected):
    write(memory_root, "model.safetensors", f"{DIFFUSION}.bin", "own.safetensors")
    write_json(f"{memory_root}/config.json", config)
    assert list(checkpoint.load(memory_root)) == [expected]


def test_a_config_names_no_file_outside_its_directory(tmp_path):
    write(tmp_path, "w.safetensors")
    (tmp_path / "model").mkdir()
    write_json(tmp_path / "model/config.json", {"transformers_weights": "../w.safetensors"})
    with pytest.raises(DataLoss, match="inside its directory"):
        checkpoint.load(tmp_path / "model")


def test_an_adapter_beside_its_model_is_reported(memory_root):
    write(memory_root, "pytorch_model.bin", "adapter_model.safetensors")
    with pytest.warns(RuntimeWarning, match="without the adapter.*adapter_model.safetensors"):
        assert list(checkpoint.load(memory_root)) == ["pytorch_model.bin"]


def test_a_pipeline_is_refused_with_its_components(tmp_path):
    for name in ("unet", "tokenizer"):
        (tmp_path / name).mkdir()
    write(tmp_path, f"unet/{DIFFUSION}.safetensors", "example-lora.safetensors")
    write_json(tmp_path / "model_index.json", {})
    with pytest.raises(InvalidArgument, match="name one: unet/, example-lora"):
        checkpoint.load(tmp_path)


def test_raw_data_is_no_rival_but_a_bad_download_is(tmp_path):
    write(tmp_path, "w.safetensors")
    (tmp_path / "train.bin").write_bytes(bytes(range(99)))
    assert list(checkpoint.load(tmp_path)) == ["w.safetensors"]
    (tmp_path / "train.bin").write_bytes(LFS_POINTER)
    with pytest.raises(InvalidArgument, match="train"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "x.safetensors stats.npz",
        "x.safetensors embeddings.pt x-q4.gguf data.h5",
        "x.safetensors faiss.index",
        "model.fp16.safetensors model.onnx",
    ],
)
def test_the_only_safetensors_file_is_read_and_strays_are_named(memory_root, names):
    write(memory_root, *names.split())
    with pytest.warns(RuntimeWarning, match="is read, and not") as caught:
        assert list(checkpoint.load(memory_root)) == names.split()[:1]
    assert all(name in str(caught[0].message) for name in names.split())


def test_a_side_file_with_a_directory_to_itself_is_read(memory_root):
    write(memory_root, "optimizer.safetensors")
    with pytest.warns(RuntimeWarning, match="side file"):
        assert list(checkpoint.load(memory_root)) == ["optimizer.safetensors"]


def test_a_newer_file_beside_our_index_is_reported(root):
    checkpoint.save(root, {"ours": np.ones(1)})
    (shard,) = shards(root)
    write(root, "model.safetensors")
    with pytest.warns(RuntimeWarning, match="a newer model.safetensors"):
        assert list(checkpoint.load(root)) == ["ours"]
    assert list(checkpoint.load(f"{root}/{INDEX}")) == ["ours"]
    modfs.remove(shard)
    with pytest.raises(DataLoss, match=r"a newer model\.safetensors.*shards are gone"):
        checkpoint.load(root)


def tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("weights"))
    return buffer.getvalue()


def keras():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("metadata.json", "{}")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "what"),
    [
        ("tf_model.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        ("model.safetensors", b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        ("a.keras", keras(), "Keras"),
        ("a.ONNX", b"\x08\x09\x3a\x10" + bytes(16), "ONNX"),
        ("a.tflite", b"\x1c\0\0\0TFL3" + bytes(16), "tflite"),
        ("model.tar", tar(), "tar"),
        ("a.pt", gzip.compress(b"weights"), "gzip"),
        ("a.pt", bz2.compress(b"weights"), "bzip2"),
        ("a.pt", lzma.compress(b"weights"), "xz"),
        *(("model.pkl", pickle.dumps({"w": [1.0]}, protocol), "pickle") for protocol in range(6)),
        ("model.pkl", pickle.dumps(np.ones(1), 0), "pickle"),
        ("a.pt2", b"PK\x03\x04" + bytes(99), "torch.export"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_healthy_file_of_another_format_is_named_and_not_called_damaged(
    tmp_path, name, data, what
):
    (tmp_path / name).write_bytes(data)
    for uri in (tmp_path, tmp_path / name):
        with pytest.raises(Unimplemented) as caught:
            checkpoint.load(uri)
        assert what in caught.value.message


def test_a_header_whose_length_looks_like_a_pickle_is_still_safetensors(tmp_path):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x280)
    (tmp_path / "weights").write_bytes(b"\x80\x02" + bytes(6) + header + b"\7")
    assert checkpoint.load(tmp_path / "weights")["w"].tolist() == [7]
