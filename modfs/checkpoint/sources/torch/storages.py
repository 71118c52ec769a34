"""Filling arrays from storages, each of which is checked against its own record's CRC."""

from __future__ import annotations

import math
import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from modfs.checkpoint.format.tensors import CHUNK_SIZE, SMALL, bytes_of
from modfs.checkpoint.sources.shard_files import ShardFiles
from modfs.checkpoint.sources.torch.ranges import BLOCK_SIZE, RangeWork, Reader, Span, run, run_one
from modfs.checkpoint.sources.torch.records import ZipRecord, join_crcs
from modfs.checkpoint.sources.torch.views import View
from modfs.dtypes import DTYPES, Array
from modfs.errors import DataLoss, NotFound
from modfs.files.progress import Meter
from modfs.files.tuning import is_remote
from modfs.threads import map_in_threads

_Key = TypeVar("_Key")


class Want(NamedTuple):
    """A view that is not empty, and where it is to go."""

    name: str
    view: View
    out: Array | None
    """None checks the storage and keeps nothing."""

    @property
    def nbytes(self) -> int:
        dtype = DTYPES[self.view.dtype] if self.out is None else self.out.dtype
        return math.prod(self.view.shape) * dtype.itemsize


class Storages:
    """A CRC covers a whole storage, so the first read of any part of one goes through all of it.

    That read keeps a CRC for each block, and later ones fetch only the blocks that they need.
    """

    def __init__(self, files: ShardFiles, verify: bool) -> None:
        self._files = files
        self._verify = verify
        # A local block is summed while its bytes are still in the processor's cache.
        self._step = BLOCK_SIZE if is_remote(files.directory) else CHUNK_SIZE
        # Each run of a block that goes straight to its target is a request of its own.
        self._most_runs = 1 if is_remote(files.directory) else BLOCK_SIZE // SMALL
        self._block_crcs: dict[ZipRecord, list[int]] = {}
        self._first_pass = threading.Lock()

    def read(self, wants: Iterable[Want], meter: Meter, threads: int) -> None:
        small: dict[ZipRecord, list[Want]] = defaultdict(list)
        large: dict[ZipRecord, list[Want]] = defaultdict(list)
        for want in wants:
            storage = want.view.storage
            if isinstance(storage, ZipRecord):
                is_large = storage.is_stored and storage.size > CHUNK_SIZE
                (large if is_large else small)[storage].append(want)
            else:
                _deliver([want], memoryview(storage), 0)
                meter.advance(want.nbytes)
        jobs = [RangeWork(r.span, partial(self._read_counting, r, small[r], meter)) for r in small]
        run(self._files, jobs, threads)
        # Threads that each want a little of one storage leave the whole of it to the first.
        is_shared = any(
            self._is_unchecked(record) and 2 * sum(want.nbytes for want in wanted) <= record.size
            for record, wanted in large.items()
        )
        with self._first_pass if is_shared else nullcontext():
            self._read_in_blocks(large, meter, threads)

    def read_through(self, record: ZipRecord, wants: Sequence[Want], reader: Reader) -> None:
        """Read a storage from end to end, in this thread."""
        record.refresh(reader)
        crc, by_block = 0, _by_block(wants)
        for number, block in enumerate(record.blocks(reader)):
            crc = zlib.crc32(block, crc) if self._verify else 0
            _deliver(by_block.get(number, ()), block, number * BLOCK_SIZE)
        if self._verify and record.crc not in (None, crc):
            raise _mismatch(record, wants)

    def map(self, views: Mapping[_Key, View], threads: int) -> dict[_Key, Array]:
        """Map the views that lie in sound storages as they would in memory. `read` has the rest."""
        mappable = {
            key: (view, view.storage)
            for key, view in views.items()
            if isinstance(view.storage, ZipRecord) and view.storage.is_stored and view.is_verbatim
        }
        records = list(dict.fromkeys(record for _, record in mappable.values()))
        starts = self._locate(records, threads)
        regions = {name: self._open_region(name) for name in {record.file for record in records}}

        def check(record: ZipRecord) -> Array | None:
            memory = regions[record.file][starts[record] :][: record.size]
            is_sound = not self._verify or record.crc in (None, zlib.crc32(memory.data))
            return memory if is_sound and len(memory) == record.size else None

        sound = dict(zip(records, map_in_threads(check, records, threads), strict=True))
        return {
            key: memory[view.offset : view.stop].view(DTYPES[view.dtype]).reshape(view.shape)
            for key, (view, record) in mappable.items()
            if (memory := sound[record]) is not None
            and starts[record] % DTYPES[view.dtype].itemsize == 0
        }

    def _open_region(self, name: str) -> Array:
        try:
            region = self._files.directory.child(name).open_region(copy_on_write=True)
        except NotFound as error:
            raise self._files.missing(name) from error
        return np.frombuffer(region, np.uint8)

    def _locate(self, records: Collection[ZipRecord], threads: int) -> dict[ZipRecord, int]:
        def locate(record: ZipRecord, reader: Reader) -> int:
            record.refresh(reader)
            return record.locate(reader)

        jobs = [RangeWork(Span(r.file, 0, 0), partial(locate, r)) for r in records]
        is_slow = is_remote(self._files.directory)
        return dict(zip(records, run(self._files, jobs, threads if is_slow else 1), strict=True))

    def _read_counting(
        self, record: ZipRecord, wants: Sequence[Want], meter: Meter, reader: Reader
    ) -> None:
        self.read_through(record, wants, reader)
        meter.advance(sum(want.nbytes for want in wants))

    def _is_unchecked(self, record: ZipRecord) -> bool:
        return self._verify and record.crc is not None and record not in self._block_crcs

    def _read_in_blocks(
        self, wants: dict[ZipRecord, list[Want]], meter: Meter, threads: int
    ) -> None:
        starts = self._locate(wants, threads)
        jobs: list[RangeWork] = []
        unchecked: dict[ZipRecord, slice] = {}
        for record, wanted in wants.items():
            start, by_block = starts[record], _by_block(wanted)
            numbers: Sequence[int] = sorted(by_block)
            if self._is_unchecked(record):
                numbers = range(-(-record.size // BLOCK_SIZE))
                unchecked[record] = slice(len(jobs), len(jobs) + len(numbers))
            share, rest = divmod(sum(want.nbytes for want in wanted), len(numbers))
            for number in numbers:
                work = partial(self._read_block, record, start, number, by_block.get(number, []))
                jobs.append(RangeWork(Span(record.file, 0, 0), partial(work, meter, share + rest)))
                rest = 0
        crcs = run(self._files, jobs, threads)
        for record, blocks in unchecked.items():
            if join_crcs(crcs[blocks], record.size) == record.crc:
                self._block_crcs[record] = crcs[blocks]
            else:
                run_one(self._files, record.file, partial(self.read_through, record, wants[record]))

    def _read_block(
        self,
        record: ZipRecord,
        start: int,
        number: int,
        wants: Sequence[Want],
        meter: Meter,
        share: int,
        reader: Reader,
    ) -> int:
        """Deliver one block of a storage whose bytes begin at `start`, and return its CRC."""
        first = number * BLOCK_SIZE
        size = min(BLOCK_SIZE, record.size - first)
        direct = _memory_for(wants, first, size) if len(wants) <= self._most_runs else None
        runs = direct or [np.empty(size, np.uint8).data]
        crc, position = 0, start + first
        for part in (r[at : at + self._step] for r in runs for at in range(0, len(r), self._step)):
            reader.fill(position, part)
            position += len(part)
            crc = zlib.crc32(part, crc) if self._verify and record.crc is not None else 0
        if (known := self._block_crcs.get(record)) and known[number] != crc:
            raise _mismatch(record, wants)
        if direct is None:
            _deliver(wants, runs[0], first)
        meter.advance(share)
        return crc


def _by_block(wants: Iterable[Want]) -> dict[int, list[Want]]:
    blocks = defaultdict(list)
    for want in wants:
        for number in range(want.view.offset // BLOCK_SIZE, (want.view.stop - 1) // BLOCK_SIZE + 1):
            blocks[number].append(want)
    return blocks


def _memory_for(wants: Sequence[Want], start: int, size: int) -> list[memoryview] | None:
    """Return the parts of the targets that, end to end, can take a block as it is, if any can."""
    runs, reach = [], start
    for _, view, out in sorted(wants, key=lambda want: want.view.offset):
        if out is None or not out.flags.c_contiguous or out.dtype != DTYPES[view.dtype]:
            return None
        if not view.is_verbatim or max(view.offset, start) != reach:
            return None
        runs.append(bytes_of(out).data[reach - view.offset : start + size - view.offset])
        reach += len(runs[-1])
    return runs if reach == start + size else None


def _deliver(wants: Iterable[Want], block: memoryview, start: int) -> None:
    for _, view, out in wants:
        if out is not None:
            view.scatter(block, start, out)


def _mismatch(record: ZipRecord, wants: Sequence[Want]) -> DataLoss:
    what = f"the tensor {wants[0].name!r:.200}" if wants else "a storage"
    return DataLoss(f"{what} fails its checksum, the CRC of {record}")
