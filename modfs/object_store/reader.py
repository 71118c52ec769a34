"""An open object: read-ahead for streams, and a checksum over whatever adds up to the whole."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from contextlib import suppress

from modfs.abi import Capability, RandomAccessFile
from modfs.object_store import crc32c
from modfs.object_store.download import Download
from modfs.object_store.memory import allocate

_SMALL_READ = 1024 * 1024
_GROWTH = 8
_LARGEST_WINDOW = 8 * 1024 * 1024
_MOST_WINDOWS_AHEAD = 4
_SHARED_MEMORY = 96 * 1024 * 1024
_MOST_LOOSE_RANGES = 16384
_NO_WINDOW = (0, memoryview(b""))

_streaming: weakref.WeakSet[Reader] = weakref.WeakSet()
"""The readers that read ahead, among which `_SHARED_MEMORY` is divided."""


class Reader(RandomAccessFile):
    """Fetches exactly what is asked for, until small reads follow one another.

    Then it fetches a growing window, and for a long stream the next few in the background.
    """

    def __init__(self, download: Download) -> None:
        store = download.store
        self.stat = download.stat
        self._download = download
        self._is_at_hand = Capability.MEMORY_MAP in store.capabilities
        self._most_ahead = min(store.concurrency - 1, _MOST_WINDOWS_AHEAD) if store.is_remote else 0
        self._coverage = _RunningChecksum()
        # Each is replaced whole, so threads that race on them cost requests, never wrong bytes.
        self._window = _NO_WINDOW
        self._run = (0, 0)
        self._ahead: deque[_Prefetch] = deque()
        self._lock = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = max(min(len(buffer), self.stat.size - offset), 0)
        if not wanted:
            return 0
        streamed = self._note(offset, wanted)
        start, window = self._window
        done = 0
        while done < wanted:
            position = offset + done
            if not start <= position < start + len(window):
                start, window = position, self._next_window(position, wanted - done, streamed)
                if not window:
                    self.fetch(position, buffer[done:wanted])
                    break
                self._window = (start, window)
            piece = window[position - start : position - start + wanted - done]
            buffer[done : done + len(piece)] = piece
            done += len(piece)
        return wanted

    def fetch(
        self, offset: int, buffer: memoryview, cancelled: threading.Event | None = None
    ) -> None:
        """Fill `buffer`, whose range lies within the object, with requests of its own."""
        self._cover(offset, buffer, self._download.fill(offset, buffer, cancelled=cancelled))

    def close(self) -> None:
        self._window = _NO_WINDOW
        ahead, self._ahead = self._ahead, deque()
        _drop(ahead)
        _streaming.discard(self)

    def _note(self, offset: int, size: int) -> int:
        """Note a read, and return how many bytes small reads took in a row before it."""
        start, end = self._run
        if size > _SMALL_READ or self._is_at_hand:  # It pays for its own request.
            self._run = (offset + size, offset + size)
            return 0
        if offset != end:
            start = offset
        self._run = (start, offset + size)
        return offset - start

    def _next_window(self, offset: int, missing: int, streamed: int) -> memoryview:
        """Return bytes from `offset`, or none if it is best to fetch just what is missing."""
        if not streamed:
            return _NO_WINDOW[1]
        _streaming.add(self)
        share = _SHARED_MEMORY // max(len(_streaming), 1)
        size = min(streamed * _GROWTH, _LARGEST_WINDOW, max(share // 2, _SMALL_READ))
        depth = min(share // size - 1, self._most_ahead, streamed // size * 2)
        with self._lock:
            ahead = self._ahead
            if ahead and ahead[0].offset != offset:
                _drop(ahead)
            ready = ahead.popleft() if ahead else None
            length = len(ready.data) if ready else min(size, self.stat.size - offset)
            if not ready and length <= missing:
                return _NO_WINDOW[1]
            end = ahead[-1].offset + len(ahead[-1].data) if ahead else offset + length
            for start in range(end, self.stat.size, size)[: max(depth - len(ahead), 0)]:
                ahead.append(_Prefetch(self._download, start, min(size, self.stat.size - start)))
        window = ready.data if ready else allocate(length)
        crc = ready.wait() if ready else None
        self._cover(offset, window, self._download.fill(offset, window) if crc is None else crc)
        return window

    def _cover(self, offset: int, data: memoryview, crc: int) -> None:
        if self._download.crc is not None and len(data) < self.stat.size:  # The whole is checked.
            covered, crc = self._coverage.add(offset, data, crc)
            if covered == self.stat.size:
                self._download.check(crc)


class _Prefetch:
    """A window on its way. Its failure is nobody's until a read needs it, and tries again."""

    def __init__(self, download: Download, offset: int, size: int) -> None:
        self.offset = offset
        self.data = allocate(size)
        self.cancelled = threading.Event()
        self._crc: int | None = None
        self._thread = threading.Thread(
            target=self._fetch, args=(download,), name="modfs-prefetch", daemon=True
        )
        with suppress(RuntimeError):  # The interpreter is exiting, or has no more threads.
            self._thread.start()

    def wait(self) -> int | None:
        """Return the window's checksum, or None if it was not fetched."""
        if self._thread.is_alive():
            self._thread.join()
        return self._crc

    def _fetch(self, download: Download) -> None:
        with suppress(Exception):
            self._crc = download.fill(self.offset, self.data, cancelled=self.cancelled)


def _drop(ahead: deque[_Prefetch]) -> None:
    """Forget windows that nobody will read, and stop their retries."""
    with suppress(IndexError):
        while True:
            ahead.pop().cancelled.set()


class _RunningChecksum:
    """The checksum of the object from its start to the first byte that has not been fetched."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._size = 0
        self._crc = 0
        self._loose: dict[int, tuple[int, int]] = {}

    def add(self, offset: int, data: memoryview, crc: int) -> tuple[int, int]:
        """Count a fetched range, and return the size and the checksum of what is covered."""
        with self._lock:
            if offset < self._size < offset + len(data):
                self._crc = crc32c.extend(self._crc, data[self._size - offset :])
                self._size = offset + len(data)
            elif offset == self._size or (
                offset > self._size and len(self._loose) < _MOST_LOOSE_RANGES
            ):
                self._loose[offset] = (len(data), crc)
            while self._size in self._loose:
                size, crc = self._loose.pop(self._size)
                self._crc = crc32c.combine(self._crc, crc, size)
                self._size += size
            return self._size, self._crc
