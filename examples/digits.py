"""Train a classifier of handwritten digits on modfs's runtime, resuming from a checkpoint if any.

    python examples/digits.py gs://bucket/digits

The data is scikit-learn's copy of E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten
Digits, from the UCI Machine Learning Repository.
"""

import argparse
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from modfs import checkpoint
from modfs import runtime as rt

STEPS, SAVE_EVERY, BATCH, HELD_OUT = 1500, 100, 64, 360
RATE, MOMENTUM = 0.05, 0.9

State = dict[str, Any]


def initial_state() -> State:
    random = np.random.default_rng(0)
    shapes = {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}
    return {
        "weights": {k: rt.Variable(random.normal(0, 0.1, s), "float32") for k, s in shapes.items()},
        "velocity": {k: rt.Variable(np.zeros(s), "float32") for k, s in shapes.items()},
        "random": random,
    }


def logits(weights: State, images: Any) -> Any:
    return rt.relu(images @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def train_step(state: State, images: Any, labels: Any) -> float:
    weights, rows = state["weights"], state["random"].integers(len(images), size=BATCH)
    with rt.Tape() as tape:
        loss = rt.mean(rt.cross_entropy(logits(weights, images[rows]), labels[rows]))
    for name, gradient in zip(weights, tape.gradient(loss, list(weights.values())), strict=True):
        velocity = state["velocity"][name]
        weights[name].assign_sub(RATE * velocity.assign(MOMENTUM * velocity + gradient))
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of handwritten digits.")
    parser.add_argument("uri", help="the directory for the checkpoints")
    uri = parser.parse_args().uri

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(1).permutation(len(images))
    images, labels = (images[order] / 16).astype(np.float32), labels[order]

    state = initial_state()
    with checkpoint.Manager(uri, keep_last=2) as manager:
        done, state = manager.load_latest(into=state) or (0, state)
        print(f"starting from step {done}", flush=True)
        for step in range(done + 1, STEPS + 1):
            loss = train_step(state, images[HELD_OUT:], labels[HELD_OUT:])
            if step % SAVE_EVERY == 0:
                manager.save(step, state)
                print(f"saved step {step}, loss {loss:.4f}", flush=True)
    guesses = rt.argmax(logits(state["weights"], images[:HELD_OUT]), axis=1).numpy()
    print(f"accuracy on {HELD_OUT} held-out rows: {np.mean(guesses == labels[:HELD_OUT]):.1%}")


if __name__ == "__main__":
    main()
