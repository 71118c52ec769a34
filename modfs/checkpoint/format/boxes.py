"""The geometry of rectangular parts of tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from modfs.checkpoint.format.tensors import Box, Shape, make_shape
from modfs.dtypes import Array

MAX_SPLIT_AXES = 8


def make_box(offsets: Any, shape: Any) -> Box:
    """Return a box from untrusted JSON, or raise `ValueError` or `TypeError`."""
    if type(offsets) is not list or type(shape) is not list:
        raise ValueError(f"{[offsets, shape]!r:.80} is not a box")
    return _checked_box(len(offsets), *offsets, *shape)


# A rank holds the same box of many tensors. Untyped, 1.0 and True would pass for a 1 seen before.
@functools.lru_cache(maxsize=1024, typed=True)
def _checked_box(axes: int, *numbers: Any) -> Box:
    return Box(make_shape(numbers[:axes]), make_shape(numbers[axes:]))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover the elements `start:stop`, counted in row-major order, with a few boxes, in order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    inner, row = shape[1:], math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield Box((index, *[0] * len(inner)), (rows, *inner))
            start += rows * row
        else:
            count = min(row - within, stop - start)
            for box in boxes_of_range(inner, within, within + count):
                yield Box((index, *box.offsets), (1, *box.shape))
            start += count


def view_range(
    memory: memoryview, dtype: np.dtype[np.generic], shape: Shape, start: int
) -> Iterator[tuple[Box, Array]]:
    """View `memory`, which stands for a tensor's bytes from `start`, as boxes of that tensor."""
    elements = np.frombuffer(memory, np.uint8).view(dtype)
    first = start // dtype.itemsize
    for box in boxes_of_range(shape, first, first + len(elements)):
        size = math.prod(box.shape)
        yield box, elements[:size].reshape(box.shape)
        elements = elements[size:]


def shift(box: Box, offsets: Shape) -> Box:
    return Box(tuple(a + b for a, b in zip(box.offsets, offsets, strict=True)), box.shape)


def intersect(a: Box, b: Box) -> Box | None:
    offsets, shape = [], []
    for a_start, a_size, b_start, b_size in zip(*a, *b, strict=True):
        start, stop = max(a_start, b_start), min(a_start + a_size, b_start + b_size)
        if stop <= start:  # As with nearly every piece that a rank tries.
            return None
        offsets.append(start)
        shape.append(stop - start)
    return Box(tuple(offsets), tuple(shape))


def part(array: Array, box: Box, origin: Shape | None = None) -> Array:
    """Return a view of `box` in an array whose first element is at `origin`."""
    if origin is not None:
        box = shift(box, tuple(-offset for offset in origin))
    slices = tuple(map(slice, box.offsets, _ends(box)))
    return array[slices] if slices else array


def span(box: Box, outer: Box) -> tuple[int, int]:
    """Return the shortest row-major range of the elements of `outer` that holds all of `box`."""
    first = last = 0
    for offset, size, origin, extent in zip(*box, *outer, strict=True):
        first = first * extent + offset - origin
        last = last * extent + offset - origin + size - 1
    return first, last + 1


def fits(box: Box, shape: Shape) -> bool:
    return len(box.offsets) == len(box.shape) == len(shape) and all(
        0 <= start <= end <= size
        for start, end, size in zip(box.offsets, _ends(box), shape, strict=True)
    )


def tile(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether the boxes cover every element of `shape` exactly once.

    A box is a signed sum of the orthants at its corners, so the boxes tile the shape if and only
    if all their corners cancel but the origin. That takes linear time, unlike comparing pairs.
    """
    corners: Counter[Shape] = Counter()
    for box in boxes:
        if not fits(box, shape):
            return False
        if 0 in box.shape:
            continue
        edges = [
            ((start, 1), (end, -1)) if end < size else ((start, 1),)
            for start, end, size in zip(box.offsets, _ends(box), shape, strict=True)
        ]
        if sum(len(edge) - 1 for edge in edges) > MAX_SPLIT_AXES:
            return False
        for corner in itertools.product(*edges):
            corners[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    left = {corner: count for corner, count in corners.items() if count}
    return left == ({} if 0 in shape else {(0,) * len(shape): 1})


def _ends(box: Box) -> Shape:
    return tuple(start + size for start, size in zip(box.offsets, box.shape, strict=True))
