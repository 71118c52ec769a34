"""What PyTorch's two formats share: tensors that are made of views of storages."""

from __future__ import annotations

import mmap
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.tensors import CHUNK_SIZE, Box, StoredTensor
from modfs.checkpoint.sources.base import ReadTarget, Source
from modfs.checkpoint.sources.shard_files import ShardFiles
from modfs.checkpoint.sources.torch.ranges import BLOCK_SIZE
from modfs.checkpoint.sources.torch.storages import Storages
from modfs.dtypes import DTYPES
from modfs.errors import InvalidArgument
from modfs.files.location import Location
from modfs.files.progress import Meter
from modfs.files.tuning import threads_for

_BATCH_SIZE = 16 << 20
_MAX_HELD = 1 << 30
_STREAM_THREADS = 4
_SPARE_ROOM = 64 << 20
_PATIENCE = 120


class ViewSource(Source):
    def __init__(self, directory: Location, verify: bool) -> None:
        self._files = ShardFiles(directory)
        self._verify = verify
        self._storages = Storages(self._files, verify)
        self._threads = threads_for(directory)
        self._room = _Room()

    @abstractmethod
    def _fetch(self, targets: Sequence[ReadTarget], meter: Meter, threads: int) -> None:
        """Fill targets that fit their tensors and are not empty."""

    def close(self) -> None:
        self._files.close()

    def read(self, targets: Iterable[ReadTarget], meter: Meter) -> None:
        self._fetch([target for target in targets if _has_bytes(target)], meter, self._threads)

    def stream(self, tensors: Sequence[StoredTensor]) -> Iterator[memoryview]:
        """A CRC covers a whole storage, so a tensor is held whole until it has been checked.

        One that is too large for that is read twice: to check it, and then in parts.
        """
        threads = min(self._threads, _STREAM_THREADS)
        for batch in _batches(tensors):
            size = sum(stop - start for _, start, stop in batch)
            with self._room.taken(size + min(size, threads * BLOCK_SIZE)):
                # Mapped, so that it goes back to the system and not to this thread's heap.
                free = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
                targets: list[ReadTarget] = []
                chunks: list[memoryview] = []
                for tensor, start, stop in batch:
                    spec, out, free = tensor.spec, free[: stop - start], free[stop - start :]
                    targets += (
                        ReadTarget(tensor, array, box.offsets)
                        for box, array in boxes.view_range(
                            out, DTYPES[spec.dtype], spec.shape, start
                        )
                    )
                    chunks += (out[at : at + CHUNK_SIZE] for at in range(0, len(out), CHUNK_SIZE))
                self._fetch(targets, Meter(None, size), threads)
                # The caller holds the last chunk while the next batch is read, so that is a copy.
                last = memoryview(bytes(chunks.pop()))
                yield from chunks
                del free, out, targets, chunks
            yield last


def box_of(target: ReadTarget) -> Box:
    tensor, out, offsets = target
    shape = tensor.spec.shape if out is None else out.shape
    return Box(offsets or (0,) * len(shape), shape)


def _has_bytes(target: ReadTarget) -> bool:
    tensor, out, offsets = target
    if out is None:
        return bool(tensor.spec.nbytes)
    box, shape = box_of(target), tensor.spec.shape
    fits = out.shape == shape if offsets is None else boxes.fits(box, shape)
    if not fits or out.dtype != DTYPES[tensor.spec.dtype]:
        raise InvalidArgument(f"{tensor.name!r} does not fit {out.dtype} {box}")
    return bool(out.size)


def _batches(tensors: Sequence[StoredTensor]) -> Iterator[list[tuple[StoredTensor, int, int]]]:
    """Group small tensors, and cut the largest, as ranges of their bytes."""
    batch: list[tuple[StoredTensor, int, int]] = []
    size = 0
    for tensor in tensors:
        for start in range(0, tensor.spec.nbytes, _MAX_HELD):
            stop = min(start + _MAX_HELD, tensor.spec.nbytes)
            if batch and size + stop - start > _BATCH_SIZE:
                yield batch
                batch, size = [], 0
            batch.append((tensor, start, stop))
            size += stop - start
    if batch:
        yield batch


class _Room:
    """The memory that all streams share: the most that one has asked for, and a little more."""

    def __init__(self) -> None:
        self._largest = self._used = 0
        self._freed = threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        with self._freed:
            self._largest = max(self._largest, size)
            # A stream whose writer has failed may never be closed, so no wait is for ever.
            self._freed.wait_for(
                lambda: self._used + size <= self._largest + _SPARE_ROOM, _PATIENCE
            )
            self._used += size
        try:
            yield
        finally:
            with self._freed:
                self._used -= size
                self._freed.notify_all()
