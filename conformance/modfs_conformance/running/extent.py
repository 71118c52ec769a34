"""How far a check took the store: the largest file that it read, and its longest listing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from modfs.files.location import Location


class Extent:
    """Measured from the plugin's answers, so that a report claims only what really happened."""

    def __init__(self) -> None:
        self.largest_file = self.largest_listing = 0

    def install(self) -> None:
        """Watch the calls that reach any plugin, for the rest of this process."""
        self._watch("open_read", "largest_file", lambda file: file.stat.size)
        self._watch("read_bytes", "largest_file", len)
        self._watch("list_dir", "largest_listing", len)

    def reset(self) -> None:
        self.largest_file = self.largest_listing = 0

    def _watch(self, method: str, record: str, size_of: Callable[[Any], int]) -> None:
        function = getattr(Location, method)

        @functools.wraps(function)
        def watched(*args: Any, **keywords: Any) -> Any:
            result = function(*args, **keywords)
            setattr(self, record, max(getattr(self, record), size_of(result)))
            return result

        setattr(Location, method, watched)
