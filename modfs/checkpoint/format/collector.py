"""Keeping Python's collector out of work that makes very many objects, all of which stay."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Each collection would scan them all again, and free none."""
    if not gc.isenabled():  # Another thread's pause may end at any moment, and must stay ended.
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
