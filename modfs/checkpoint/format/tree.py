"""The tree of a state, as the index holds it.

A *skeleton* is a state that has a `StoredTensor` in the place of each array. Each of its containers
is a dict, a list or a tuple, and each other leaf is a plain value.
"""

from __future__ import annotations

from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from sys import maxsize
from types import SimpleNamespace
from typing import Any

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.format.values import Deferred, decode_value
from modfs.checkpoint.per_rank import PerRank

NAMESPACES: dict[str, type] = {cls.__name__: cls for cls in (Namespace, SimpleNamespace)}


class RankValues(list[Any]):
    """In a skeleton, one value for each of the ranks that saved it."""


class StoredDeque(list[Any]):
    """In a skeleton, a deque."""

    def __init__(self, children: Iterable[Any], maxlen: int | None) -> None:
        super().__init__(children)
        self.maxlen = maxlen


class StoredNamespace(dict[str, Any]):
    """In a skeleton, the attributes of an object of one of the `NAMESPACES`."""

    def __init__(self, items: Iterable[tuple[str, Any]], cls: type) -> None:
        super().__init__(items)
        self.cls = cls


def as_container(value: Any) -> StoredDeque | StoredNamespace | None:
    """Return a live deque or namespace as a skeleton holds it, with the same children."""
    if isinstance(value, deque):
        return StoredDeque(value, value.maxlen)
    cls = next((cls for cls in NAMESPACES.values() if isinstance(value, cls)), None)
    return None if cls is None else StoredNamespace(vars(value).items(), cls)


def with_children(container: Any, children: dict[Any, Any]) -> Any:
    """Return a container of a skeleton that is like this one, and has these children."""
    if type(container) is StoredNamespace:
        return StoredNamespace(children.items(), container.cls)
    if type(container) is StoredDeque:
        return StoredDeque(children.values(), container.maxlen)
    if hasattr(container, "_metadata"):
        return with_metadata(children.items(), container._metadata)
    return children if isinstance(container, dict) else type(container)(children.values())


def with_metadata(items: Iterable[tuple[Any, Any]], metadata: Any) -> dict[Any, Any]:
    """Return a dict as `torch.nn.Module.state_dict` makes them."""
    result = OrderedDict(items)
    vars(result)["_metadata"] = metadata
    return result


def decode(node: Any, tensors: Sequence[StoredTensor], depth: int = 0) -> Any:
    """Return the skeleton that JSON stands for, or raise `ValueError`."""
    if type(node) is list:
        (number,) = node
        if type(number) is not int or not 0 <= number < len(tensors):
            raise ValueError(f"there is no tensor {number!r:.80}")
        return tensors[number]
    if type(node) is not dict:
        return node
    if depth > MAX_DEPTH:
        raise ValueError(f"the tree is nested more than {MAX_DEPTH} deep")

    def children(nodes: list[Any]) -> list[Any]:
        return [decode(child, tensors, depth + 1) for child in nodes]

    match node:
        case {"dict": list(values), "keys": list(keys)}:
            items = _items(keys, children(values), {str, int, tuple}, depth)
            if "metadata" not in node:
                return items
            return with_metadata(items.items(), decode(node["metadata"], tensors, depth + 1))
        case {"list": list(values)}:
            return children(values)
        case {"tuple": list(values)}:
            return tuple(children(values))
        case {"ranks": list(values)}:
            return RankValues(children(values))
        case {"deque": list(values), "maxlen": maxlen}:
            maxlen = decode(maxlen, (), depth)
            if maxlen is not None and not (
                type(maxlen) is int and len(values) <= maxlen <= maxsize
            ):
                raise ValueError("a deque's maxlen is not a length that holds it")
            return StoredDeque(children(values), maxlen)
        case {"namespace": list(values), "keys": list(keys), "class": str(cls)} if (
            cls in NAMESPACES
        ):
            items = _items(keys, children(values), {str}, depth)
            return StoredNamespace(items.items(), NAMESPACES[cls])
        case {"set": list(members)}:
            return _members(members, depth)
        case {"frozenset": list(members)}:
            return frozenset(_members(members, depth))
    return decode_value(node)


def _items(nodes: list[Any], values: list[Any], types: set[type], depth: int) -> dict[Any, Any]:
    keys = [key if type(key) is str else decode(key, (), depth + 1) for key in nodes]
    if odd := set(map(type, keys)) - types:
        raise ValueError(f"a key is of the type {odd.pop().__name__}")
    try:
        items = dict(zip(keys, values, strict=True))
    except TypeError:
        raise ValueError("a key holds a list, a dict or a set") from None
    if len(items) < len(keys):
        raise ValueError("two keys are the same as plain values")
    return items


def _members(nodes: list[Any], depth: int) -> set[Any]:
    members = [decode(node, (), depth + 1) for node in nodes]
    try:
        found = set(members)
    except TypeError:
        raise ValueError("a member of a set is, or holds, a list, a dict or a set") from None
    if len(found) < len(members):
        raise ValueError("two members of a set are the same as plain values")
    return found


def fill(skeleton: Any, array_for: Callable[[StoredTensor], Any]) -> Any:
    """Return the state that a skeleton stands for, with an array in the place of each tensor."""
    cls = type(skeleton)
    if cls is StoredTensor:
        return array_for(skeleton)
    if isinstance(skeleton, dict):
        items = {
            fill(key, array_for) if type(key) is tuple else key: (
                array_for(child) if type(child) is StoredTensor else fill(child, array_for)
            )
            for key, child in skeleton.items()
        }
        if isinstance(skeleton, StoredNamespace):
            namespace = skeleton.cls()
            vars(namespace).update(items)
            return namespace
        if hasattr(skeleton, "_metadata"):
            return with_metadata(items.items(), fill(skeleton._metadata, array_for))
        return items
    if isinstance(skeleton, list):
        children = [fill(child, array_for) for child in skeleton]
        return deque(children, skeleton.maxlen) if isinstance(skeleton, StoredDeque) else children
    if cls in (tuple, set, frozenset):
        return cls([fill(child, array_for) for child in skeleton])
    if cls is PerRank:
        return PerRank(fill(skeleton.value, array_for))
    return skeleton.build() if cls is Deferred else skeleton
