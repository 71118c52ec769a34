"""Recent answers to `stat`, bounded by age and by count. Absence is never stored."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from modfs.abi import FileStat


class Ticket(NamedTuple):
    """When a question went to the store. The answer is as old as the question."""

    asked_at: float
    epoch: int


class StatCache:
    """A least-recently-used cache that no change made by this process can leave stale."""

    def __init__(self, max_age: float, max_entries: int, flat: bool) -> None:
        self._max_age = max_age
        self._max_entries = max_entries
        self._flat = flat
        self._entries: OrderedDict[str, tuple[float, FileStat]] = OrderedDict()
        self._epoch = 0
        self._lock = threading.Lock()

    def get(self, path: str) -> FileStat | None:
        with self._lock:
            entry = self._entries.get(path)
            if entry is None or time.monotonic() - entry[0] > self._max_age:
                return None
            self._entries.move_to_end(path)
            return entry[1]

    def discard(self, path: str) -> Ticket:
        """Drop one entry, before asking the store afresh. `store` takes the ticket."""
        with self._lock:
            self._entries.pop(path, None)
            return Ticket(time.monotonic(), self._epoch)

    def store(self, path: str, stat: FileStat, ticket: Ticket) -> None:
        with self._lock:
            if ticket.epoch != self._epoch:
                return  # Another thread changed something while the answer was on its way.
            if path in self._entries and self._entries[path][0] > ticket.asked_at:
                return
            self._entries[path] = ticket.asked_at, stat
            while len(self._entries) > self._max_entries:
                self._entries.popitem(last=False)

    def invalidate(self, path: str) -> None:
        """Drop all that a change at `path` can affect: it, what is above it, and what is below."""
        if not self._flat or path == "/":
            self.clear()  # With links, any name may be another's alias.
            return
        below = f"{path}/"
        with self._lock:
            self._epoch += 1
            for key in list(self._entries):
                if key.startswith(below) or below.startswith(f"{key}/"):
                    del self._entries[key]

    def clear(self) -> None:
        with self._lock:
            self._epoch += 1
            self._entries.clear()
