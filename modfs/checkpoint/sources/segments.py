"""Planning reads: from the tensors that are wanted to a few large ranges of files."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.collector import collector_paused
from modfs.checkpoint.format.tensors import (
    CHUNK_SIZE,
    Box,
    Piece,
    StoredTensor,
    bytes_of,
    new_record,
)
from modfs.checkpoint.sources.base import ReadTarget
from modfs.dtypes import DTYPES, Array
from modfs.errors import InvalidArgument

Sink: TypeAlias = Array | Callable[[memoryview], None] | None
"""The contiguous memory that takes a segment's bytes as they are, or a function that places them.

An array and not a memoryview, since the garbage collector would walk 100,000 of those often.
"""


class Segment(NamedTuple):
    """Whole chunks of one piece, which lie at `start:stop` of a shard."""

    shard: int
    start: int
    stop: int
    tensor: StoredTensor
    piece: Piece
    sink: Sink


class ReadSizes(NamedTuple):
    """The sizes of request that suit a store."""

    direct: int
    """The most that one thread takes on at once, straight into an array."""
    step: int
    """The most of that to ask for in one call."""
    gathered: int
    """The most to read into scratch memory."""
    alone: int
    """From this size, a segment is worth a request of its own to spare the copy."""
    gap: int
    """Unwanted bytes that cost less than another request."""


LOCAL = ReadSizes(direct=8 << 20, step=CHUNK_SIZE, gathered=CHUNK_SIZE, alone=64 << 10, gap=4096)
COLD = ReadSizes(direct=8 << 20, step=8 << 20, gathered=4 << 20, alone=2 << 20, gap=64 << 10)
"""For a local file that is read around the cache, so that nothing reads ahead."""
REMOTE = ReadSizes(direct=16 << 20, step=16 << 20, gathered=8 << 20, alone=4 << 20, gap=64 << 10)


@collector_paused()
def plan_segments(targets: Iterable[ReadTarget], sizes: ReadSizes) -> list[Segment]:
    segments: list[Segment] = []
    for tensor, out, offsets in targets:
        if out is None:
            for piece in tensor.pieces:
                segments += cut(tensor, piece, 0, piece.nbytes, None, sizes.gathered)
            continue
        spec, piece = tensor.spec, tensor.pieces[0]
        if out.dtype != DTYPES[spec.dtype] or (offsets is None and out.shape != spec.shape):
            raise InvalidArgument(f"{tensor.name!r} does not fit {out.dtype}{list(out.shape)}")
        if offsets is not None or piece.box or not out.flags.c_contiguous:
            region = Box(offsets or (0,) * out.ndim, out.shape)
            segments += segments_of_box(tensor, region, out)
        elif spec.nbytes > sizes.direct:
            segments += cut(tensor, piece, 0, spec.nbytes, bytes_of(out), sizes.direct)
        elif spec.nbytes:
            fields = piece.shard, piece.start, piece.start + spec.nbytes, tensor, piece, out
            segments.append(new_record(Segment, fields))
    return segments


def cut(
    tensor: StoredTensor, piece: Piece, start: int, stop: int, out: Array | None, size: int
) -> Iterator[Segment]:
    """Cut the bytes `start:stop` of a piece into segments of at most `size`, bound for `out`."""
    for first in range(start, stop, size):
        last = min(first + size, stop)
        sink = None if out is None else out[first - start : last - start]
        yield Segment(piece.shard, piece.start + first, piece.start + last, tensor, piece, sink)


def chunks_of(segment: Segment) -> Iterator[Segment]:
    """Cut a segment that is bound for an array into one for each chunk."""
    _, start, stop, tensor, piece, out = segment
    assert isinstance(out, np.ndarray)
    return cut(tensor, piece, start - piece.start, stop - piece.start, bytes_of(out), CHUNK_SIZE)


def segments_of_box(tensor: StoredTensor, region: Box, out: Array) -> Iterator[Segment]:
    """Yield the chunks, of any piece, that hold a part of `region`."""
    if not boxes.fits(region, tensor.spec.shape):
        raise InvalidArgument(f"{region} is not inside {tensor.name!r}")
    itemsize = out.dtype.itemsize
    for piece in tensor.pieces:
        held = piece.box or Box((0,) * out.ndim, tensor.spec.shape)
        common = boxes.intersect(held, region)
        if common is None:
            continue
        first, last = boxes.span(common, held)
        for start in range(
            first * itemsize // CHUNK_SIZE * CHUNK_SIZE, last * itemsize, CHUNK_SIZE
        ):
            stop = min(start + CHUNK_SIZE, piece.nbytes)
            parts = boxes.boxes_of_range(held.shape, start // itemsize, stop // itemsize)
            if any(boxes.intersect(boxes.shift(box, held.offsets), region) for box in parts):
                sink = partial(_scatter, held, start, region, out)
                yield Segment(
                    piece.shard, piece.start + start, piece.start + stop, tensor, piece, sink
                )


def _scatter(held: Box, start: int, region: Box, out: Array, chunk: memoryview) -> None:
    for box, values in boxes.view_range(chunk, out.dtype, held.shape, start):
        placed = boxes.shift(box, held.offsets)
        if common := boxes.intersect(placed, region):
            boxes.part(out, common, region.offsets)[...] = boxes.part(
                values, common, placed.offsets
            )


def in_order(segments: list[Segment]) -> list[Segment]:
    """Sort by shard and then by start, in two passes, which make no tuple for each."""
    return sorted(sorted(segments, key=operator.itemgetter(1)), key=operator.itemgetter(0))


def coalesce(segments: list[Segment], sizes: ReadSizes) -> list[list[Segment]]:
    """Group small neighbours, so that each group is one request."""
    requests: list[list[Segment]] = []
    shard = reach = limit = -1
    for segment in in_order(segments):
        start, stop = segment.start, segment.stop
        is_alone = stop - start >= sizes.alone
        if is_alone or segment.shard != shard or start > reach or stop > limit:
            requests.append([])
            shard = -1 if is_alone else segment.shard
            limit = start + sizes.gathered
        requests[-1].append(segment)
        reach = stop + sizes.gap
    return requests
