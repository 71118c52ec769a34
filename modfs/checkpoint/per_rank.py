"""Values that differ from rank to rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class PerRank:
    """Marks a part of a state, such as a random state, that each rank saves and gets back.

    Args:
        value: This rank's value. It may hold neither a DTensor nor another `PerRank`.
    """

    value: Any
