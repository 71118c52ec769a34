"""The objects of these tests.

Run with release 8cec030 on the path and `KERAS_BACKEND=torch`, this wrote `release/`.
"""

import sys
from pathlib import Path

import equinox as eqx
import jax
import optax
from flax import nnx

from modfs import checkpoint

RELEASE = Path(__file__).with_name("release")


class Tied(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Linear(2, 2, rngs=rngs)
        self.head = self.embed
        self.rest = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])
        self.rest[0].kernel = self.embed.kernel
        self.table = nnx.data(jax.numpy.full(2, seed))

    def __call__(self, x):
        return self.head(self.rest[1](self.rest[0](self.embed(x)))) + self.table


def flax_state(seed):
    model = Tied(seed)
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}


def mlp(seed):
    return eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(seed))


if __name__ == "__main__":
    import keras

    layer = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, kernel_initializer="ones")])
    checkpoint.save(RELEASE / "keras", layer)
    checkpoint.save(RELEASE / "flax", flax_state(1))
    checkpoint.save(RELEASE / "equinox", eqx.filter(mlp(1), eqx.is_array))
    print(sys.modules["modfs"].__file__)
