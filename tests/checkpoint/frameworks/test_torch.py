import numpy as np
import pytest
import torch

from modfs import checkpoint
from modfs.dtypes import RUNTIME_DTYPES
from modfs.errors import InvalidArgument
from tests.checkpoint.support import assert_same, random_array, round_trip


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", RUNTIME_DTYPES)
def test_a_dtype_means_the_same_bits_in_both_frameworks(memory_root, name):
    arrays = [random_array(shape, RUNTIME_DTYPES[name]) for shape in [(3, 4), (), (0, 2)]]
    tensors = round_trip(memory_root, arrays, framework="torch")
    assert {tensor.dtype for tensor in tensors} == {getattr(torch, name)}
    assert bits(tensors[0]) == arrays[0].tobytes()
    assert_same(round_trip(memory_root, tensors, framework="numpy"), arrays)
    assert bits(round_trip(memory_root, tensors[0].T)) == arrays[0].T.tobytes()


def test_arrays_come_back_as_the_kind_they_went_in(memory_root):
    array = np.ones(3)
    loaded = round_trip(memory_root, [array, torch.from_numpy(array)])
    assert [type(value) for value in loaded] == [np.ndarray, torch.Tensor]


def test_a_lazily_conjugated_view_is_not_tied_to_its_base(memory_root):
    tensor = torch.tensor([1 + 2j])
    loaded = round_trip(memory_root, [tensor, tensor.conj(), tensor.imag, tensor.conj().imag])
    assert [value.item() for value in loaded] == [1 + 2j, 1 - 2j, 2, -2]


def test_modules_and_optimizers_are_saved_as_their_state_dicts(root):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(6.0).reshape(2, 3)).pow(3).sum().backward()
        optimizer.step()

    original, resumed = build(), build()
    step(*original)
    loaded = round_trip(root, original)
    assert loaded[0]._metadata == original[0].state_dict()._metadata
    for part, state in zip(resumed, loaded, strict=True):
        part.load_state_dict(state)
    step(*original)
    step(*resumed)
    torch.testing.assert_close(resumed[0].state_dict(), original[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.nn.LazyLinear(2).weight, "uninitialized"),
        (lambda: torch.empty(2, dtype=torch.bits8), "torch.bits8"),
    ],
)
def test_tensors_without_plain_values_are_refused(memory_root, make, reason):
    with pytest.raises(InvalidArgument, match=rf"state\['w'\].*{reason}"):
        checkpoint.save(memory_root, {"w": make()})


def test_device_places_tensors_and_a_bad_one_is_named(memory_root):
    assert round_trip(memory_root, torch.ones(2), device="meta").is_meta
    with pytest.raises(InvalidArgument, match="abacus"):
        checkpoint.load(memory_root, device="abacus")
    with pytest.raises(InvalidArgument, match="NumPy arrays cannot go to meta"):
        checkpoint.load(memory_root, framework="numpy", device="meta")


def test_bfloat16_loads_with_numpy_alone(file_root, run_python):
    checkpoint.save(file_root, torch.tensor([1.5, -2], dtype=torch.bfloat16))
    program = """
import sys
sys.modules["torch"] = None
import modfs
array = modfs.checkpoint.load(sys.argv[1], framework="numpy")
print(array.dtype, array.tolist())
try:
    modfs.checkpoint.load(sys.argv[1])
except modfs.errors.Unimplemented as error:
    print(error)
"""
    values, error = run_python(program, file_root).splitlines()
    assert values == "bfloat16 [1.5, -2.0]"
    assert 'framework="numpy"' in error
