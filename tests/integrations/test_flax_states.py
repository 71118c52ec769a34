"""What Orbax and Flax saved goes back into the objects that it was saved from."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

from modfs import checkpoint

ADAM = optax.adam(0.1)


def with_orbax(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


def with_flax(path, state):
    path.write_bytes(serialization.to_bytes(state))


def assert_equal(actual, expected):
    assert jax.tree.all(jax.tree.map(jnp.array_equal, actual, expected))


@pytest.mark.parametrize("save", [with_orbax, with_flax])
def test_a_train_state_restores_with_its_optimizer(tmp_path, save):
    fresh = TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=ADAM)
    trained = fresh.apply_gradients(grads={"w": jnp.arange(3.0)})
    save(tmp_path / "saved", trained)
    assert_equal(checkpoint.restore(tmp_path / "saved", fresh), trained)


def test_keys_that_are_numbers_find_their_places(tmp_path):
    saved, fresh = (nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(n)))) for n in (0, 1))
    with_orbax(tmp_path / "saved", saved)
    assert_equal(checkpoint.restore(tmp_path / "saved", fresh), saved)


def test_a_module_takes_the_state_that_orbax_saved_of_one(tmp_path):
    def make(seed):
        return nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.relu)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(make(0)))
    checkpoint.restore(tmp_path / "state", target := make(1))
    assert_equal(target.layers[0].kernel[...], make(0).layers[0].kernel[...])
    assert target.layers[1] is nnx.relu
