"""Progress reports from long calls."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeAlias

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all: from any thread, but never two at once."""


class Meter:
    """Adds up the work of several threads, and reports it to the caller's callback.

    An exception from the callback cancels the call. The `with` block lets it out unchanged, though
    it passed through a plugin on its way.
    """

    def __init__(self, callback: Progress | None, total: int) -> None:
        self._callback = callback
        self._total = total
        self._done = 0
        self._lock = threading.Lock()
        self._cancellation: Exception | None = None

    def advance(self, count: int) -> None:
        if self._callback is None:
            return
        with self._lock:
            self._done += count
            try:
                self._callback(self._done, max(self._total, self._done))
            except Exception as error:
                self._cancellation = error
                raise

    def __enter__(self) -> Self:
        self.advance(0)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, Exception) and self._cancellation not in (None, error):
            assert self._cancellation is not None
            raise self._cancellation from None
