"""Picking parts of a skeleton by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from modfs.checkpoint.format.names import join
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.format.tree import RankValues, with_metadata
from modfs.checkpoint.per_rank import PerRank
from modfs.errors import InvalidArgument, NotFound

_NOTHING: Any = object()
_MAX_SUGGESTED_FROM = 5000


def select(skeleton: Any, keys: Iterable[str], uri: str) -> Any:
    """Keep the tensors and subtrees that `keys` names, and the containers above them.

    A list or tuple that is kept only in part becomes a dict, so that positions stay true.
    """
    wanted = set(keys)
    found: set[str] = set()
    seen: set[StoredTensor] = set()
    names: list[str] = []

    def prune(node: Any, name: str | None, inside: bool) -> Any:
        # A tensor is stored under the name of its first place, escaped if need be.
        if isinstance(node, StoredTensor) and node not in seen:
            seen.add(node)
            name = node.name
        if name is not None:
            names.append(name)
            matches = wanted.intersection(_lineage(name))
            found.update(matches)
            inside = inside or bool(matches)
        kept = {
            key: part
            for key, child in _children(node)
            if (part := prune(child, join(name, key), inside)) is not _NOTHING
        }
        if inside:
            return node
        if kept and hasattr(node, "_metadata"):
            return with_metadata(kept.items(), node._metadata)
        return kept or _NOTHING

    result = prune(skeleton, None, inside=False)
    if missing := sorted(wanted - found):
        near = difflib.get_close_matches(missing[0], names[:_MAX_SUGGESTED_FROM], n=1)
        hint = f"; the nearest name is {near[0]!r}" if near else ""
        raise NotFound(f"the checkpoint has no {', '.join(map(repr, missing))}{hint}", uri)
    return {} if result is _NOTHING else result


def select_rank(node: Any, rank: int, size: int, uri: str, name: str | None = None) -> Any:
    """Keep, of the values that were saved for each rank, this rank's."""
    if type(node) is RankValues:
        if len(node) != size:
            raise InvalidArgument(
                f"{name or 'the state'!r} was saved for each of {len(node)} ranks, not "
                f"{size}; leave it out with keys=, or load without group= to get every rank's",
                uri,
            )
        return PerRank(node[rank])
    kept = {
        key: select_rank(child, rank, size, uri, join(name, key)) for key, child in _children(node)
    }
    if hasattr(node, "_metadata"):
        return with_metadata(kept.items(), node._metadata)
    if isinstance(node, list | tuple):
        return type(node)(kept.values())
    return kept if isinstance(node, dict) else node


def places(node: Any, name: str | None = None) -> Iterator[tuple[str, StoredTensor]]:
    """Yield each place of a skeleton that holds a tensor, in order."""
    if isinstance(node, StoredTensor):
        yield node.name if name is None else name, node
        return
    for key, child in _children(node):
        yield from places(child, join(name, key))
    if hasattr(node, "_metadata"):
        yield from places(node._metadata, join(name, "_metadata"))


def tensors_in(skeleton: Any) -> list[StoredTensor]:
    """Return a skeleton's tensors, each once, in the order of their first places."""
    return list(dict.fromkeys(tensor for _, tensor in places(skeleton)))


def subtree(selected: Any, key: str) -> Any:
    """Make `key` the root of what `select` kept for it. A lone leaf keeps its last name."""
    found: dict[Any, Any] = {}

    def search(node: Any, parent: str | None) -> None:
        for step, child in _children(node):
            name = join(parent, step)
            if name == key:
                found[None if isinstance(child, dict | list | tuple) else step] = child
            elif name.startswith(f"{key}/"):  # One key of a flat dict holds several steps.
                found[name.removeprefix(f"{key}/")] = child
            elif key.startswith(f"{name}/"):
                search(child, name)

    search(selected, None)
    if None in found and len(found) == 1:
        return found[None]
    return found if found and None not in found else selected


def leaves(node: Any, name: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yield each tensor and plain value of a skeleton, by the name of its place."""
    if not isinstance(node, dict | list | tuple):
        yield "tensor" if name is None else name, node
    for key, child in _children(node):
        yield from leaves(child, join(name, key))


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    if type(node) is PerRank:
        return [("value", node.value)]
    return enumerate(node) if isinstance(node, list | tuple) else ()


def _lineage(name: str) -> Iterator[str]:
    """Yield `a/b/c`, `a/b` and `a`. One key may hold several of these steps."""
    separator = "/"
    while separator:
        yield name
        name, separator, _ = name.rpartition("/")
