"""Train a small transformer with dropout and Adam, resuming from a checkpoint if there is one.

    python examples/transformer.py gs://bucket/transformer

It learns to write a sequence of digits backwards. One generator draws the first weights, the
batches and the dropout masks, and is saved with the rest. So a run that is killed and started again
ends with the very same bits as one that was left alone.
"""

import argparse
import hashlib
from typing import Any

import numpy as np

from modfs import checkpoint
from modfs import runtime as rt

DIGITS, LENGTH, BATCH = 10, 6, 32
LAYERS, WIDTH, HEADS, DROPOUT = 2, 32, 4, 0.1
RATE, BETA1, BETA2, EPSILON = 3e-3, 0.9, 0.99, 1e-8
TOKENS = 2 * LENGTH - 1  # The digits, then all but the last of their reversal.

State = dict[str, Any]


def initial_state() -> State:
    random = rt.Generator(0)
    shapes = {"digits": (DIGITS, WIDTH), "positions": (TOKENS, WIDTH), "head": (WIDTH, DIGITS)}
    for layer in range(LAYERS):
        shapes |= {f"{layer}.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
        shapes |= {f"{layer}.up": (WIDTH, 4 * WIDTH), f"{layer}.down": (4 * WIDTH, WIDTH)}
    return {
        "weights": {name: rt.Variable(0.1 * random.normal(s)) for name, s in shapes.items()},
        "means": {name: rt.Variable(np.zeros(s), "float32") for name, s in shapes.items()},
        "squares": {name: rt.Variable(np.zeros(s), "float32") for name, s in shapes.items()},
        "updates": rt.Variable(0.0),
        "random": random,
    }


def dropout(x: Any, random: rt.Generator | None) -> Any:
    if random is None:
        return x
    return rt.where(random.uniform(x.shape) < DROPOUT, 0, x / (1 - DROPOUT))


def normalized(x: Any) -> Any:
    return x / rt.sqrt(rt.mean(x * x, -1, keepdims=True) + 1e-5)


def attention(x: Any, weights: State, layer: int) -> Any:
    def heads(name: str) -> Any:
        projected = x @ weights[f"{layer}.{name}"]
        return rt.transpose(projected.reshape(-1, TOKENS, HEADS, WIDTH // HEADS), (0, 2, 1, 3))

    scores = rt.matmul(heads("query"), heads("key"), transpose_b=True) * (HEADS / WIDTH) ** 0.5
    mixed = rt.softmax(rt.where(np.tri(TOKENS, dtype=bool), scores, -np.inf)) @ heads("value")
    return rt.transpose(mixed, (0, 2, 1, 3)).reshape(x.shape) @ weights[f"{layer}.out"]


def logits(weights: State, digits: Any, random: rt.Generator | None = None) -> Any:
    """Score each digit of the reversal, given all that precedes it. `random` turns dropout on."""
    tokens = rt.concat([digits, digits[:, :0:-1]], axis=1)
    x = rt.gather(weights["digits"], tokens) + weights["positions"]
    for layer in range(LAYERS):
        x = x + dropout(attention(normalized(x), weights, layer), random)
        hidden = rt.relu(normalized(x) @ weights[f"{layer}.up"])
        x = x + dropout(hidden @ weights[f"{layer}.down"], random)
    return normalized(x[:, LENGTH - 1 :]) @ weights["head"]


@rt.function
def train_step(state: State) -> Any:
    weights, random = state["weights"], state["random"]
    digits = random.integers(0, DIGITS, (BATCH, LENGTH))
    with rt.Tape() as tape:
        loss = rt.mean(rt.cross_entropy(logits(weights, digits, random), digits[:, ::-1]))
    count = state["updates"].assign_add(1)
    rate = RATE * rt.sqrt(1 - BETA2**count) / (1 - BETA1**count)
    for name, gradient in tape.gradient(loss, weights).items():
        mean, square = state["means"][name], state["squares"][name]
        mean.assign(BETA1 * mean + (1 - BETA1) * gradient)
        square.assign(BETA2 * square + (1 - BETA2) * gradient * gradient)
        weights[name].assign_sub(rate * mean / (rt.sqrt(square) + EPSILON))
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a transformer to reverse digits.")
    parser.add_argument("uri", help="the directory for the checkpoints")
    parser.add_argument("--steps", type=int, default=300, help="the step at which to stop")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    options = parser.parse_args()

    state = initial_state()
    with checkpoint.Manager(options.uri, keep_last=2) as manager:
        done, state = manager.load_latest(into=state) or (0, state)
        print(f"starting from step {done}", flush=True)
        for step in range(done + 1, options.steps + 1):
            loss = train_step(state)
            if step % options.save_every == 0 or step == options.steps:
                manager.save(step, state)
                print(f"saved step {step}, loss {loss:.4f}", flush=True)

    digits = rt.Generator(1).integers(0, DIGITS, (500, LENGTH))
    is_right = rt.equal(rt.argmax(logits(state["weights"], digits), -1), digits[:, ::-1])
    print(f"accuracy on new sequences: {rt.mean(rt.cast(is_right, 'float32')):.1%}")
    stored = b"".join(weight.numpy().tobytes() for weight in state["weights"].values())
    print(f"SHA-256 of the weights: {hashlib.sha256(stored).hexdigest()}")


if __name__ == "__main__":
    main()
