"""Reading arrays that are bound for somewhere else, such as a device, through little memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from modfs.checkpoint.format.tensors import Box, StoredSpec, StoredTensor
from modfs.checkpoint.loading.allocation import allocate
from modfs.checkpoint.sources import ReadTarget, Source
from modfs.dtypes import DTYPES, Array
from modfs.files.progress import Meter

BATCH_SIZE = 128 << 20


class BatchedRead(NamedTuple):
    """A tensor, or a box of it, and the function that takes it over."""

    tensor: StoredTensor
    take: Callable[[Array], object]
    box: Box | None = None

    @property
    def spec(self) -> StoredSpec:
        spec = self.tensor.spec
        if self.box is None:
            return spec
        nbytes = math.prod(self.box.shape) * DTYPES[spec.dtype].itemsize
        return spec._replace(shape=self.box.shape, nbytes=nbytes)


def read_in_batches(source: Source, reads: Sequence[BatchedRead], meter: Meter) -> None:
    """Hand over one batch while the next is read.

    The handing over stays on the caller's thread, to which the current device and stream belong.
    """

    def read(batch: list[BatchedRead]) -> list[tuple[BatchedRead, Array]]:
        arrays = allocate([each.tensor for each in batch], [each.spec for each in batch])
        pairs = list(zip(batch, arrays, strict=True))
        targets = (ReadTarget(d.tensor, out, d.box.offsets if d.box else None) for d, out in pairs)
        source.read(targets, meter)
        return pairs

    def hand_over(pairs: list[tuple[BatchedRead, Array]]) -> None:
        while pairs:
            wanted, array = pairs.pop()
            wanted.take(array)

    first, *rest = _batches(reads)
    ready = read(first)
    with ThreadPoolExecutor(1, "modfs-read-ahead") as pool:
        for batch in rest:
            ahead = pool.submit(read, batch)
            hand_over(ready)
            ready = ahead.result()
    hand_over(ready)


def _batches(reads: Sequence[BatchedRead]) -> Iterator[list[BatchedRead]]:
    batch: list[BatchedRead] = []
    size = 0
    for wanted in reads:
        nbytes = wanted.spec.nbytes
        if batch and size + nbytes > BATCH_SIZE:
            yield batch
            batch, size = [], 0
        batch.append(wanted)
        size += nbytes
    yield batch
