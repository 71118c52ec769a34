import numpy as np
import pytest
import torch
import transformers

import modfs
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


def assert_transformers_loads(model, directory):
    model.config.save_pretrained(directory)
    again, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert not report["missing_keys"]
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        assert torch.equal(again(tokens).logits, model(tokens).logits)


@pytest.fixture
def tiny_model():
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def test_transformers_loads_a_saved_directory(file_root, tiny_model, small_shards):
    loaded = round_trip(file_root, tiny_model)
    assert loaded["lm_head.weight"] is loaded["transformer.wte.weight"]
    assert_transformers_loads(tiny_model, file_root)


def test_transformers_loads_a_model_exported_from_a_training_state(tmp_path, tiny_model):
    checkpoint.save(tmp_path / "run", {"model": tiny_model, "step": 1})
    with pytest.warns(RuntimeWarning, match="copies: lm_head.weight"):
        checkpoint.convert(tmp_path / "run", tmp_path / "out/model.safetensors", keys="model")
    assert_transformers_loads(tiny_model, tmp_path / "out")


def test_a_sharded_directory_from_transformers_converts(tmp_path, tiny_model):
    tiny_model.save_pretrained(tmp_path / "theirs", max_shard_size="10KB")
    assert len(checkpoint.inspect(tmp_path / "theirs").shards) > 1
    checkpoint.convert(tmp_path / "theirs", tmp_path / "ours")
    assert_transformers_loads(tiny_model, tmp_path / "ours")


@pytest.mark.large
@pytest.mark.parametrize("store", ["file_root", "gs_root"])
def test_gpt2_round_trips_and_gives_the_same_logits(request, store, tmp_path):
    root = request.getfixturevalue(store)
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    loaded, expected = round_trip(root, model), model.state_dict()
    assert list(loaded) == list(expected)
    assert [name for name in expected if bits(loaded[name]) != bits(expected[name])] == []
    modfs.copytree(root, tmp_path / "copy")
    assert_transformers_loads(model, tmp_path / "copy")
