"""The real models that the benchmarks save and load."""

from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from modfs import checkpoint

State = dict[str, np.ndarray[Any, Any]]


def gpt2_file() -> str:
    return hf_hub_download("openai-community/gpt2", "model.safetensors")


def gpt2() -> State:
    state: State = checkpoint.load(gpt2_file(), framework="numpy")
    return state


def bert() -> State:
    file = hf_hub_download("google-bert/bert-base-uncased", "model.safetensors")
    state: State = checkpoint.load(file, framework="numpy")
    return state


def size_of(state: State) -> int:
    return sum(array.nbytes for array in state.values())
