"""Whether two files hold the same bytes, at the least cost that proves it."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from itertools import zip_longest

import google_crc32c

from modfs.abi import FileStat
from modfs.files.location import Location

_BLOCK_SIZE = 4 * 1024 * 1024
_SAME_MOMENT_NS = 100_000
"""Local files from one tick of the clock have dates this close, in no certain order."""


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
    if quick and 0 < new.mtime_ns < old.mtime_ns - _SAME_MOMENT_NS:
        return True
    for (_, kept), (other, _) in (source, target), (target, source):
        if kept.checksum and kept.checksum.algorithm == "crc32c":
            crc = 0
            with closing(_blocks(other)) as blocks:
                for block in blocks:
                    crc = google_crc32c.extend(crc, block)
                    advance(len(block))
            return f"{crc:08x}" == kept.checksum.value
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
