"""The names of tensors, which come from their places in the tree."""

from __future__ import annotations

from collections.abc import Sequence

from modfs.checkpoint.format.tensors import OutgoingPiece

RESERVED = "__metadata__"


def join(parent: str | None, key: str | int) -> str:
    """Return the name of a child. The root's name is None."""
    if type(key) is not str:
        if isinstance(key, str):
            key = str.__str__(key)
        else:  # Python refuses to write a very long integer in decimal.
            key = str(int(key)) if key.bit_length() <= 1024 else hex(key)
    return key if parent is None else f"{parent}/{key}"


def is_unicode(text: str) -> bool:
    """Whether the text is free of lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def make_unique(pieces: Sequence[OutgoingPiece]) -> None:
    """Escape the keys that collide with an earlier one or that safetensors rejects."""
    taken = {piece.key for piece in pieces}
    if len(taken) == len(pieces) and RESERVED not in taken and is_unicode("".join(taken)):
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
