"""An open object: read-ahead for streams, and a checksum over whatever adds up to the whole."""

from __future__ import annotations

import threading

from modfs.abi import FileStat, RandomAccessFile
from modfs_gcs import crc32c
from modfs_gcs.download import Download

_SMALL_READ = 1024 * 1024
_GROWTH = 8
_LARGEST_WINDOW = 16 * 1024 * 1024
_MOST_LOOSE_RANGES = 16384
_NO_WINDOW = (0, memoryview(b""))


class Reader(RandomAccessFile):
    """Fetches exactly what is asked for, until small reads follow one another."""

    def __init__(self, download: Download, stat: FileStat) -> None:
        self.stat = stat
        self._download = download
        self._coverage = _Coverage()
        # Each is replaced whole, so threads that race on them cost requests, never wrong bytes.
        self._window = _NO_WINDOW
        self._run = (0, 0)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = max(min(len(buffer), self.stat.size - offset), 0)
        if not wanted:
            return 0
        ahead = self._plan(offset, wanted)
        start, window = self._window
        done = 0
        if start <= offset < start + len(window):
            done = min(wanted, start + len(window) - offset)
            buffer[:done] = window[offset - start : offset - start + done]
        if done < wanted:
            start, missing = offset + done, wanted - done
            ahead = min(ahead, self.stat.size - start)
            if ahead > missing:
                window = memoryview(bytearray(ahead))
                self._fetch(start, window)
                self._window = (start, window)
                buffer[done:wanted] = window[:missing]
            else:
                self._fetch(start, buffer[done:wanted])
        return wanted

    def close(self) -> None:
        self._window = _NO_WINDOW

    def _plan(self, offset: int, size: int) -> int:
        """Note a read, and return how much is worth fetching for it."""
        start, end = self._run
        if size > _SMALL_READ:  # It pays for its own request.
            self._run = (offset + size, offset + size)
            return 0
        if offset != end:
            start = offset
        self._run = (start, offset + size)
        return min((offset - start) * _GROWTH, _LARGEST_WINDOW)

    def _fetch(self, offset: int, buffer: memoryview) -> None:
        crc = self._download.fill(offset, buffer)
        if len(buffer) < self.stat.size:  # Otherwise it has been checked.
            covered, crc = self._coverage.add(offset, buffer, crc)
            if covered == self.stat.size:
                self._download.check(crc)


class _Coverage:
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
