"""The names of tensors, which come from their places in the tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any, TypeAlias

from modfs.checkpoint.format.tensors import OutgoingPiece
from modfs.checkpoint.format.values import is_unicode

Key: TypeAlias = str | int | tuple[Any, ...]

RESERVED = "__metadata__"


def join(parent: str | None, key: Key) -> str:
    """Return the name of a child. The root's name is None."""
    if type(key) is not str:
        key = str.__str__(key) if isinstance(key, str) else _spell(key)
    return key if parent is None else f"{parent}/{key}"


def _spell(key: Any) -> str:
    """Write a key much as Python does, and alike in every process."""
    if isinstance(key, int) and not isinstance(key, bool):
        # Python refuses to write a very long integer in decimal.
        return str(int(key)) if key.bit_length() <= 1024 else hex(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(_spell, key))}{',' * (len(key) == 1)})"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(_spell, key)))}}}"
    return repr(key) if isinstance(key, str) else str(key)


class Place:
    """A place in a tree, whose name `str` spells. One long key may stand above very many."""

    __slots__ = ("length", "parent", "step")

    def __init__(self, parent: Place | None, key: Key) -> None:
        self.parent, self.step = parent, join(None, key)
        self.length: int = len(self.step) + (parent.length + 1 if parent else 0)

    def __str__(self) -> str:
        steps = []
        place: Place | None = self
        while place:
            steps.append(place.step)
            place = place.parent
        return "/".join(reversed(steps))


class PlaceNames(Sequence[str]):
    """Stands for a tuple of names that may not fit in memory, and spells each when it is read."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        found = self.places[index]
        return PlaceNames(found) if isinstance(index, slice) else str(found)

    def __iter__(self) -> Iterator[str]:
        return map(str, self.places)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple | PlaceNames):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __add__(self, other: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self) + other

    def __radd__(self, other: tuple[str, ...]) -> tuple[str, ...]:
        return other + tuple(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)

    def __repr__(self) -> str:
        return f"<{len(self):,} names>"


def make_unique(pieces: Sequence[OutgoingPiece]) -> None:
    """Escape the keys that collide with an earlier one or that safetensors rejects."""
    taken = {piece.key for piece in pieces}
    unusual = filterfalse(str.isascii, taken)
    if len(taken) == len(pieces) and RESERVED not in taken and all(map(is_unicode, unusual)):
        return
    suffixes = {RESERVED: 0}
    for piece in pieces:
        if piece.key not in suffixes and is_unicode(piece.key):
            suffixes[piece.key] = 0
            continue
        stem = piece.key.encode(errors="backslashreplace").decode()
        suffix = suffixes.get(piece.key, 0) + 1
        while f"{stem}~{suffix}" in taken:
            suffix += 1
        suffixes[piece.key] = suffix
        piece.key = f"{stem}~{suffix}"
        taken.add(piece.key)


def abridge(names: Sequence[str], limit: int = 5) -> str:
    """List names for a message."""
    more = f", and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
