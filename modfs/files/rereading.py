"""Telling damage in a store from damage on the way out of it."""

from __future__ import annotations

from collections.abc import Callable

from modfs.errors import Changed, DataLoss, Unavailable

_ATTEMPTS = 20


def read_settled(read: Callable[[], bytes], is_sound: Callable[[bytes], bool], uri: str) -> bytes:
    """Read until the bytes are sound, or until the same unsound ones have come twice.

    One bad read proves nothing, and neither does a store's own `DataLoss` the first time.
    """
    seen: set[int | None] = set()
    for _ in range(_ATTEMPTS):
        try:
            data = read()
        except Changed:  # A plugin's own `read_bytes` need not start again, as the default does.
            continue
        except DataLoss:
            if None in seen:
                raise
            seen.add(None)
            continue
        if is_sound(data) or hash(data) in seen:
            return data
        seen.add(hash(data))
    raise Unavailable(f"{_ATTEMPTS} reads gave neither sound bytes nor the same twice", uri)
