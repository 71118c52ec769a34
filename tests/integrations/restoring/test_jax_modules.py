import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx

from modfs import checkpoint
from modfs.errors import InvalidArgument
from tests.checkpoint.support import restored
from tests.integrations.restoring.models import RELEASE, Tied, flax_state, mlp

X = np.ones(2, "f4")


def train(state):
    loss, gradients = nnx.value_and_grad(lambda model: model(X).sum())(state["model"])
    state["optimizer"].update(state["model"], gradients)
    return float(loss)


@pytest.mark.parametrize("make", [flax_state, lambda n: nnx.eval_shape(lambda: flax_state(n))])
def test_flax_modules_are_restored_in_place_and_keep_their_ties(tmp_path, make):
    old, new = flax_state(1), make(2)
    train(old)
    model, kernel = new["model"], new["model"].embed.kernel
    assert restored(tmp_path, old, new)["model"] is model
    assert model.head is model.embed
    assert model.rest[0].kernel is model.embed.kernel is kernel
    assert [train(new) for _ in range(3)] == [train(old) for _ in range(3)]


def test_a_flax_tie_cannot_take_two_values(tmp_path):
    apart = Tied(1)
    apart.head = nnx.Linear(2, 2, rngs=nnx.Rngs(5))
    with pytest.raises(InvalidArgument, match="saved apart"):
        restored(tmp_path, apart, Tied(2))


def test_a_flax_module_that_is_no_pytree_restores(tmp_path):
    class Graph(nnx.Module, pytree=False):
        def __init__(self, seed):
            self.layers = [nnx.Linear(2, 2, rngs=nnx.Rngs(seed))]

    target = Graph(2)
    assert restored(tmp_path, Graph(1), target) is target
    np.testing.assert_array_equal(target.layers[0](X), Graph(1).layers[0](X))


def test_a_flax_state_is_a_target(tmp_path):
    model = Tied(2)
    nnx.update(model, restored(tmp_path, nnx.state(Tied(1)), nnx.state(model)))
    np.testing.assert_array_equal(model(X), Tied(1)(X))


@pytest.mark.parametrize("make", [mlp, lambda seed: eqx.filter_eval_shape(mlp, seed)])
def test_equinox_modules_get_their_functions_from_the_target(tmp_path, make):
    assert eqx.tree_equal(restored(tmp_path, mlp(1), make(2)), mlp(1))


def test_equinoxs_layers_and_their_state_round_trip(tmp_path):
    def make(seed):
        layers = [mlp(seed), eqx.nn.Lambda(jax.nn.gelu), eqx.nn.BatchNorm(2, "b", mode="batch")]
        return eqx.nn.Sequential([*layers, eqx.nn.Dropout(seed / 10)])

    old, new = (eqx.nn.make_with_state(make)(seed) for seed in (1, 2))
    assert eqx.tree_equal(restored(tmp_path, old, new), old)


def test_what_the_release_wrote_restores():
    assert train(checkpoint.restore(RELEASE / "flax", flax_state(2))) == train(flax_state(1))
    assert eqx.tree_equal(checkpoint.restore(RELEASE / "equinox", mlp(2)), mlp(1))
