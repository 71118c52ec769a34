"""Planning reads of local files that the cache may lack, so as to keep their device busy."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple

from modfs.abi import RandomAccessFile
from modfs.checkpoint.format.index import Shard
from modfs.checkpoint.sources.segments import COLD, LOCAL, Segment, coalesce, in_order
from modfs.checkpoint.sources.shard_files import ShardFiles

THREADS = 16
"""Enough that the device has work while some are checking."""
BUFFERS = 8
"""How many of them may hold scratch memory at once."""
_WORTHWHILE = 4 << 20
_MAX_OVERLAP = 1.5
_STRETCH = 32 << 20
"""How much of a file counts as cached, or not, as a whole."""
_FILES_AT_ONCE = 32


class Request(NamedTuple):
    segments: list[Segment]
    direct: RandomAccessFile | None = None
    """The reader to use, if the bytes are not cached."""


def may_skip_cache(segments: Sequence[Segment], total: int, readers: int) -> bool:
    """Ranks that read the same bytes need the cache, to fetch them from the disk only once."""
    if total < _WORTHWHILE or readers == 1:
        return total >= _WORTHWHILE
    whole = sum(tensor.spec.nbytes for tensor in {segment.tensor for segment in segments})
    return readers * total <= _MAX_OVERLAP * whole


def rounds(
    segments: list[Segment], files: ShardFiles, shards: Sequence[Shard]
) -> Generator[list[Request], None, None]:
    """Yield the requests for a few files at a time. Their readers last until the next is due."""
    for _, some in groupby(in_order(segments), lambda segment: segment.shard // _FILES_AT_ONCE):
        with ExitStack() as stack:
            requests: list[Request] = []
            for shard, own in groupby(some, lambda segment: segment.shard):
                with files.open(shards[shard].name) as file:
                    requests += _requests(file, own, stack)
            yield requests


def _requests(
    file: RandomAccessFile, segments: Iterator[Segment], stack: ExitStack
) -> Iterator[Request]:
    kept = None
    for _, group in groupby(segments, lambda segment: segment.start // _STRETCH):
        stretch = list(group)
        direct = file.open_direct(stretch[0].start, stretch[-1].stop - stretch[0].start)
        if direct is None:
            yield from map(Request, coalesce(stretch, LOCAL))
            continue
        if kept is None:
            kept = direct
            stack.callback(kept.close)
        else:
            direct.close()
        yield from (Request(each, kept) for each in coalesce(stretch, COLD))
