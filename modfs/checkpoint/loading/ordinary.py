"""Turning saved plain values back into the classes that a target has."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.selection import places
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.format.tree import as_container, fill
from modfs.checkpoint.format.values import is_plain_value
from modfs.checkpoint.frameworks.flatten import flatten
from modfs.checkpoint.frameworks.objects import Parts

NUMBER = int | float | complex | np.number | np.bool_


def value_like(saved: Any, target: Any) -> Any:
    """Return a saved plain value as one of the target's class, or raise `ValueError`."""
    if next(places(saved), None):
        raise ValueError
    value = fill(saved, _no_tensor)
    if isinstance(target, Enum):
        return _member(type(target), value)
    if isinstance(target, set | frozenset) and isinstance(value, set | frozenset):
        return type(target)(members_like(value, target))
    are_paths = isinstance(target, PurePath) and isinstance(value, PurePath)
    if value is None or are_paths or isinstance(target, type(value)):
        return value
    raise ValueError


def _no_tensor(tensor: StoredTensor) -> Any:
    raise AssertionError(tensor.name)


def _member(cls: type[Enum], value: Any) -> Enum | None:
    try:
        return cls(value)
    except (TypeError, ValueError):  # Its value may have been saved as a plainer one.
        tree = flatten(value).tree
        found = next((member for member in cls if flatten(member).tree == tree), None)
    if found is None and value is not None:
        raise ValueError(f"{value!r:.80} is not a value of {cls.__name__}")
    return found


def members_like(values: Iterable[Any], examples: Iterable[Any]) -> list[Any]:
    """Return keys or a set's members, as members of the enum of which all the examples are."""
    classes = set(map(type, examples))
    if len(classes) == 1 and issubclass(cls := classes.pop(), Enum):
        return [_member(cls, value) for value in values]
    return list(values)


def saved_key(key: Any) -> Any:
    """Return a target's key as it is saved."""
    if isinstance(key, Enum):
        return saved_key(key.value)
    return tuple(map(saved_key, key)) if isinstance(key, tuple) else key


def record_parts(value: Any) -> Parts | None:
    """Take apart a dataclass or a namespace. Its copy is made without calling `__init__`."""
    if is_dataclass(value) and not isinstance(value, type):
        children = {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}
        unset = [field.name for field in fields(value) if field.name not in children]
    elif isinstance(namespace := as_container(value), dict):
        children, unset = dict(namespace), []
    else:
        return None

    def rebuild(values: dict[Any, Any]) -> Any:
        result = copy.copy(value)
        for name, child in values.items():
            object.__setattr__(result, name, child)  # It may be frozen.
        return result

    return Parts(children, rebuild, lambda saved: children | {n: None for n in unset if n in saved})


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a live or a saved value is free of arrays and of objects that have state."""
    if isinstance(value, Enum) or is_plain_value(value):
        return True
    if depth > MAX_DEPTH or type(value) is StoredTensor or hasattr(value, "state_dict"):
        return False
    if isinstance(value, dict | list | tuple):
        children = value.values() if isinstance(value, dict) else value
        return all(is_plain(child, depth + 1) for child in children)
    if parts := record_parts(value):
        return is_plain(parts.children, depth + 1)
    return (items := as_container(value)) is not None and is_plain(items, depth + 1)


def pattern_of(examples: Iterable[Any]) -> Any:
    """Return the target for each item of a container whose length is data. None takes any."""
    items = list(examples)
    is_alike = len(set(map(type, items))) == 1
    has_class = is_alike and (isinstance(items[0], Enum) or is_dataclass(items[0]))
    return items[0] if has_class and is_plain(items[0]) else None
