"""Checkpoints and exports of GPT-2, with transformers as the judge."""

import os

import pytest
import torch
import transformers

import modfs
from modfs import checkpoint
from tests.checkpoint.support import round_trip, shards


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


def test_transformers_loads_a_saved_directory(file_root, tiny_model, monkeypatch):
    monkeypatch.setattr("modfs.checkpoint.saving.shards.MIN_SHARD_SIZE", 1)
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
    for name, tensor in expected.items():
        assert loaded[name].numpy().tobytes() == tensor.numpy().tobytes(), name
    modfs.copytree(root, tmp_path / "copy")
    assert_transformers_loads(model, tmp_path / "copy")


def assert_pretrained(folder, model):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrapped_and_tied_model_leaves_no_key_missing(tmp_path, tiny_model, prefix):
    out = tmp_path / "out"
    tiny_model.config.save_pretrained(tmp_path)
    state = {prefix + name: tensor for name, tensor in tiny_model.state_dict().items()}
    checkpoint.save(
        tmp_path / "run", {"model": state, "optimizer": {"m": torch.ones(1)}, "step": 3}
    )
    checkpoint.export(tmp_path / "run", out, keys="model", max_shard_size="2KB")
    assert len(shards(out)) > 2
    assert_pretrained(out, tiny_model)


def test_a_prefix_in_a_torch_file_is_exported_in_another_dtype(tmp_path, tiny_model):
    out = tmp_path / "out"
    tiny_model.config.save_pretrained(tmp_path)
    state = {f"net.{name}": tensor for name, tensor in tiny_model.state_dict().items()}
    torch.save({"state_dict": state | {"loss.w": torch.ones(1)}}, tmp_path / "last.ckpt")
    checkpoint.export(tmp_path / "last.ckpt", out, keys="state_dict/net.", dtype=torch.bfloat16)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]
    assert_pretrained(out, tiny_model.to(torch.bfloat16))
