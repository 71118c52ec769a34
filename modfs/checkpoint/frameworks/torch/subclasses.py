"""Tensors that are made of other tensors, such as torchao's quantized ones.

One is saved as its inner tensors and a header. Its class comes from the target, and the name in the
header is only compared.
"""

from __future__ import annotations

import copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from modfs.checkpoint.frameworks.objects import AsSaved, Parts
from modfs.checkpoint.frameworks.torch.arrays import is_made_of_tensors
from modfs.checkpoint.frameworks.torch.meta import become

HEADER = "__tensor_subclass__"
_PLAIN = (type(None), bool, int, float, str, bytes)


def subclass_parts(tensor: Any) -> Parts | None:
    if not is_made_of_tensors(type(tensor)):
        return None
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    header = {
        "type": f"{type(tensor).__name__} of {tensor.dtype}{list(tensor.shape)}",
        "context": _described(context),
    }

    def expect(saved: dict[Any, Any]) -> dict[Any, Any] | str:
        was = saved.get(HEADER)
        if not isinstance(was, dict) or was.get("type") != header["type"]:
            label = was.get("type") if isinstance(was, dict) else "dict"
            return f"saved as {label!s:.200}, and the target is {header['type']}"
        try:
            _merged(context, was.get("context"))
        except ValueError as error:
            return str(error)
        return inner | {HEADER: AsSaved}

    def rebuild(children: dict[Any, Any]) -> Any:
        saved = children.pop(HEADER)["context"]
        if saved == header["context"] and all(children[name] is inner[name] for name in names):
            return tensor
        rebuilt = type(tensor).__tensor_unflatten__(
            children, _merged(context, saved), tensor.shape, tensor.stride()
        )
        return become(tensor, rebuilt)

    return Parts(inner | {HEADER: header}, rebuild, expect, is_live=True)


def _attributes(value: Any) -> dict[str, Any] | None:
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    has_no_text = repr(value) == object.__repr__(value)
    return vars(value) if has_no_text and hasattr(value, "__dict__") else None


def _described(value: Any) -> Any:
    """Return a context as plain values, with text for what only the target can supply."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _described(child) for key, child in value.items()}
    if isinstance(value, torch.device):
        return None
    if (attributes := _attributes(value)) is not None:
        return {type(value).__name__: _described(attributes)}
    return getattr(value, "__qualname__", None) or repr(value)


def _merged(live: Any, saved: Any) -> Any:
    """Return the live context with the saved plain values, or raise `ValueError`."""
    described = _described(live)
    if described == saved:
        return live
    if type(live) in _PLAIN and type(saved) in _PLAIN:
        return saved
    if isinstance(live, list | tuple) and isinstance(saved, list) and len(live) == len(saved):
        cls: Any = type(live)
        return getattr(cls, "_make", cls)(list(map(_merged, live, saved)))
    if isinstance(described, dict) and isinstance(saved, dict) and described.keys() == saved.keys():
        if isinstance(live, dict):
            return {key: _merged(child, saved[str(key)]) for key, child in live.items()}
        result = copy.copy(live)
        for name, child in _merged(_attributes(live), *saved.values()).items():
            object.__setattr__(result, name, child)
        return result
    raise ValueError(f"saved with {saved!r:.200}, and the target has {described!r:.200}")
