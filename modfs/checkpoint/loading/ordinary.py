"""Turning saved plain values back into the classes that a target has."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.selection import places
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.format.tree import as_container, fill
from modfs.checkpoint.format.values import is_plain_value
from modfs.checkpoint.frameworks.flatten import flatten
from modfs.checkpoint.frameworks.lookup import parts_of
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


def members_like(values: Iterable[Any], examples: Collection[Any]) -> list[Any]:
    """Return keys or a set's members, with the enums that the examples have."""
    pattern = pattern_of(examples)
    known = {saved_key(each): each for each in examples if isinstance(each, Enum)}
    if pattern is None:
        return [known.get(value, value) for value in values]
    return [_with_enums(pattern, value) for value in values]


def _with_enums(pattern: Any, value: Any) -> Any:
    if isinstance(pattern, Enum):
        return _member(type(pattern), value)
    return (isinstance(pattern, tuple) and _map_fields(_with_enums, pattern, value)) or value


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
        for name in list(getattr(result, "__dict__", ())):
            if isinstance(getattr(type(value), name, None), cached_property):
                del vars(result)[name]  # It was computed from the old fields.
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


def pattern_of(examples: Iterable[Any], depth: int = 0) -> Any:
    """Return the target for each item of a container whose length is data. None takes any.

    It has the classes on which the examples agree, and none of their arrays.
    """
    items = list(examples)
    if len(set(map(type, items))) != 1 or depth > MAX_DEPTH:
        return None
    first = items[0]
    if isinstance(first, Enum) or (is_dataclass(first) and is_plain(first)):
        return first
    if is_dataclass(first) and (parts := record_parts(first)):
        if hasattr(first, "state_dict") or parts_of(first):  # It is not saved by its fields.
            return None
        columns = {name: [getattr(item, name, None) for item in items] for name in parts.children}
        return parts.rebuild({name: pattern_of(each, depth + 1) for name, each in columns.items()})
    if isinstance(first, tuple) and len(set(map(len, items))) == 1:
        patterns = tuple(pattern_of(each, depth + 1) for each in zip(*items, strict=True))
        if hasattr(first, "_make"):
            return first._make(patterns)
        return patterns if any(each is not None for each in patterns) else None
    return None


def patterns_for(saved: Iterable[Any], examples: Iterable[Any]) -> list[Any]:
    """Return a target for each saved item. A part unlike the examples comes back as it is."""
    pattern = pattern_of(examples)
    return [_fitted(pattern, item) for item in saved]


def _fitted(pattern: Any, saved: Any) -> Any:
    if not isinstance(pattern, tuple):
        return None if saved is None and not isinstance(pattern, Enum) else pattern
    return _map_fields(_fitted, pattern, saved)


def _map_fields(function: Callable[[Any, Any], Any], pattern: tuple[Any, ...], value: Any) -> Any:
    """Return a tuple of the pattern's class, or None if the value is no tuple of its length."""
    if not isinstance(value, tuple) or len(value) != len(pattern):
        return None
    return getattr(pattern, "_make", tuple)(map(function, pattern, value))
