import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import modfs
from examples import gpt2
from modfs import checkpoint


def largest_difference(uri, reference, tokens):
    with torch.no_grad():
        expected = reference.eval()(torch.tensor([tokens])).logits[0].numpy()
    assert np.ptp(expected) > 1
    return np.abs(gpt2.GPT2(uri)(tokens).numpy() - expected).max()


def test_small_model_gives_the_logits_of_transformers(gs_root):
    config = GPT2Config(vocab_size=50, n_embd=24, n_layer=2, n_head=3, initializer_range=0.3)
    reference = GPT2LMHeadModel(config)
    checkpoint.save(gs_root, reference)
    modfs.write_bytes(f"{gs_root}/config.json", config.to_json_string(use_diff=False).encode())
    assert largest_difference(gs_root, reference, [3, 1, 4, 1, 5, 9]) < 1e-3


@pytest.mark.large
def test_gpt2_gives_the_logits_of_transformers():
    directory = gpt2.download()
    tokens = [464, 3139, 286, 4881, 318, 6342, 11, 290, 262, 3139, 286]
    difference = largest_difference(directory, GPT2LMHeadModel.from_pretrained(directory), tokens)
    print(f"the logits differ by at most {difference:.1e}")
    assert difference < 1e-3
