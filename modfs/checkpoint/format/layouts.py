"""The names that Hugging Face's libraries, and trainers, give to the files of a model's folder."""

from __future__ import annotations

import re

CONFIG = "config.json"
PIPELINE = "model_index.json"
DIFFUSERS_SINGLE = "diffusion_pytorch_model.safetensors"

# Each library's weights, in the order in which it looks for them.
TRANSFORMERS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index.json",
    DIFFUSERS_SINGLE,
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
)
PEFT = ("adapter_model.safetensors", "adapter_model.bin")
DIFFUSERS_LORA = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")

_INDEX = re.compile(r".*\.index(\.[^./]+)?\.json", re.IGNORECASE)
_NUMBERED = re.compile(r"[-_]\d+[-_]of[-_]0*(?P<count>\d+)(?=\.)", re.IGNORECASE)
_ONE_RANK = re.compile(
    r"world_size_(?!1_)\d+_rank_\d+|zero_pp_rank_\d+|fsdp(_\d+)?_rank\d+"
    r"|^(consolidated\.|mp_rank_)(?!00)\d\d[._]|^shard-\d+-model-",
    re.IGNORECASE,
)
_SIDE_FILE = re.compile(
    r"(optimizer|optim|(lr_)?scheduler|scaler|sampler|rng_state|random_states|dl_state_dict"
    r"|custom_checkpoint)(_\d+)*[.-].*"
    r"|(training_args|trainer_state|tokenizer|vocab|value_head)\..*|.*_optim_states\.pt",
    re.IGNORECASE,
)


def is_index(name: str) -> bool:
    """Whether this names a JSON index of shards, such as `x.safetensors.index.fp16.json`."""
    return bool(_INDEX.fullmatch(name))


def is_numbered(name: str) -> bool:
    """Whether this names a shard that an index should list, such as `x-00001-of-00002.bin`."""
    return bool(_NUMBERED.search(name))


def is_partial(name: str) -> bool:
    """Whether the name says that other files hold the rest of the model."""
    numbered = _NUMBERED.search(name)
    return bool(numbered and numbered["count"] != "1") or bool(_ONE_RANK.search(name))


def is_side_file(name: str) -> bool:
    """Whether this is what a trainer keeps beside a model, and not the model."""
    return bool(_SIDE_FILE.fullmatch(name))


def split_variant(name: str) -> tuple[str, str | None]:
    """Return the usual name of which this is a variant such as `fp16`, and the variant.

    The libraries put it before the last suffix, and in old indexes before `index`. Any other name
    comes back with no variant.
    """
    steps = name.lower().split(".")
    for at in range(1, len(steps) - 1):
        usual = ".".join(steps[:at] + steps[at + 1 :])
        if usual in TRANSFORMERS or usual in DIFFUSERS:
            return usual, steps[at]
    return name.lower(), None


def shard_name(single: str, number: int, count: int) -> str:
    """Name one of the shards that take the place of a single file."""
    stem, _, suffix = single.rpartition(".")
    return f"{stem}-{number + 1:05}-of-{count:05}.{suffix}"


def unnumbered(name: str) -> str:
    """Name the single file of which this is a shard."""
    return _NUMBERED.sub("", name)
