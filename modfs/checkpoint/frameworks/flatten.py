"""Splitting a live state into a JSON tree and its tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH, MAX_INDEX_SIZE, MAX_TENSORS
from modfs.checkpoint.format.names import join, make_unique
from modfs.checkpoint.format.tensors import (
    Content,
    OutgoingPiece,
    StoredSpec,
    StoredTensor,
    make_spec,
)
from modfs.checkpoint.format.tree import RankValues, encode_scalar
from modfs.checkpoint.frameworks.lookup import kind_of
from modfs.checkpoint.frameworks.numpy import array_chunks
from modfs.checkpoint.frameworks.objects import pytree_node, random_state
from modfs.checkpoint.per_rank import PerRank
from modfs.checkpoint.protocols.hosts import Hosted
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.errors import InvalidArgument

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple})


class FlatState(NamedTuple):
    tree: Any
    """Ready for JSON. It refers to tensors by their position in `tensors`."""
    tensors: list[OutgoingPiece]
    hosted: dict[OutgoingPiece, Hosted]
    """Those of the tensors that are left for their hosts to write."""


@dataclass(slots=True)
class LiveArray:
    """Content that is an array's own memory, or else is put in order one chunk at a time."""

    kind: ArrayKind
    array: Any

    @classmethod
    def stream(cls, run: Iterable[tuple[OutgoingPiece, Self]]) -> Iterator[bytes | memoryview]:
        for piece, live in run:
            array, nbytes = live.kind.to_numpy(live.array), piece.spec.nbytes
            if array.nbytes != nbytes:
                raise InvalidArgument(f"the array {piece.key!r} changed its size during the save")
            yield from array_chunks(array)


def flatten(state: Any, content_of: Callable[[StoredTensor], Content] | None = None) -> FlatState:
    """Split a state, or refuse it. No array's contents are touched.

    The state may be a skeleton, whose tensors `content_of` gives the means to read.
    """
    encoder = _Encoder(content_of)
    try:
        tree = encoder.encode(state, None, 0)
    except _Refusal as refusal:
        steps = [f"[{key!r:.80}]" for key in reversed(refusal.keys)]
        place = "".join(steps if len(steps) <= 12 else [*steps[:12], "..."])
        raise InvalidArgument(f"cannot save state{place}: {refusal}") from None
    make_unique(encoder.tensors)
    return FlatState(tree, encoder.tensors, {})


class _Refusal(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.keys: list[Any] = []


class _Encoder:
    def __init__(self, content_of: Callable[[StoredTensor], Content] | None) -> None:
        self.tensors: list[OutgoingPiece] = []
        self._content_of = content_of
        self._ties: dict[Hashable, int] = {}
        self._kinds: dict[type, ArrayKind] = {}
        self._specs: dict[Hashable, StoredSpec] = {}
        self._per_rank: str | None = None
        self._text_size = 0

    def encode(self, value: Any, name: str | None, depth: int) -> Any:
        cls = type(value)
        if cls in self._kinds:
            return self._array(self._kinds[cls], value, name)
        if cls is StoredTensor:
            content = self._content_of(value) if self._content_of else None
            return self._tensor(content, name, value.spec, value)
        if depth > MAX_DEPTH:
            raise _Refusal(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(value, PerRank):
            return self._rank_value(value.value, name, depth)
        if cls not in _PLAIN and callable(getattr(cls, "state_dict", None)):
            return self.encode(value.state_dict(), name, depth + 1)
        if isinstance(value, dict):
            return self._dict(value, name, depth)
        if isinstance(value, list | tuple):
            tag = "ranks" if cls is RankValues else "list" if isinstance(value, list) else "tuple"
            return {tag: self._children(enumerate(value), name, depth)}
        if value is None or isinstance(value, int | float | str | bytes | np.generic):
            if isinstance(value, str | bytes):
                self._count_text(value)
            try:
                return encode_scalar(value)
            except ValueError as error:
                raise _Refusal(str(error)) from None
        if kind := kind_of(cls):
            self._kinds[cls] = kind
            return self._array(kind, value, name)
        if generator := random_state(value):
            return self.encode(generator.get(), name, depth + 1)
        if node := pytree_node(value):
            return self._dict(node.children, name, depth)
        if not isinstance(value, type) and callable(getattr(value, "state_dict", None)):
            return self.encode(value.state_dict(), name, depth + 1)  # A proxy forwards it.
        raise _Refusal(
            f"{cls.__module__}.{cls.__qualname__} is not an array or a plain value, "
            "and has no state_dict()"
        )

    def _count_text(self, text: str | bytes) -> None:
        """Refuse what cannot fit in the index now, and not after the tensors are written."""
        self._text_size += len(text) if isinstance(text, str) else len(text) * 4 // 3
        if self._text_size > MAX_INDEX_SIZE:
            raise _Refusal(
                f"it takes the index over the limit of {MAX_INDEX_SIZE} bytes; "
                "keep bulky values in arrays"
            )

    def _rank_value(self, value: Any, name: str | None, depth: int) -> Any:
        """Encode this rank's value as the only rank's. A save by a group adds the others."""
        if self._per_rank is not None:
            raise _Refusal("it is a PerRank inside a PerRank")
        shared_ties, self._ties, self._per_rank = self._ties, {}, join(name, 0)
        node = {"ranks": [self.encode(value, self._per_rank, depth + 1)]}
        self._ties, self._per_rank = shared_ties, None
        return node

    def _dict(self, value: dict[Any, Any], name: str | None, depth: int) -> Any:
        keys = [key if type(key) is str and key.isascii() else _encode_key(key) for key in value]
        node = {"dict": self._children(value.items(), name, depth), "keys": keys}
        # PyTorch hangs the versions of a module's layers here, and needs them back.
        if isinstance(metadata := getattr(value, "__dict__", {}).get("_metadata"), dict):
            (node["metadata"],) = self._children([("_metadata", metadata)], name, depth)
        return node

    def _children(self, items: Iterable[tuple[Any, Any]], name: str | None, depth: int) -> Any:
        nodes = []
        for key, child in items:
            try:
                nodes.append(self.encode(child, join(name, key), depth + 1))
            except _Refusal as refusal:
                refusal.keys.append(key)
                raise
        return nodes

    def _array(self, kind: ArrayKind, array: Any, name: str | None) -> Any:
        try:
            kind = kind.variant(array)
            described = kind.name, *kind.describe(array)
            spec = self._specs.get(described)
            if spec is None:
                spec = self._specs[described] = make_spec(*described)
            offsets, local = kind.region(array)
        except ValueError as error:
            raise _Refusal(str(error)) from None
        tie = (id(spec), kind.identity(array)) if spec.nbytes else object()
        count = len(self.tensors)
        node = self._tensor(LiveArray(kind, local), name, spec, tie)
        if offsets is not None and len(self.tensors) > count:
            if self._per_rank is not None:
                raise _Refusal("it is spread over the ranks, so it cannot be in a PerRank")
            piece = self.tensors[-1]
            piece.spec = make_spec(kind.name, *kind.describe(local))
            piece.offsets, piece.whole = offsets, spec
        return node

    def _tensor(
        self, content: Content | None, name: str | None, spec: StoredSpec, tie: Hashable
    ) -> Any:
        number = self._ties.setdefault(tie, len(self.tensors))
        if number == len(self.tensors):
            if number == MAX_TENSORS:
                raise _Refusal(f"it takes the tensors over the limit of {MAX_TENSORS}")
            key = "tensor" if name is None else name
            self.tensors.append(
                OutgoingPiece(key, number, spec, content, None, None, self._per_rank)
            )
        return (number,)


def _encode_key(key: Any) -> Any:
    if isinstance(key, bool) or not isinstance(key, str | int):
        raise _Refusal(f"its key {key!r:.80} is a {type(key).__name__}, not a str or an int")
    return encode_scalar(key)
