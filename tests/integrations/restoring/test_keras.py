"""Keras fixes its backend on import, so each runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys
import keras, numpy as np, pytest
from keras import layers
from modfs import checkpoint, errors

root, release = sys.argv[1:]
x = np.arange(8, dtype="f4").reshape(4, 2)

def begin():
    stack = [layers.Dense(2) for _ in range(6)]
    stack += [layers.BatchNormalization(), layers.Dropout(0.2, seed=1)]
    model = keras.Sequential([keras.Input((2,)), *stack])
    model.compile(keras.optimizers.Adam(), "mse")
    model.optimizer.build(model.trainable_variables)
    scale = keras.Variable(np.random.rand(2), dtype="bfloat16")
    return {"model": model, "optimizer": model.optimizer, "scale": scale}

def train(state):
    for _ in range(2):
        state["model"].train_on_batch(x, x)
    return [v.numpy().tolist() for v in [*state["model"].weights, state["scale"]]]

old, new = begin(), begin()
train(old)
checkpoint.save(root, old)
assert all(value is new[key] for key, value in checkpoint.restore(root, new).items())
assert train(new) == train(old)
with pytest.raises(errors.InvalidArgument, match="extra"):
    checkpoint.restore(root, keras.optimizers.Adam(), keys="optimizer")

if keras.backend.backend() == "torch":
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    assert checkpoint.restore(release, model).get_weights()[0].tolist() == [[1, 1], [1, 1]]
"""


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_training_resumes_although_the_names_drift(tmp_path, backend):
    command = [sys.executable, "-c", PROGRAM, tmp_path, Path(__file__).parent / "release/keras"]
    env = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
