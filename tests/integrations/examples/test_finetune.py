import json
import pathlib
import signal
import string

import numpy as np
import pytest

from modfs import checkpoint
from tests.checkpoint.support import assert_same

# Importing transformers takes longer than all the training, so each run is forked from one import.
DRIVER = """
import json, multiprocessing, os, signal, sys, time
import transformers.models.bert.modeling_bert, torch._dynamo
import modfs
from examples import finetune

root, model = sys.argv[1:]

def build_tiny_model():
    config = transformers.BertConfig(
        vocab_size=64, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=32,
    )
    transformers.BertModel(config).save_pretrained(model)

def train(name, killed=False):
    def report(line, flush):
        print(line, flush=flush)
        if killed and line.startswith("step 5:"):
            while not modfs.exists(f"{root}/{name}/step-3/model.safetensors.index.json"):
                time.sleep(0.01)
        if killed and line.startswith("step 6:"):  # Its save has just begun.
            os.kill(os.getpid(), signal.SIGKILL)

    finetune.print = report
    sys.argv[1:] = [f"{root}/{name}", "--model", model, "--steps", "10", "--save-every", "3"]
    finetune.main()

def run(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args)
    process.start()
    process.join(90)
    process.kill()
    print(f"exit {process.exitcode}", flush=True)

if os.path.isdir(model):
    run(build_tiny_model)
run(train, "straight")
run(train, "resumed", True)
run(train, "resumed")
"""


@pytest.fixture
def tiny_model(tmp_path):
    letters = string.ascii_lowercase
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    (tmp_path / "vocab.txt").write_text("\n".join([*vocabulary, *(f"##{c}" for c in letters)]))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    return tmp_path


@pytest.fixture
def real_model():
    return "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    "model", ["tiny_model", pytest.param("real_model", marks=pytest.mark.large)]
)
def test_a_run_killed_and_restarted_ends_bit_for_bit_the_same(
    request, model, gs_root, run_python, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    checkout = pathlib.Path(__file__).parents[3]
    lines = run_python(DRIVER, gs_root, request.getfixturevalue(model), cwd=checkout).splitlines()

    exits = [int(line.split()[1]) for line in lines if line.startswith("exit ")]
    assert exits[-3:] == [0, -signal.SIGKILL, 0]
    assert lines.count("Starting afresh") == 2
    assert {"Resuming after step 3", "Resuming after step 6"} & set(lines)

    def load(step):
        return checkpoint.load(f"{gs_root}/{step}", framework="numpy")

    final = load("straight/step-10")
    assert_same(load("resumed/step-10"), final)
    heads = [state["model"]["classifier.weight"] for state in (load("straight/step-9"), final)]
    assert not np.array_equal(*heads)
