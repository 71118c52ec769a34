"""Giving a store time to tidy up, since it may do so in the background."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

SECONDS = 5.0


def once_settled(find_excess: Callable[[], _T]) -> _T:
    """Look until nothing is found, or time is up, and return what was last found."""
    deadline = time.monotonic() + SECONDS
    while (excess := find_excess()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return excess
