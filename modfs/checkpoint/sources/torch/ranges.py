"""Reading ranges of files: neighbours in one request, and a second time if they seem damaged."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from modfs.abi import RandomAccessFile
from modfs.checkpoint.sources.segments import LOCAL, REMOTE
from modfs.checkpoint.sources.shard_files import ShardFiles, read_into
from modfs.errors import Changed, DataLoss, InvalidArgument, NotFound, Unimplemented
from modfs.files.rereading import read_settled
from modfs.files.tuning import is_remote
from modfs.threads import map_in_threads

_T = TypeVar("_T")

BLOCK_SIZE = 4 << 20
"""The most that one request asks for, unless it is for a pickle or a directory."""
# With jobs smaller than this on average, threads only fight over the interpreter's lock.
_WORTH_THREADS = 64 << 10


class Span(NamedTuple):
    """The bytes `start:stop` of a file."""

    file: str
    start: int
    stop: int


class Reader:
    """One thread's way into a file. It keeps the range that it was last told to hold."""

    is_second = False
    """Whether an earlier read seemed damaged, so that what it gave is in doubt."""

    def __init__(self, file: RandomAccessFile) -> None:
        self._file = file
        self._start, self._held = 0, memoryview(b"")
        self.size = file.stat.size

    def hold(self, start: int, stop: int) -> None:
        if not self._start <= start <= stop <= self._start + len(self._held):
            self._start, self._held = start, self.read(start, min(stop, self.size) - start)

    def read(self, start: int, size: int) -> memoryview:
        at = start - self._start
        if 0 <= at <= at + size <= len(self._held):
            return self._held[at : at + size]
        if not 0 <= start <= start + size <= self.size:
            raise DataLoss("the file is cut short or damaged: a record lies past its end")
        out = np.empty(size, np.uint8).data
        self.fill(start, out)
        return out

    def fill(self, start: int, out: memoryview) -> None:
        if out and read_into(self._file, start, out) < len(out):
            raise DataLoss("the file was cut short while it was read")


class _SecondReader(Reader):
    is_second = True

    def __init__(self, file: RandomAccessFile) -> None:
        super().__init__(file)
        self.digest = xxhash.xxh3_64()

    def fill(self, start: int, out: memoryview) -> None:
        super().fill(start, out)
        self.digest.update(out)


class RangeWork(NamedTuple):
    """Work on a file, which raises `DataLoss` if what it reads is unsound."""

    span: Span
    """What is worth fetching beforehand. The work may read elsewhere too."""
    work: Callable[[Reader], Any]


def run(files: ShardFiles, jobs: Sequence[RangeWork], threads: int) -> list[Any]:
    """Return what each job gives, in order."""
    results: list[Any] = [None] * len(jobs)

    def serve(request: list[int]) -> None:
        name, start, _ = jobs[request[0]].span
        with files.open(name) as file:
            reader = Reader(file)
            if start < (stop := min(reader.size, max(jobs[n].span.stop for n in request))):
                reader.hold(start, stop)
            for number in request:
                results[number] = _settle(files, name, file, reader, jobs[number].work)

    remote = is_remote(files.directory)
    sizes = (job.span.stop - job.span.start or BLOCK_SIZE for job in jobs)
    is_bulky = remote or sum(sizes) >= len(jobs) * _WORTH_THREADS
    requests = _coalesce([job.span for job in jobs], (REMOTE if remote else LOCAL).gap)
    map_in_threads(serve, requests, threads if is_bulky else 1)
    return results


def run_one(files: ShardFiles, name: str, work: Callable[[Reader], _T]) -> _T:
    with files.open(name) as file:
        return _settle(files, name, file, Reader(file), work)


def _coalesce(spans: Sequence[Span], gap: int) -> Iterable[list[int]]:
    """Group the numbers of neighbours. An empty span stays alone."""
    requests: list[list[int]] = []
    name, reach, limit = None, 0, 0
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        file, start, stop = spans[number]
        if file != name or start > reach or stop > limit or start == stop:
            requests.append([])
            name, limit = (file if start < stop else None), start + BLOCK_SIZE
        requests[-1].append(number)
        reach = stop + gap
    return requests


def _settle(
    files: ShardFiles,
    name: str,
    opened: RandomAccessFile,
    reader: Reader,
    work: Callable[[Reader], _T],
) -> _T:
    try:
        try:
            return work(reader)
        except DataLoss:
            return _work_again(files, name, opened, work)
    except (DataLoss, InvalidArgument, Unimplemented) as error:
        error.uri = error.uri or files.directory.child(name).uri
        raise


def _work_again(
    files: ShardFiles, name: str, opened: RandomAccessFile, work: Callable[[Reader], _T]
) -> _T:
    """Work until it succeeds, or has failed twice on the same bytes."""
    location = files.directory.child(name)
    outcomes: list[_T | DataLoss | Changed] = []

    def attempt() -> bytes:
        # An open file may keep what it has read, so this goes to the store anew.
        with closing(location.open_read()) as file:
            reader = _SecondReader(file)
            if file.stat != opened.stat:
                outcomes.append(Changed("the file was replaced while it was read", location.uri))
                return b""
            try:
                outcomes.append(work(reader))
            except DataLoss as error:
                outcomes.append(error)
            return reader.digest.digest()

    try:
        read_settled(attempt, lambda _: not isinstance(outcomes[-1], DataLoss), location.uri)
    except NotFound as error:
        raise files.missing(name) from error
    if isinstance(outcome := outcomes[-1], DataLoss | Changed):
        raise outcome
    return outcome
