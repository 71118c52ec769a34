"""JAX runs in a process of its own: its devices are fixed at start, and its threads forbid fork."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import dataclasses, sys, traceback
import jax, jax.numpy as jnp, numpy as np, optax, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from modfs import checkpoint
from modfs.errors import InvalidArgument

def restored(state, into):
    checkpoint.save(root, state)
    return checkpoint.restore(root, into)

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Training:
    params: dict
    moments: tuple
    label: str = dataclasses.field(metadata={"static": True})

def optax_states_and_custom_nodes_are_rebuilt():
    def begin(value):
        params = {"w": jnp.full((2, 2), value, "bfloat16")}
        return Training(params, optax.adamw(0.1).init(params), "run")
    state = begin(3)
    _, state.moments = optax.adamw(0.1).update(state.params, state.moments, state.params)
    result = restored(state, begin(0))
    assert jax.tree.structure(result) == jax.tree.structure(state)
    for new, old in zip(jax.tree.leaves(result), jax.tree.leaves(state)):
        assert isinstance(new, jax.Array) and new.dtype == old.dtype
        assert new.tobytes() == old.tobytes()
    assert list(checkpoint.load(root, keys="params/w")) == ["params"]

def replacements_are_placed_like_the_target():
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
    target = [jax.device_put(jnp.zeros(4), sharding), jnp.zeros(4), jnp.asarray(0.0)]
    values = jax.device_put(jnp.arange(4.0), sharding)
    sharded, free, weak = restored([values, values, jnp.asarray(2.0)], target)
    assert sharded.sharding == sharding and sharded.tolist() == free.tolist() == [0, 1, 2, 3]
    assert not free.committed and weak.weak_type and weak == 2
    assert checkpoint.load(root, device="cpu:1")[0].devices() == {jax.devices()[1]}

def typed_keys_give_the_same_numbers():
    key = jax.random.key(7, impl="rbg")
    results = [restored(key, jax.random.key(0, impl="rbg")), checkpoint.load(root)]
    for result in *results, checkpoint.load(root, framework="jax", device="cpu"):
        assert result.dtype == key.dtype and jax.random.bits(result) == jax.random.bits(key)
    assert checkpoint.load(root, framework="numpy").dtype == np.uint32
    with pytest.raises(InvalidArgument, match="retyped"):
        checkpoint.restore(root, jax.random.key(0, impl="unsafe_rbg"))

def float64_is_never_narrowed():
    with pytest.raises(InvalidArgument, match="retyped"):
        restored(np.full(2, 0.1), jnp.zeros(2))
    with pytest.raises(InvalidArgument, match="jax_enable_x64"):
        checkpoint.load(root, framework="jax")
    with jax.enable_x64(True):
        assert checkpoint.load(root, framework="jax").tolist() == [0.1, 0.1]
        target = jnp.zeros(2)
    assert checkpoint.restore(root, target).tolist() == [0.1, 0.1]

def abstract_arrays_are_targets():
    def make():
        return {"w": jnp.arange(4.0), "key": jax.random.key(7, impl="rbg"), "step": 3}
    target = jax.eval_shape(make)
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
    target["w"] = jax.ShapeDtypeStruct((4,), "bfloat16", sharding=sharding)
    checkpoint.save(root, make())
    assert list(checkpoint.compare(root, target).retyped) == ["w"]
    result = checkpoint.restore(root, target, cast=True)
    assert result["w"].sharding == sharding and result["w"].dtype == "bfloat16"
    assert result["w"].tolist() == [0, 1, 2, 3] and result["key"] == make()["key"]
    assert result["step"] == 3 and result["step"].weak_type

def a_function_in_a_pytree_comes_from_the_target():
    def begin(value):
        return Training({"w": jnp.full(2, value), "f": jax.nn.relu}, (jnp.tanh, abs), "run")
    result = restored(begin(1), begin(0))
    assert result.params["w"].all() and result.params["f"] is jax.nn.relu
    assert result.moments == (jnp.tanh, abs)

def a_donated_array_is_refused():
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(InvalidArgument, match="donated"):
        checkpoint.save(root, array)

root = sys.argv[1]
for rule in sys.argv[2:]:
    try:
        globals()[rule]()
        print("kept:", rule)
    except BaseException:
        traceback.print_exc()
"""
RULES = [
    "optax_states_and_custom_nodes_are_rebuilt",
    "replacements_are_placed_like_the_target",
    "typed_keys_give_the_same_numbers",
    "float64_is_never_narrowed",
    "abstract_arrays_are_targets",
    "a_function_in_a_pytree_comes_from_the_target",
    "a_donated_array_is_refused",
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    command = [sys.executable, "-c", SCRIPT, tmp_path_factory.mktemp("jax"), *RULES]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("rule", RULES)
def test_jax(outcome, rule):
    assert f"kept: {rule}" in outcome.stdout, outcome.stderr
