"""The objects that hold state and have no `state_dict`: random generators and JAX's pytrees."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from modfs.checkpoint.format.tensors import StoredTensor


class AsSaved:
    """In a target, takes whatever was saved, as `load` returns it."""


class RandomState(NamedTuple):
    """Access to the state of a live generator."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def random_state(value: Any) -> RandomState | None:
    """Recognize a generator, or a module that stands for its global one."""
    if value is random or (
        isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    ):
        return RandomState(value.getstate, value.setstate)
    if value is np.random or isinstance(value, np.random.RandomState):
        return RandomState(lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        return random_state(value.bit_generator)
    if isinstance(value, np.random.BitGenerator):
        return RandomState(lambda: value.state, lambda state: setattr(value, "state", state))
    if torch := sys.modules.get("torch"):
        if value is torch.random:
            value = torch.default_generator
        if isinstance(value, torch.Generator):
            return RandomState(value.get_state, lambda s: value.set_state(torch.as_tensor(s)))
    return None


def algorithm_of(state: Any) -> str | None:
    """Name the generator that a live or a stored state is for."""
    match state:
        case (int(), tuple(), float() | None):
            return "Python's generator"
        case {"bit_generator": str(name)} | (str(name), _, _, _, _):
            return f"NumPy's {name}"
        case StoredTensor(spec=spec) if spec.dtype == "uint8":
            return f"a PyTorch generator of {spec.nbytes} bytes"
        case _ if hasattr(state, "nbytes"):
            return f"a PyTorch generator of {state.nbytes} bytes"
    return None


class PytreeNode(NamedTuple):
    """One level of a class that is registered with JAX."""

    children: dict[Any, Any]
    rebuild: Callable[[Iterable[Any]], Any]


def pytree_node(value: Any) -> PytreeNode | None:
    if not (jax := sys.modules.get("jax")):
        return None
    is_root = iter([True])
    pairs, structure = jax.tree_util.tree_flatten_with_path(
        value, is_leaf=lambda _: not next(is_root, False)
    )
    if structure.node_data() is None:
        return None
    children = {_plain_key(key): child for (key,), child in pairs}
    if len(children) < len(pairs):
        children = dict(enumerate(child for _, child in pairs))
    return PytreeNode(children, structure.unflatten)


def _plain_key(entry: Any) -> str | int:
    key = next((getattr(entry, a) for a in ("name", "key", "idx") if hasattr(entry, a)), entry)
    return key if type(key) in (str, int) else str(key)
