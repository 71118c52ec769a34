"""The classes that are registered with JAX, among them Equinox's modules and Flax NNX's."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import jax
import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.frameworks.objects import Parts

_FUNCTIONS = (functools.partial, np.ufunc, jax.custom_jvp, jax.custom_vjp, jax.numpy.ufunc, type)


def pytree_parts(value: Any) -> Parts | None:
    nnx = sys.modules.get("flax.nnx")
    is_root = iter([True])
    structure: Any
    pairs, structure = jax.tree_util.tree_flatten_with_path(
        value, is_leaf=lambda _: not next(is_root, False)
    )
    if structure.node_data() is None:
        return _graph_parts(nnx, value) if nnx and _is_nnx_object(nnx, value) else None
    live = {_plain_key(key): child for (key,), child in pairs}
    if len(live) < len(pairs):
        live = dict(enumerate(child for _, child in pairs))
    is_live = nnx is not None and (isinstance(value, nnx.Variable) or _is_nnx_object(nnx, value))

    def rebuild(children: dict[Any, Any]) -> Any:
        rebuilt = structure.unflatten([children.get(key, child) for key, child in live.items()])
        if not is_live:
            return rebuilt
        if hasattr(type(value), "update_from_state"):
            value.update_from_state(rebuilt)
        else:
            vars(value).update(vars(rebuilt))
        return value

    def expect(saved: dict[Any, Any]) -> dict[Any, Any]:
        # NNX's own bookkeeping holds no state, and `nnx.state` leaves it out.
        return {
            key: child for key, child in live.items() if key in saved or key != "_pytree__state"
        }

    return Parts(_without_functions(live, 0), rebuild, expect, is_live)


def _is_nnx_object(nnx: Any, value: Any) -> bool:
    return isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object)


def _graph_parts(nnx: Any, value: Any) -> Parts:
    """Take apart an object of NNX that has declined to be a pytree."""

    def rebuild(children: dict[Any, Any]) -> Any:
        nnx.update(value, children)
        return value

    return Parts(dict(nnx.state(value).raw_mapping), rebuild, is_live=True)


def _without_functions(value: Any, depth: int) -> Any:
    """A function is a part of the model's code, which the target brings. None marks its place."""
    if depth <= MAX_DEPTH and type(value) is dict:
        return {key: _without_functions(child, depth + 1) for key, child in value.items()}
    if depth <= MAX_DEPTH and type(value) in (list, tuple):
        return type(value)(_without_functions(child, depth + 1) for child in value)
    if not callable(value) or not jax.tree_util.all_leaves([value]):
        return value
    return None if inspect.isroutine(value) or isinstance(value, _FUNCTIONS) else value


def _plain_key(entry: Any) -> str | int:
    key = next((getattr(entry, a) for a in ("name", "key", "idx") if hasattr(entry, a)), entry)
    return key if type(key) in (str, int) else str(key)
