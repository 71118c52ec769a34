"""Splitting a live state into a JSON tree and its tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from modfs.checkpoint.format.collector import collector_paused
from modfs.checkpoint.format.limits import MAX_DEPTH, MAX_INDEX_SIZE, MAX_TENSORS
from modfs.checkpoint.format.names import Key, join, make_unique
from modfs.checkpoint.format.tensors import (
    Content,
    OutgoingPiece,
    StoredSpec,
    StoredTensor,
    make_spec,
)
from modfs.checkpoint.format.tree import (
    RankValues,
    StoredDeque,
    StoredNamespace,
    as_container,
    decode,
)
from modfs.checkpoint.format.values import SCALAR, encode_value, is_plain_value
from modfs.checkpoint.frameworks.live import LiveArray, as_piece, regions_of
from modfs.checkpoint.frameworks.lookup import kind_of, parts_of, state_in_part
from modfs.checkpoint.frameworks.objects import random_state
from modfs.checkpoint.per_rank import Part, PerRank
from modfs.checkpoint.protocols.hosts import Hosted
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.errors import InvalidArgument

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple})
_KEY = (str, int, tuple)
_LARGE = 1 << 12
"""The text from which a value is encoded only once, however many places hold it."""

_Place: TypeAlias = "tuple[_Place, Key] | None"
"""A parent's place and a key, or the root. One long key may stand above very many places, so only
those of new tensors are spelt."""


class FlatState(NamedTuple):
    tree: Any
    """Ready for JSON. It refers to tensors by their position in `tensors`."""
    tensors: list[OutgoingPiece]
    """One piece of each, and then any further pieces of those that are spread over processes."""
    hosted: dict[OutgoingPiece, Hosted]
    """Those of the tensors that are left for their hosts to write."""


def flatten(
    state: Any,
    content_of: Callable[[StoredTensor], Content | None] | None = None,
    *,
    marks_parts: bool = False,
) -> FlatState:
    """Split a state, or refuse it. No array's contents are touched.

    The state may be a skeleton, whose tensors `content_of` gives the means to read. With
    `marks_parts`, the node of a `Part` has the field `part`, which no index may hold.
    """
    encoder = _Encoder(content_of, marks_parts)
    try:
        with collector_paused():
            tree = encoder.encode(state, None, 0)
    except _Refusal as refusal:
        steps = [f"[{_show(key)}]" for key in reversed(refusal.keys)]
        place = "".join(steps if len(steps) <= 12 else [*steps[:12], "..."])
        raise InvalidArgument(f"cannot save state{place}: {refusal}") from None
    make_unique(encoder.tensors)
    for piece in encoder.further:
        piece.key = encoder.tensors[piece.tensor].key
    return FlatState(tree, encoder.tensors + encoder.further, {})


class _Refusal(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.keys: list[Any] = []


class _Encoded(NamedTuple):
    """A large value's node. Sharing it refuses a state that repeats too much, without unfolding."""

    node: Any
    size: int
    value: Any
    per_rank: _Place
    """This and the value are held so that nothing else gets their ids."""


class _Encoder:
    def __init__(
        self, content_of: Callable[[StoredTensor], Content | None] | None, marks_parts: bool
    ) -> None:
        self.tensors: list[OutgoingPiece] = []
        self.further: list[OutgoingPiece] = []
        self._content_of, self._marks_parts = content_of, marks_parts
        self._in_part = False
        self._ties: dict[Hashable, int] = {}
        self._kinds: dict[type, ArrayKind] = {}
        self._kind_of = functools.cache(kind_of)
        self._specs: dict[Hashable, StoredSpec] = {}
        self._per_rank: _Place = None
        self._per_rank_name: str | None = None
        self._parent: _Place = None
        self._parent_name: str | None = None
        self._is_hashed = False
        self._text_size = 0
        self._large: dict[Hashable, _Encoded] = {}

    def encode(self, value: Any, place: _Place, depth: int) -> Any:
        cls: type = type(value)
        if cls in self._kinds:
            return self._array(self._kinds[cls], value, place)
        if cls is StoredTensor:
            content = self._content_of(value) if self._content_of else None
            return self._tensor(content, place, value.spec, value)
        if depth > MAX_DEPTH:
            raise _Refusal(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        if cls is dict:
            return self._dict(value, place, depth)
        if isinstance(value, PerRank):
            return self._rank_value(value.value, place, depth)
        if isinstance(value, Part):
            return self._part(value.value, place, depth)
        if cls not in _PLAIN and callable(getattr(cls, "state_dict", None)):
            return self._stateful(value, place, depth)
        if isinstance(value, dict):
            return self._dict(value, place, depth)
        if isinstance(value, list | tuple):
            return self._sequence(value, place, depth)
        if isinstance(value, SCALAR):
            return self._value(value)
        if kind := self._kind_of(cls):
            self._kinds[cls] = kind
            return self._array(kind, value, place)
        if generator := random_state(value):
            return self.encode(generator.get(), place, depth + 1)
        if parts := parts_of(value):
            return self._dict(parts.children, place, depth)
        if not isinstance(value, type) and callable(getattr(value, "state_dict", None)):
            return self._stateful(value, place, depth)  # A proxy forwards it.
        return self._ordinary(value, place, depth)

    def _stateful(self, value: Any, place: _Place, depth: int) -> Any:
        if not self._in_part:
            return self.encode(value.state_dict(), place, depth + 1)
        try:
            state = state_in_part(value)
        except ValueError as error:
            raise _Refusal(f"it is in a Part, and {error}") from None
        return self.encode(state, place, depth + 1)

    def _ordinary(self, value: Any, place: _Place, depth: int) -> Any:
        """Encode by its Python class a value that has no say in how it is saved."""
        if isinstance(value, Enum):
            return self.encode(value.value, place, depth + 1)
        if isinstance(value, set | frozenset):
            return self._set(value, depth)
        if is_plain_value(value):
            return self._value(value)
        if (container := as_container(value)) is not None:
            return self.encode(container, place, depth)
        if is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in fields(value) if hasattr(value, field.name)]
            return self._dict({name: getattr(value, name) for name in names}, place, depth)
        cls = type(value)
        raise _Refusal(
            f"{cls.__module__}.{cls.__qualname__} is not an array or a plain value, "
            "and has no state_dict()"
        )

    def _value(self, value: Any) -> Any:
        if isinstance(value, str | bytes):
            self._count_text(len(value) if isinstance(value, str) else len(value) * 4 // 3)
        try:
            node = encode_value(value)
        except ValueError as error:
            raise _Refusal(str(error)) from None
        if type(node) is dict and not isinstance(value, str | bytes):
            self._count_text(sum(len(field) for field in node.values() if type(field) is str))
        return node

    def _count_text(self, size: int) -> None:
        """Refuse what cannot fit in the index now, and not after the tensors are written."""
        self._text_size += size
        if self._text_size > MAX_INDEX_SIZE:
            raise _Refusal(
                f"it takes the index over the limit of {MAX_INDEX_SIZE} bytes; "
                "keep bulky values in arrays"
            )

    def _rank_value(self, value: Any, place: _Place, depth: int) -> Any:
        """Encode this rank's value as the only rank's. A save by a group adds the others."""
        if self._per_rank is not None:
            raise _Refusal("it is a PerRank inside a PerRank")
        if self._in_part:
            raise _Refusal("it is a PerRank inside a Part; put it beside the Part")
        shared_ties, self._ties, self._per_rank = self._ties, {}, (place, 0)
        node = {"ranks": [self.encode(value, self._per_rank, depth + 1)]}
        self._ties, self._per_rank, self._per_rank_name = shared_ties, None, None
        return node

    def _part(self, value: Any, place: _Place, depth: int) -> Any:
        if self._per_rank is not None:
            raise _Refusal("it is a Part inside a PerRank; put it beside the PerRank")
        outer, self._in_part = self._in_part, True
        node = self.encode(value, place, depth + 1)
        self._in_part = outer
        if type(node) is not dict or "dict" not in node:
            what = type(value).__name__
            raise _Refusal(f"a Part takes a dict, or an object whose state is one, not a {what}")
        return node | {"part": True} if self._marks_parts and not outer else node

    def _dict(self, value: dict[Any, Any], place: _Place, depth: int) -> Any:
        keys, size, keys_change = [], 0, False
        for key in value:
            if type(key) is str and key.isascii():
                keys.append(key)
                size += len(key)
            else:
                keys.append(self._key(key, depth))
                keys_change |= type(key) not in (str, int)
        self._count_text(size)
        items: Iterable[tuple[Any, Any]] = value.items()
        if keys_change:  # Names come from the keys as they load.
            items = zip(_load({"dict": [0] * len(keys), "keys": keys}), value.values(), strict=True)
        children = self._children(items, place, depth)
        if type(value) is dict:
            return {"dict": children, "keys": keys}
        if type(value) is StoredNamespace:
            if not all(isinstance(key, str) for key in value):
                raise _Refusal("the name of one of its attributes is not a str")
            return {"namespace": children, "keys": keys, "class": value.cls.__name__}
        node = {"dict": children, "keys": keys}
        # PyTorch hangs the versions of a module's layers here, and needs them back.
        if isinstance(metadata := getattr(value, "__dict__", {}).get("_metadata"), dict):
            (node["metadata"],) = self._children([("_metadata", metadata)], place, depth)
        return node

    def _key(self, key: Any, depth: int) -> Any:
        plain = key.value if isinstance(key, Enum) and not isinstance(key, _KEY) else key
        if isinstance(plain, bool) or not isinstance(plain, _KEY):
            raise _Refusal(
                f"its key {_show(key)} is a {type(plain).__name__}, not a str, an int or a tuple"
            )
        if isinstance(plain, tuple):
            return self._hashed(plain, depth, "its key")
        return self._value(plain)

    def _sequence(self, value: list[Any] | tuple[Any, ...], place: _Place, depth: int) -> Any:
        children = self._children(enumerate(value), place, depth)
        if type(value) is StoredDeque:
            return {"deque": children, "maxlen": encode_value(value.maxlen)}
        if type(value) is RankValues:
            return {"ranks": children}
        return {"list" if isinstance(value, list) else "tuple": children}

    def _set(self, value: set[Any] | frozenset[Any], depth: int) -> Any:
        # Each process hashes in its own way, and the ranks must arrive at one tree.
        nodes = sorted((self._hashed(each, depth, "its member") for each in value), key=json.dumps)
        node = {"set" if isinstance(value, set) else "frozenset": nodes}
        _load(node)
        return node

    def _hashed(self, value: Any, depth: int, role: str) -> Any:
        """Encode a key or a member of a set, which has no place and so can hold no tensor."""
        was_hashed, self._is_hashed = self._is_hashed, True
        try:
            return self.encode(value, None, depth + 1)
        except _Refusal as refusal:
            if was_hashed:
                raise
            raise _Refusal(f"{role} of the type {type(value).__name__}: {refusal}") from None
        finally:
            self._is_hashed = was_hashed

    def _children(self, items: Iterable[tuple[Any, Any]], place: _Place, depth: int) -> Any:
        nodes, large, tensors, kinds = [], self._large, self.tensors, self._kinds
        for key, child in items:
            try:
                if kind := kinds.get(type(child)):  # As `encode` would, for the commonest child.
                    nodes.append(self._array(kind, child, (place, key)))
                    continue
                start, count = self._text_size, len(tensors)
                if large and (known := large.get(self._context(child, depth))):
                    node = known.node
                    self._count_text(known.size)
                else:
                    node = self.encode(child, (place, key), depth + 1)
            except _Refusal as refusal:
                refusal.keys.append(key)
                raise
            if (size := self._text_size - start) >= _LARGE and len(tensors) == count:
                large[self._context(child, depth)] = _Encoded(node, size, child, self._per_rank)
            nodes.append(node)
        self._text_size += 2 * len(nodes)
        return nodes

    def _context(self, value: Any, depth: int) -> Hashable:
        """Return what is equal wherever a value that adds no tensor gets the same node."""
        return id(value), id(self._per_rank), depth, self._is_hashed, self._in_part

    def _array(self, kind: ArrayKind, array: Any, place: _Place) -> Any:
        try:
            kind = kind.variant(array)
            dtype, shape = kind.describe(array)
            spec = self._specs.get(described := (kind.name, dtype, shape))
            if spec is None:
                spec = self._specs[described] = make_spec(*described)
            regions = regions_of(kind, array, spec)
        except ValueError as error:
            raise _Refusal(str(error)) from None
        tie = (id(spec), kind.identity(array)) if spec.nbytes else object()
        count, (offsets, local) = len(self.tensors), regions[0]
        node = self._tensor(LiveArray(kind, local), place, spec, tie)
        if offsets is not None and len(self.tensors) > count:
            if self._per_rank is not None:
                raise _Refusal("it is spread over the ranks, so it cannot be in a PerRank")
            key = self.tensors[-1].key
            self.tensors[-1], *further = (
                OutgoingPiece(key, count, *as_piece(kind, part, spec), start, spec)
                for start, part in regions
            )
            self.further += further
        return node

    def _tensor(
        self, content: Content | None, place: _Place, spec: StoredSpec, tie: Hashable
    ) -> Any:
        if self._is_hashed:
            raise _Refusal("an array cannot be in a key or a set")
        number = self._ties.setdefault(tie, count := len(self.tensors))
        if number == count:
            if number == MAX_TENSORS:
                raise _Refusal(f"it takes the tensors over the limit of {MAX_TENSORS}")
            if self._per_rank and self._per_rank_name is None:
                self._per_rank_name = self._name(self._per_rank)
            key = self._name(place) if place else "tensor"
            self.tensors.append(
                OutgoingPiece(key, number, spec, content, None, None, self._per_rank_name)
            )
        return (number,)

    def _name(self, place: tuple[_Place, Key]) -> str:
        parent, key = place
        if parent is not self._parent:
            self._parent, self._parent_name = parent, _spell(parent)
        name = key if parent is None and type(key) is str else join(self._parent_name, key)
        self._count_text(len(name))
        return name


def _spell(place: _Place) -> str | None:
    return join(_spell(place[0]), place[1]) if place else None


def _load(node: Any) -> Any:
    """Decode keys or members, which as plain values may be alike or unhashable."""
    try:
        return decode(node, ())
    except ValueError as error:
        raise _Refusal(str(error)) from None


def _show(key: Any) -> str:
    try:
        return f"{key!r:.80}"
    except ValueError:  # Python refuses to write a very long integer in decimal.
        return f"{join(None, key):.80}"
