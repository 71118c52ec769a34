"""Reading tensors that lie as plain bytes in files: ours, and any safetensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import xxhash

from modfs.abi import RandomAccessFile
from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.index import Shard
from modfs.checkpoint.format.tensors import CHUNK_SIZE, DIGEST_SIZE, StoredTensor, bytes_of
from modfs.checkpoint.sources import cold
from modfs.checkpoint.sources.base import ReadTarget, Source
from modfs.checkpoint.sources.scratch import Scratch, copy_into, is_in_line
from modfs.checkpoint.sources.segments import (
    COLD,
    LOCAL,
    REMOTE,
    Segment,
    chunks_of,
    coalesce,
    cut,
    plan_segments,
    segments_of_box,
)
from modfs.checkpoint.sources.shard_files import ShardFiles, explain_size, read_into, read_range
from modfs.dtypes import DTYPES, Array
from modfs.errors import NotFound
from modfs.files.progress import Meter
from modfs.files.tuning import is_remote, threads_for
from modfs.threads import map_in_threads

# With segments smaller than this on average, threads only fight over the interpreter's lock.
_WORTH_THREADS = 16 << 10


class ShardedSource(Source):
    """A subclass says what the shards and the tensors are."""

    def __init__(
        self, files: ShardFiles, shards: list[Shard], tensors: list[StoredTensor], verify: bool
    ) -> None:
        self.tensors = tensors
        self.files = {shard.name: shard.size for shard in shards}
        self._files = files
        self._shards = shards
        self._verify = verify
        self._is_remote = is_remote(files.directory)
        self._sizes = REMOTE if self._is_remote else LOCAL
        self._threads = threads_for(files.directory)

    def close(self) -> None:
        self._files.close()

    def prepare(self, tensors: Sequence[StoredTensor]) -> None:
        # The index locates every tensor, so a partial load has no use for the headers.
        is_whole = len(tensors) == len(self.tensors)
        needed = {piece.shard for tensor in tensors for piece in tensor.pieces}

        def check(number: int) -> None:
            shard = self._shards[number]
            with self._files.open(shard.name) as file:
                if file.stat.size != shard.size:
                    self._check_size(number, file, tensors)
                digest = shard.header_digest if is_whole and self._verify else None
                if not digest or digest == xxhash.xxh3_64_digest(
                    read_range(file, 0, shard.header_size)
                ):
                    return
            if self._files.read_again(shard.name, 0, shard.header_size, digest) is None:
                raise self._files.damage(shard.name, "the header fails its checksum")

        map_in_threads(check, range(len(self._shards)) if is_whole else needed, self._threads)

    def _check_size(
        self, number: int, file: RandomAccessFile, tensors: Sequence[StoredTensor]
    ) -> None:
        lost = [
            (piece.start, tensor.name)
            for tensor in tensors
            for piece in tensor.pieces
            if piece.shard == number and piece.start + piece.nbytes > file.stat.size
        ]
        if lost or self._verify:
            shard = self._shards[number]
            first = f"; the first tensor lost is {min(lost)[1]!r}" if lost else ""
            raise self._files.damage(shard.name, explain_size(file, shard.size) + first)

    def read(self, targets: Iterable[ReadTarget], meter: Meter) -> None:
        def run(requests: list[cold.Request], threads: int) -> None:
            scratch = Scratch(self._sizes.gathered, threads)
            if any(request.direct for request in requests):
                scratch, threads = Scratch.for_device(COLD.gathered, cold.BUFFERS), cold.THREADS
            map_in_threads(
                lambda each: meter.advance(self._fetch(each, scratch)), requests, threads
            )

        segments = plan_segments(targets, self._sizes)
        total = sum(segment.stop - segment.start for segment in segments)
        is_bulky = self._is_remote or total >= len(segments) * _WORTH_THREADS
        if is_bulky and not self._is_remote and cold.may_skip_cache(segments, total, self.readers):
            with closing(cold.rounds(segments, self._files, self._shards)) as rounds:
                for requests in rounds:
                    run(requests, self._threads)
        else:
            requests = list(map(cold.Request, coalesce(segments, self._sizes)))
            run(requests, self._threads if is_bulky else 1)

    def stream(self, tensors: Sequence[StoredTensor]) -> Iterator[memoryview]:
        total = sum(tensor.spec.nbytes for tensor in tensors)
        window = np.empty(min(total, 2 * self._sizes.gathered), np.uint8)
        scratch = Scratch(self._sizes.gathered)
        for batch in _batches(tensors, len(window)):
            segments: list[Segment] = []
            chunks: list[memoryview] = []
            free = window
            for tensor, start, stop in batch:
                out, free = free[: stop - start], free[stop - start :]
                chunks += (out.data[at : at + CHUNK_SIZE] for at in range(0, len(out), CHUNK_SIZE))
                spec, piece = tensor.spec, tensor.pieces[0]
                if piece.box is None:
                    segments += cut(tensor, piece, start, stop, out, len(out))
                    continue
                for box, view in boxes.view_range(out.data, DTYPES[spec.dtype], spec.shape, start):
                    segments += segments_of_box(tensor, box, view)
            for request in coalesce(segments, self._sizes):
                self._fetch(cold.Request(request), scratch)
            yield from chunks

    def map(self, tensors: Sequence[StoredTensor], meter: Meter) -> dict[StoredTensor, Array]:
        regions: dict[int, Array] = {}
        arrays: dict[StoredTensor, Array] = {}
        segments: list[Segment] = []
        for tensor in tensors:
            piece, dtype = tensor.pieces[0], DTYPES[tensor.spec.dtype]
            if piece.box or not piece.nbytes or piece.start % dtype.itemsize:
                continue
            if piece.shard not in regions:
                regions[piece.shard] = np.frombuffer(self._open_region(piece.shard), np.uint8)
            memory = regions[piece.shard][piece.start : piece.start + piece.nbytes]
            if len(memory) < piece.nbytes:
                continue  # The file has shrunk, which reading it will report.
            arrays[tensor] = memory.view(dtype).reshape(tensor.spec.shape)
            segments += cut(tensor, piece, 0, piece.nbytes, memory, self._sizes.direct)

        def check(segment: Segment) -> None:
            assert isinstance(segment.sink, np.ndarray)
            self._check(segment, segment.start, segment.sink.data)
            meter.advance(len(segment.sink))

        map_in_threads(check, segments, self._threads)
        return arrays

    def _open_region(self, number: int) -> memoryview:
        name = self._shards[number].name
        try:
            return self._files.directory.child(name).open_region(copy_on_write=True)
        except NotFound as error:
            raise self._files.missing(name) from error

    def _fetch(self, request: cold.Request, scratch: Scratch) -> int:
        """Read, check and deliver neighbouring segments, and return their size."""
        segments, direct = request
        first, sink = segments[0], segments[0].sink
        with self._files.open(self._shards[first.shard].name) as ordinary:
            file = direct or ordinary
            if len(segments) > 1 or not isinstance(sink, np.ndarray):
                return self._gather(file, segments, scratch)
            if direct and not is_in_line(sink, first.start):
                groups = coalesce(list(chunks_of(first)), COLD)
                return sum(self._gather(file, group, scratch) for group in groups)
            step, memory = (COLD if direct else self._sizes).step, bytes_of(sink).data
            for at in range(0, len(memory), step):
                part = memory[at : at + step]
                self._fill(file, first, first.start + at, part)
                self._check(first, first.start + at, part)
            return len(memory)

    def _gather(self, file: RandomAccessFile, request: list[Segment], scratch: Scratch) -> int:
        """Read segments at once into scratch memory, and pass each on when it is checked."""
        base, size = request[0].start, 0
        with scratch.lend(base, max(segment.stop for segment in request)) as memory:
            self._fill(file, request[0], base, memory)
            for segment in request:
                _, start, stop, _, _, sink = segment
                data = memory[start - base : stop - base]
                self._check(segment, start, data)
                if isinstance(sink, np.ndarray):
                    copy_into(sink, data)
                elif sink:
                    sink(data)
                size += stop - start
        return size

    def _fill(self, file: RandomAccessFile, segment: Segment, start: int, out: memoryview) -> None:
        if read_into(file, start, out) < len(out):
            raise self._files.damage(
                self._shards[segment.shard].name,
                f"the file was cut short while {segment.tensor.name!r} was read",
            )

    def _check(self, segment: Segment, start: int, data: memoryview) -> None:
        """Compare whole chunks, which lie at `start` of their shard, with their checksums.

        A chunk that was spoilt only on its way here is mended in place.
        """
        piece = segment.piece
        if piece.digests is None or not self._verify:
            return
        if piece.nbytes <= CHUNK_SIZE and xxhash.xxh3_64_digest(data) == piece.digests:
            return
        for at in range(0, len(data), CHUNK_SIZE):
            chunk = data[at : at + CHUNK_SIZE]
            place = (start + at - piece.start) // CHUNK_SIZE * DIGEST_SIZE
            name, digest = (
                self._shards[segment.shard].name,
                piece.digests[place : place + DIGEST_SIZE],
            )
            if xxhash.xxh3_64_digest(chunk) == digest:
                continue
            if (sound := self._files.read_again(name, start + at, len(chunk), digest)) is None:
                raise self._files.damage(
                    name,
                    f"the tensor {segment.tensor.name!r} fails its checksum, in bytes "
                    f"{start + at} to {start + at + len(chunk)} of the file",
                )
            chunk[:] = sound


def _batches(
    tensors: Sequence[StoredTensor], size: int
) -> Iterator[list[tuple[StoredTensor, int, int]]]:
    """Group ranges of the tensors' bytes, cut between chunks, into batches of at most `size`."""
    batch: list[tuple[StoredTensor, int, int]] = []
    room = size
    for tensor in tensors:
        start, nbytes = 0, tensor.spec.nbytes
        while start < nbytes:
            count = nbytes - start if nbytes - start <= room else room - room % CHUNK_SIZE
            if count:
                batch.append((tensor, start, start + count))
                start, room = start + count, room - count
            else:
                yield batch
                batch, room = [], size
    if batch:
        yield batch
