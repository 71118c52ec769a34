"""Load GPT-2 through modfs, and run it on modfs's runtime.

python examples/gpt2.py "The capital of France is"
"""

import argparse
import json
import math
from typing import Any

import numpy as np

import modfs
from modfs import checkpoint
from modfs import runtime as rt

MODEL = "openai-community/gpt2"


class GPT2:
    """The model in a Hugging Face directory, or a checkpoint with a config.json, on any scheme."""

    def __init__(self, uri: str) -> None:
        self.config = json.loads(modfs.read_bytes(f"{uri}/config.json"))
        weights = checkpoint.load(uri, framework="modfs")
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}

    def __call__(self, tokens: list[int]) -> Any:
        """Return, for each position, the logits of the token that follows."""
        embeddings = self.weights["wte.weight"]
        x = rt.gather(embeddings, np.array(tokens)) + self.weights["wpe.weight"][: len(tokens)]
        for layer in (f"h.{number}" for number in range(self.config["n_layer"])):
            x = x + self.attend(self.normalize(x, f"{layer}.ln_1"), f"{layer}.attn")
            hidden = self.linear(self.normalize(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            x = x + self.linear(gelu(hidden), f"{layer}.mlp.c_proj")
        return self.normalize(x, "ln_f") @ rt.transpose(embeddings)

    def attend(self, x: Any, name: str) -> Any:
        (length, width), heads = x.shape, self.config["n_head"]
        packed = rt.reshape(self.linear(x, f"{name}.c_attn"), (length, 3, heads, -1))
        query, key, value = rt.transpose(packed, (1, 2, 0, 3))
        scores = query @ rt.transpose(key, (0, 2, 1)) / math.sqrt(width // heads)
        visible = rt.where(np.tri(length, dtype=bool), scores, -math.inf)
        mixed = rt.transpose(rt.softmax(visible, axis=-1) @ value, (1, 0, 2))
        return self.linear(rt.reshape(mixed, (length, width)), f"{name}.c_proj")

    def linear(self, x: Any, name: str) -> Any:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def normalize(self, x: Any, name: str) -> Any:
        centred = x - rt.mean(x, axis=-1, keepdims=True)
        variance = rt.mean(centred * centred, axis=-1, keepdims=True)
        unit = centred / rt.sqrt(variance + self.config["layer_norm_epsilon"])
        return unit * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + rt.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def download() -> str:
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors")]
    return paths[0].removesuffix("/config.json")


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    parser.add_argument("text")
    parser.add_argument("--uri", help="where the model is; by default it is downloaded")
    parser.add_argument("--tokens", type=int, default=10, help="how many to add")
    arguments = parser.parse_args()

    model, tokenizer = GPT2(arguments.uri or download()), AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer.encode(arguments.text)
    for _ in range(arguments.tokens):
        tokens.append(int(rt.argmax(model(tokens)[-1], axis=0)))
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
