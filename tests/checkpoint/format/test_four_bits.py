"""4-bit types, with the safetensors library and ml_dtypes as the judges."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

from modfs import checkpoint, runtime
from modfs.errors import InvalidArgument
from tests.checkpoint.support import assert_same, round_trip, shards

VALUES = np.array([[0.5, 1, -6, 3], [0, -1.5, 4, 2]], ml_dtypes.float4_e2m1fn)
BYTES = [[0x21, 0x5F], [0xB0, 0x46]]
LOOSE = ["int4", "uint4", "float4_e2m1fn"]


def pairs(data=BYTES):
    return torch.tensor(data, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


def bits(tensor):
    assert tensor.dtype == torch.float4_e2m1fn_x2
    return tensor.view(torch.uint8).tolist()


def test_pytorchs_pairs_come_back_and_the_library_reads_their_shard(file_root):
    loaded = round_trip(file_root, {"w": pairs(), "t": pairs().T, "one": pairs(7)})
    assert [bits(tensor) for tensor in loaded.values()] == [BYTES, np.transpose(BYTES).tolist(), 7]
    assert bits(safetensors.torch.load_file(*shards(file_root))["w"]) == BYTES
    assert checkpoint.inspect(file_root).format == "modfs 2"
    target = {"w": pairs([[0, 0], [0, 0]])}
    checkpoint.restore(file_root, target, strict=False)
    assert bits(target["w"]) == BYTES


def test_the_librarys_f4_loads_in_each_framework_and_survives_conversion(tmp_path):
    safetensors.torch.save_file({"w": pairs()}, file := tmp_path / "a.safetensors")
    assert bits(checkpoint.load(file, framework="torch")["w"]) == BYTES
    assert_same(checkpoint.load(file), {"w": VALUES})
    assert_same(np.asarray(checkpoint.load(file, framework="jax")["w"]), VALUES)
    checkpoint.convert(file, tmp_path / "ours")
    checkpoint.convert(tmp_path / "ours", tmp_path / "b.safetensors")
    assert bits(safetensors.torch.load_file(tmp_path / "b.safetensors")["w"]) == BYTES


@pytest.mark.parametrize("name", LOOSE)
def test_numpys_and_jaxs_elements_come_back(file_root, name):
    array = np.arange(-7, 8).reshape(3, 5).astype(getattr(ml_dtypes, name))
    state = {"numpy": array, "strided": array.T, "scalar": array[0, 1]}
    loaded = round_trip(file_root, state | {"jax": jnp.asarray(array)})
    assert_same(np.asarray(loaded.pop("jax")), array)
    assert_same(loaded, state)
    assert checkpoint.inspect(file_root).format == "modfs 2"
    assert len(safetensors.numpy.load_file(*shards(file_root))) == 3


def test_loose_floats_are_packed_for_pytorch_and_for_a_plain_file(tmp_path):
    assert bits(round_trip(tmp_path, {"w": VALUES}, framework="torch")["w"]) == BYTES
    checkpoint.convert(tmp_path, file := tmp_path / "a.safetensors")
    assert bits(safetensors.torch.load_file(file)["w"]) == BYTES
    assert_same(checkpoint.load(file), {"w": VALUES})
    with pytest.raises(InvalidArgument, match="in pairs"):
        round_trip(tmp_path, {"w": VALUES[:, :3]}, framework="torch")


def test_a_plain_file_keeps_the_values_of_what_it_has_no_type_for(tmp_path):
    state = {name: np.array([-3, 1, 6]).astype(getattr(ml_dtypes, name)) for name in LOOSE}
    checkpoint.save(tmp_path, state)
    with pytest.warns(RuntimeWarning, match="widened to 8 bits: int4, uint4, float4"):
        checkpoint.convert(tmp_path, tmp_path / "a.safetensors")
    found = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert [found[name].float().tolist() for name in LOOSE] == [[-3, 1, 6], [13, 1, 6], [-3, 1, 6]]


@pytest.mark.parametrize("name", LOOSE)
def test_the_runtime_computes_with_none_of_them(name):
    with pytest.raises(InvalidArgument, match="is not one of"):
        runtime.tensor(np.zeros(2, getattr(ml_dtypes, name)))
