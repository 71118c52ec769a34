"""Folders that transformers, diffusers and PEFT wrote, and exports that they read."""

import diffusers
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from modfs import checkpoint
from modfs.errors import DataLoss, InvalidArgument
from tests.checkpoint.ranks.launch import launch

WHOLE, SHARDED = "1GB", "2KB"


def llama(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=8,
        intermediate_size=16,
        num_attention_heads=2,
        vocab_size=51,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def unet(seed=0):
    torch.manual_seed(seed)
    return diffusers.UNet2DModel(
        block_out_channels=[4],
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
    )


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=32, init_lora_weights=False))


def assert_equal(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)


def assert_loads(uri, model):
    found, expected = checkpoint.load(uri, framework="torch"), model.state_dict()
    expected.pop("lm_head.weight", None)  # It is tied, so save_pretrained leaves it out.
    assert_equal(found, expected)


def assert_pretrained(folder, model):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    assert_equal(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("size", [WHOLE, SHARDED])
@pytest.mark.parametrize(("make", "is_safe"), [(llama, True), (unet, True), (unet, False)])
def test_a_variant_loads_alone_and_yields_to_the_model(tmp_path, make, is_safe, size):
    options = {"max_shard_size": size, "safe_serialization": is_safe}
    make(1).save_pretrained(tmp_path, variant="fp16", **options)
    assert_loads(tmp_path, make(1))
    make(2).save_pretrained(tmp_path, variant="ema", **options)
    with pytest.raises(InvalidArgument, match=r"ema.*fp16"):
        checkpoint.load(tmp_path)
    make(3).save_pretrained(tmp_path, **options)
    assert_loads(tmp_path, make(3))


@pytest.mark.parametrize("sizes", [(WHOLE, SHARDED), (SHARDED, WHOLE)])
@pytest.mark.parametrize("make", [llama, unet])
def test_of_two_saves_in_one_folder_the_librarys_choice_loads(tmp_path, make, sizes):
    for seed, size in enumerate(sizes):
        make(seed).save_pretrained(tmp_path / str(seed), max_shard_size=size)
        for file in (tmp_path / str(seed)).iterdir():
            file.replace(tmp_path / file.name)
    assert_loads(tmp_path, type(make()).from_pretrained(tmp_path))


def test_a_pipeline_names_its_components(tmp_path):
    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    with pytest.raises(InvalidArgument) as caught:
        checkpoint.load(tmp_path)
    assert caught.value.message.endswith("name one: unet/")
    assert_loads(tmp_path / "unet", unet())


@pytest.mark.parametrize("is_safe", [True, False])
def test_an_adapter_loads_and_exports_as_an_adapter(tmp_path, is_safe):
    model = with_lora(llama())
    model.save_pretrained(tmp_path / "a", safe_serialization=is_safe)
    expected = peft.get_peft_model_state_dict(model)
    assert_equal(checkpoint.load(tmp_path / "a", framework="torch"), expected)
    checkpoint.export(tmp_path / "a", tmp_path / "b", max_shard_size=1)
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "b")
    assert_equal(peft.get_peft_model_state_dict(loaded), expected)


def test_a_trainers_folder_gives_its_model(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True)
    data = [{"input_ids": [1, 2], "labels": [1, 2]}]
    transformers.Trainer(model := llama(), arguments, train_dataset=data).train()
    assert_loads(tmp_path / "checkpoint-1", model)


def test_save_pretrained_over_a_checkpoint_is_reported(tmp_path):
    checkpoint.save(tmp_path, llama())
    llama(1).save_pretrained(tmp_path)
    with pytest.raises(DataLoss, match=r"a newer model\.safetensors"):
        checkpoint.load(tmp_path)
    assert_loads(tmp_path / "model.safetensors", llama(1))


def save_from_ranks(rank, root):
    sharded = llama()
    for number, layer in enumerate(sharded.model.layers):
        sharded.model.layers[number] = fully_shard(checkpoint_wrapper(layer))
    sharded = torch.compile(fully_shard(sharded))
    replicated = torch.compile(torch.nn.parallel.DistributedDataParallel(llama()))
    state = {"fsdp": sharded.state_dict(), "ddp": replicated.state_dict(), "step": 3}
    checkpoint.save(f"{root}/ours", state, group=torch.distributed.group.WORLD)
    dcp.save(state, checkpoint_id=f"{root}/dcp")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    launch(2, save_from_ranks, str(root))
    llama().config.save_pretrained(root)
    words = {"<unk>": 0, "a": 1, "b": 2, "ab": 3}
    transformers.GPT2Tokenizer(vocab=words, merges=[("a", "b")]).save_pretrained(root)
    return root


@pytest.mark.parametrize("key", ["fsdp", "ddp"])
@pytest.mark.parametrize("name", ["ours", "dcp"])
def test_what_compiled_ranks_saved_exports_with_no_key_missing(run, tmp_path, name, key):
    checkpoint.export(run / name, tmp_path, keys=key, dtype="bfloat16", max_shard_size="1KB")
    assert_pretrained(tmp_path, llama().to(torch.bfloat16))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("aba") == [3, 1]


@pytest.mark.parametrize("size", [WHOLE, SHARDED])
def test_a_diffusers_model_exports_under_diffusers_names(tmp_path, size):
    checkpoint.save(tmp_path / "run", torch.compile(unet()))
    unet().save_config(tmp_path / "run")
    checkpoint.export(tmp_path / "run", tmp_path / "out", max_shard_size=size)
    assert_pretrained(tmp_path / "out", unet())
