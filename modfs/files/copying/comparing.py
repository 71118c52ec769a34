"""Whether two files hold the same bytes, at the least cost that proves it."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from itertools import zip_longest

from modfs.abi import Checksum, FileStat
from modfs.files.location import Location

_BLOCK_SIZE = 4 * 1024 * 1024
_SAME_MOMENT_NS = 100_000
"""Local files from one tick of the clock have dates this close, in no certain order."""


class RunningCrc:
    """The CRC32C of the bytes so far, in the form in which a store keeps it."""

    def __init__(self) -> None:
        self._value = 0

    def extend(self, data: bytes | memoryview) -> None:
        import google_crc32c  # Too slow to load with modfs.

        self._value = google_crc32c.extend(self._value, bytes(data))

    @property
    def checksum(self) -> Checksum:
        return Checksum("crc32c", f"{self._value:08x}")


def keeps_crc(stat: FileStat) -> bool:
    return stat.checksum is not None and stat.checksum.algorithm == "crc32c"


def looks_current(source: FileStat, copy: FileStat) -> bool:
    """Whether a copy has the right size and was written later, and no checksum tells against it."""
    ours, theirs = source.checksum, copy.checksum
    if ours and theirs and ours.algorithm == theirs.algorithm and ours != theirs:
        return False
    return source.size == copy.size and 0 < source.mtime_ns < copy.mtime_ns - _SAME_MOMENT_NS


def are_equal(
    source: tuple[Location, FileStat],
    target: tuple[Location, FileStat],
    quick: bool,
    advance: Callable[[int], None],
) -> bool:
    """Compare two files. `quick` trusts a target of the right size that was written later."""
    old, new = target[1], source[1]
    if old.size != new.size:
        return False
    if old.checksum and new.checksum and old.checksum.algorithm == new.checksum.algorithm:
        return old.checksum == new.checksum
    if quick and looks_current(new, old):
        return True
    for (_, kept), (other, _) in (source, target), (target, source):
        if keeps_crc(kept):
            crc = RunningCrc()
            with closing(_blocks(other)) as blocks:
                for block in blocks:
                    crc.extend(block)
                    advance(len(block))
            return crc.checksum == kept.checksum
    with closing(_blocks(source[0])) as ours, closing(_blocks(target[0])) as theirs:
        for block, twin in zip_longest(ours, theirs, fillvalue=b""):
            if block != twin:
                return False
            advance(len(block))
    return True


def _blocks(location: Location) -> Generator[bytes, None, None]:
    with closing(location.open_read()) as file:
        buffer = memoryview(bytearray(min(file.stat.size + 1, _BLOCK_SIZE)))
        offset, count = 0, len(buffer)
        while count == len(buffer):
            count = file.read_into(offset, buffer)
            offset += count
            yield bytes(buffer[:count])
