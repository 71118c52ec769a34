"""Picking parts of a skeleton by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from modfs.checkpoint.format.names import Place, join
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.format.tree import RankValues, with_children
from modfs.checkpoint.per_rank import PerRank
from modfs.errors import InvalidArgument, NotFound

_NOTHING: Any = object()
_MAX_SUGGESTED_FROM = 5000
_MAX_SUGGESTED_LENGTH = 500


class _Wanted:
    """Names, as a tree of their steps. A walk follows it, and so never spells a place's name."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.below: dict[str, _Wanted] = {}

    def add(self, name: str) -> None:
        node = self
        for step in name.split("/"):
            node = node.below.setdefault(step, _Wanted())
        node.name = name

    def follow(self, key: str) -> tuple[_Wanted, list[str]]:
        """Return what is wanted below a key, which may hold several steps, and the names passed."""
        node, passed = self, []
        for step in key.split("/") if self.below else [key]:
            node = node.below.get(step, _UNWANTED)
            if node is _UNWANTED:
                break
            if node.name is not None:
                passed.append(node.name)
        return node, passed


_UNWANTED = _Wanted()


def key_names(keys: str | Iterable[str] | None, uri: str) -> list[str] | None:
    """Return a call's `keys=` as a list, or None for everything."""
    if keys is None:
        return None
    names = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgument("keys are names such as 'optimizer/state/0'", uri)
    return names


def select(skeleton: Any, keys: Iterable[str], uri: str) -> Any:
    """Keep the tensors and subtrees that `keys` names, and the containers above them.

    A list or tuple that is kept only in part becomes a dict, so that positions stay true.
    """
    missing = set(keys)
    root = _Wanted()
    for key in missing:
        root.add(key)
    seen: set[StoredTensor] = set()
    candidates: list[Place] = []

    def prune(node: Any, place: Place | None, wanted: _Wanted, inside: bool) -> Any:
        # A tensor is stored under the name of its first place, escaped if need be.
        if isinstance(node, StoredTensor) and node not in seen:
            seen.add(node)
            place, wanted = Place(None, node.name), root
        if place:
            if len(candidates) < _MAX_SUGGESTED_FROM and place.length <= _MAX_SUGGESTED_LENGTH:
                candidates.append(place)
            wanted, matches = wanted.follow(place.step)
            missing.difference_update(matches)
            inside = inside or bool(matches)
        kept = {
            key: part
            for key, child in _children(node)
            if (part := prune(child, Place(place, key), wanted, inside)) is not _NOTHING
        }
        if inside:
            return node
        if kept and isinstance(node, dict):
            return with_children(node, kept)
        return kept or _NOTHING

    result = prune(skeleton, None, root, inside=False)
    if missing:
        near = difflib.get_close_matches(min(missing), [str(place) for place in candidates], n=1)
        hint = f"; the nearest name is {near[0]!r}" if near else ""
        raise NotFound(f"the checkpoint has no {', '.join(map(repr, sorted(missing)))}{hint}", uri)
    return {} if result is _NOTHING else result


def select_rank(node: Any, rank: int, size: int, uri: str, place: Place | None = None) -> Any:
    """Keep, of the values that were saved for each rank, this rank's."""
    if type(node) is RankValues:
        if len(node) != size:
            name = str(place or "") or "the state"
            raise InvalidArgument(
                f"{name!r} was saved for each of {len(node)} ranks, not "
                f"{size}; leave it out with keys=, or load without group= to get every rank's",
                uri,
            )
        return PerRank(node[rank])
    kept = {
        key: select_rank(child, rank, size, uri, Place(place, key))
        for key, child in _children(node)
    }
    return with_children(node, kept) if isinstance(node, dict | list | tuple) else node


def places(node: Any, place: Place | None = None) -> Iterator[tuple[Place, StoredTensor]]:
    """Yield each place of a skeleton that holds a tensor, in order."""
    if isinstance(node, StoredTensor):
        yield place or Place(None, node.name), node
        return
    for key, child in _children(node):
        yield from places(child, Place(place, key))
    if hasattr(node, "_metadata"):
        yield from places(node._metadata, Place(place, "_metadata"))


def tensors_in(skeleton: Any) -> list[StoredTensor]:
    """Return a skeleton's tensors, each once, in the order of their first places."""
    return list(dict.fromkeys(tensor for _, tensor in places(skeleton)))


def subtree(selected: Any, key: str) -> Any:
    """Make `key` the root of what `select` kept for it. A lone leaf keeps its last name."""
    found: dict[Any, Any] = {}

    def search(node: Any, rest: str) -> None:
        above = f"{rest}/"
        for step, child in _children(node):
            name = join(None, step)
            if name == rest:
                found[None if isinstance(child, dict | list | tuple) else step] = child
            elif name.startswith(above):  # One key of a flat dict holds several steps.
                found[name.removeprefix(above)] = child
            elif rest.startswith(f"{name}/"):
                search(child, rest[len(name) + 1 :])

    search(selected, key)
    if None in found and len(found) == 1:
        return found[None]
    return found if found and None not in found else selected


def leaves(node: Any, place: Place | None = None) -> Iterator[tuple[Place, Any]]:
    """Yield each tensor and plain value of a skeleton, with its place."""
    if not isinstance(node, dict | list | tuple):
        yield place or Place(None, "tensor"), node
    for key, child in _children(node):
        yield from leaves(child, Place(place, key))


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    if type(node) is PerRank:
        return [("value", node.value)]
    return enumerate(node) if isinstance(node, list | tuple) else ()
