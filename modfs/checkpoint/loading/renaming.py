"""Taking a part of a skeleton and moving its entries, as `keys` and `rename` ask."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.names import join
from modfs.checkpoint.format.prefixes import Respelling, without_reserved
from modfs.checkpoint.format.selection import key_names, select, subtree
from modfs.checkpoint.format.tree import RankValues, with_metadata
from modfs.errors import InvalidArgument

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]

_SEPARATORS = ("/", ".")


class View(NamedTuple):
    """A skeleton as a restore is to see it."""

    skeleton: Any
    renamed: dict[str, str]
    """The keys that `rename` changed, by which an optimizer may know its parameters."""
    is_lone_leaf: bool
    """Whether one key named one leaf, which is in a dict under its last name."""


class Viewer:
    """Checks `keys` and `rename` once, and applies them to each skeleton that is opened."""

    def __init__(self, keys: str | Iterable[str] | None, rename: Rename | None, uri: str) -> None:
        self.keys = key_names(keys, uri)
        if isinstance(rename, Mapping):
            rename = _by_prefix(rename, uri) if rename else None
        elif rename is not None and not callable(rename):
            raise InvalidArgument("rename is a mapping of prefixes, or a function of a name", uri)
        self._rename, self._uri = rename, uri

    def view(self, skeleton: Any) -> View:
        is_lone_leaf = False
        if self.keys is not None:
            skeleton = select(skeleton, self.keys, self._uri)
            if len(set(self.keys)) == 1:
                key = self.keys[0]
                skeleton = subtree(skeleton, key)
                is_lone_leaf = isinstance(skeleton, dict) and [
                    key.endswith(join(None, step)) and not _children(child)
                    for step, child in skeleton.items()
                ] == [True]
        if self._rename is None or not _children(skeleton):
            return View(skeleton, {}, is_lone_leaf)
        mover = _Mover(self._rename, self._uri)
        return View(mover.move(skeleton), mover.renamed, is_lone_leaf)


def _by_prefix(prefixes: Mapping[str, str | None], uri: str) -> Callable[[str], str | None]:
    if not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in prefixes.items()
    ):
        raise InvalidArgument("rename maps each prefix to another, or to None", uri)
    table: dict[str, str | None] = dict(prefixes)
    lengths: list[int] = sorted(set(map(len, table)), reverse=True)

    def rename(saved: str) -> str | None:
        spellings = list(dict.fromkeys([saved, without_reserved(saved)]))
        for name, length in product(spellings, lengths):
            old, rest = name[:length], name[length:]
            ends_a_step = not rest or rest.startswith(_SEPARATORS)
            if len(old) == length and old in table and (ends_a_step or not old[-1:].isalnum()):
                if (new := table[old]) is None:
                    return None
                is_at_a_step = not new or new.endswith(_SEPARATORS)
                return new + rest[1:] if old and ends_a_step and is_at_a_step else new + rest
        return saved

    return rename


class Regrouped(dict[str, Any]):
    """A container that renaming made. Its keys are steps, and the target says what they stand for.

    The name `a/0` may be one key, or a key and a position in a list.
    """

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.versions: dict[str, Any] = {}
        self.odd_keys: dict[str, Any] = {}
        """The keys other than strings that steps were saved as."""

    def keyed_like(self, wanted: Collection[Any]) -> dict[Any, Any]:
        rest, found = self._copy(), {}
        for key in sorted(wanted, key=lambda key: -join(None, key).count("/")):
            if taken := rest._take(join(None, key).split("/")):
                (found[key],) = taken
        items = {key: found[key] for key in wanted if key in found}
        return self._with_versions(items | {rest._key(step): rest[step] for step in rest})

    def plain(self) -> dict[Any, Any]:
        return self._with_versions({self._key(step): ungrouped(self[step]) for step in self})

    def _key(self, step: str) -> Any:
        return self.odd_keys.get(step, step)

    def _with_versions(self, items: dict[Any, Any]) -> dict[Any, Any]:
        return with_metadata(items.items(), self.versions) if self.versions else items

    def _copy(self) -> Regrouped:
        result = Regrouped(
            (key, child._copy() if type(child) is Regrouped else child)
            for key, child in self.items()
        )
        result.versions, result.odd_keys = self.versions, self.odd_keys
        return result

    def _take(self, steps: list[str]) -> list[Any]:
        first, *rest = steps
        if first not in self or not rest:
            return [self.pop(first)] if first in self else []
        child = self[first]
        if not _children(child):
            return []
        if type(child) is not Regrouped:
            child = _regrouped(child)
        if taken := child._take(rest):
            self[first] = child
            if not child:
                del self[first]
        return taken


def ungrouped(node: Any) -> Any:
    """Return a node for which there is no target to say what its steps stand for."""
    return node.plain() if type(node) is Regrouped else node


def _regrouped(container: Any) -> Regrouped:
    result = Regrouped((join(None, key), child) for key, child in _children(container))
    result.odd_keys = {join(None, k): k for k, _ in _children(container) if type(k) is not str}
    if isinstance(metadata := getattr(container, "_metadata", None), dict):
        result.versions.update(metadata)
    return result


class _Move(NamedTuple):
    old: str
    new: str
    node: Any
    key: Any = None
    """In the container that it leaves."""
    versions: Mapping[str, Any] = {}


class _Mover:
    """Moves a container whole where it can, so that it keeps its type and its keys."""

    def __init__(self, rename: Callable[[str], str | None], uri: str) -> None:
        self.renamed: dict[str, str] = {}
        self._rename, self._uri = rename, uri
        self._origins: dict[str, str] = {}
        self._odd_parents: dict[str, Any] = {}

    def move(self, skeleton: Any) -> Any:
        root = Regrouped()
        moves, _ = self._moves(skeleton, "")
        if [(move.old, move.new) for move in moves] == [("", "")]:
            return skeleton
        for move in moves:
            self._insert(root, move.new.split("/") if move.new else [], move)
        return root

    def _moves(self, node: Any, name: str) -> tuple[list[_Move], bool]:
        """Return where a node's parts go, and whether it goes whole."""
        if not (children := _children(node)):
            new = self._new_name(name)
            return ([], False) if new is None else ([_Move(name, new, node)], True)
        moves, parents = [], set[str | None]()
        metadata = getattr(node, "_metadata", None)
        for key, child in children:
            step = join(None, key)
            found, is_whole = self._moves(child, join(name or None, step))
            parent = None
            if is_whole:
                new = found[0].new
                if f"/{new}".endswith(f"/{step}"):
                    parent = new[: -len(step)].removesuffix("/") if step else None
                else:
                    self.renamed[step] = new.rpartition("/")[2]
                versions = carry_versions(metadata, {step: new.rpartition("/")[2]})
                found = [found[0]._replace(key=key, versions=versions)]
            elif type(key) is not str:
                self._odd_parents[step] = key
            parents.add(parent)
            moves += found
        parent = parents.pop()
        if parents or parent is None:
            return moves, False
        return [_Move(name, parent, node)], True

    def _new_name(self, old: str) -> str | None:
        new = self._rename(old)
        if new is None:
            return None
        if not isinstance(new, str) or not new or new.count("/") > max(MAX_DEPTH, old.count("/")):
            message = f"rename turns {old!r:.200} into {new!r:.200}, which is not a name"
            raise InvalidArgument(message, self._uri)
        if self._origins.setdefault(new, old) != old:
            raise self._collision(self._origins[new], old, new)
        return new

    def _insert(self, parent: Regrouped, steps: list[str], move: _Move) -> None:
        if not steps:  # A container, whose children join those that are there.
            parent.versions.update(_regrouped(move.node).versions)
            for key, child in _children(move.node):
                old, new = (join(name or None, key) for name in (move.old, move.new))
                self._insert(parent, join(None, key).split("/"), _Move(old, new, child, key))
            return
        first, *rest = steps
        if first not in parent and not rest:
            parent[first] = move.node
            parent.versions.update(move.versions)
            if move.key is not None and join(None, move.key) == first:
                parent.odd_keys[first] = move.key
            return
        there = parent.setdefault(first, Regrouped())
        if first in self._odd_parents:
            parent.odd_keys[first] = self._odd_parents[first]
        is_container = type(there) is Regrouped or _children(there)
        if not is_container or not (rest or _children(move.node)):
            name = move.new.rsplit("/", len(rest))[0]
            below = (old for new, old in self._origins.items() if f"{new}/".startswith(f"{name}/"))
            raise self._collision(next((o for o in below if o != move.old), name), move.old, name)
        if type(there) is not Regrouped:
            parent[first] = _regrouped(there)
        self._insert(parent[first], rest, move)

    def _collision(self, one: str, other: str, name: str) -> InvalidArgument:
        return InvalidArgument(
            f"rename puts both {one!r:.200} and {other!r:.200} at {name!r:.200}", self._uri
        )


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, dict):
        return list(node.items())
    is_sequence = isinstance(node, list | tuple) and type(node) is not RankValues
    return list(enumerate(node)) if is_sequence else []


def rewrapping(saved: Collection[Any], wanted: Collection[Any]) -> dict[Any, Any] | None:
    """Map a model's saved names to the target's, if their wrappers differ."""
    if not (Respelling.may_matter(saved) or Respelling.may_matter(wanted)):
        return None
    names = Respelling(saved, wanted).names()
    return names if any(old != new and new in wanted for old, new in names.items()) else None


def with_names(saved: dict[Any, Any], names: dict[Any, Any]) -> dict[Any, Any]:
    """Return a model's state under other names."""
    items = {names[key]: child for key, child in saved.items()}
    if not hasattr(saved, "_metadata"):
        return items
    return with_metadata(items.items(), carry_versions(saved._metadata, names))


def carry_versions(metadata: Any, names: dict[Any, Any]) -> dict[str, Any]:
    """Have PyTorch's record of each layer's version follow the layer's entries."""
    carried: dict[str, Any] = {}
    for old, new in names.items() if isinstance(metadata, dict) else ():
        is_alike = isinstance(old, str)
        while is_alike and old and new:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            if old in metadata:
                carried[new] = metadata[old]
            is_alike = old.rpartition(".")[2] == new.rpartition(".")[2]
    return carried
