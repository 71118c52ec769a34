"""Open files, over ranged requests or over a local descriptor."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import IO

from modfs.abi import FileStat, RandomAccessFile
from modfs.errors import Unavailable, from_os_error

_MAX_READ_AHEAD = 8 << 20
_MAX_REQUEST = 32 << 20


class RangeReader(RandomAccessFile):
    """Reads by `fetch(start, end)`, further and further ahead while the reads are in order."""

    def __init__(self, stat: FileStat, fetch: Callable[[int, int], bytes]) -> None:
        self.stat = stat
        self._fetch = fetch
        self._window = 0, b""  # Replaced whole, so threads need no lock.

    def read_into(self, offset: int, buffer: memoryview) -> int:
        position, end = offset, min(offset + len(buffer), self.stat.size)
        while position < end:
            start, data = self._window_at(position, end)
            part = memoryview(data)[position - start : end - start]
            buffer[position - offset : position - offset + len(part)] = part
            position += len(part)
        return position - offset

    def close(self) -> None:
        self._window = 0, b""

    def _window_at(self, position: int, end: int) -> tuple[int, bytes]:
        start, data = self._window
        if start <= position < start + len(data):
            return start, data
        ahead = min(4 * len(data), _MAX_READ_AHEAD) if position == start + len(data) else 0
        stop = min(max(end, position + ahead), position + _MAX_REQUEST, self.stat.size)
        data = self._fetch(position, stop)
        if len(data) > stop - position:  # The back end ignored the range, and gave the whole file.
            position = 0
        if not data:
            raise Unavailable(f"the read was interrupted at byte {position} of {self.stat.size}")
        self._window = position, data
        return position, data


class DescriptorReader(RandomAccessFile):
    """Reads a local file, which it owns."""

    def __init__(self, stat: FileStat, file: IO[bytes]) -> None:
        self.stat = stat
        self._file = file

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done = 0
        try:
            while done < len(buffer) and offset + done < self.stat.size:
                if not (count := os.preadv(self._file.fileno(), [buffer[done:]], offset + done)):
                    break
                done += count
        except OSError as error:
            raise from_os_error(error) from error
        return done

    def close(self) -> None:
        self._file.close()
