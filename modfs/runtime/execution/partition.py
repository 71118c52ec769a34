"""Holding back a function's kernels, so that devices get them in as few pieces as can be."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from modfs.errors import Error, Internal
from modfs.runtime.devices.base import CPU, Device
from modfs.runtime.devices.subgraphs import Piece, Step
from modfs.runtime.execution.buffers import Buffer, Failure, compute
from modfs.runtime.execution.context import scopes
from modfs.runtime.execution.pending import Job
from modfs.runtime.op import OPS, Op

_MOST_INLINED_BYTES = 64 << 10

_Lane = tuple[Device, bool]
"""A device, and whether kernels go to it in pieces."""


@contextmanager
def partitioned(inputs: Sequence[object]) -> Iterator[None]:
    """Gather the kernels of a call, and run them when it ends or a result is needed."""
    if (
        scopes.batch is not None
        or scopes.graph is not None
        or not any(map(_takes_pieces, list(scopes.context._devices.values())))
        or any(tape._watches(inputs) for tape in scopes.tapes)
    ):
        yield
        return
    batch = scopes.batch = Batch()
    try:
        yield
    finally:
        scopes.batch = None
        batch.finish()


class Batch:
    """Jobs that the dispatcher has checked and placed. They succeed or fail together."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._lock = threading.Lock()
        self._ready = _Flushing(self)
        self._failure: Failure | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._jobs or self._failure)

    def takes(self, op: Op, device: Device) -> bool:
        return self.has_begun or _lane(op, device)[1]

    def submit(self, job: Job) -> None:
        # No batch waits for another, or two threads that share variables could wait forever.
        for buffer in (*job.inputs, job.replaces):
            if buffer and buffer.ready is not self._ready:
                buffer.settle()
        with self._lock:
            if self._failure:
                job.fail(self._failure)
                job.hold(-1)
            else:
                job.result.ready = self._ready
                self._jobs.append(job)
        if self._failure:
            raise self._failure.error

    def finish(self) -> None:
        self.flush()
        if self._failure:
            raise self._failure.error

    def flush(self) -> None:
        """Run what has been held back. Any thread that needs a result may do this."""
        with self._lock:
            if not self._jobs:
                return
            jobs, self._jobs = self._jobs, []
            outer, scopes.batch = scopes.batch, None
            try:
                _run(jobs)
            except Error as error:
                self._fail(jobs, error)
            except BaseException as error:
                self._fail(jobs, Internal(f"a function stopped at {error!r}"))
                raise
            finally:
                scopes.batch = outer
                for job in jobs:
                    job.result.ready = None
                    job.hold(-1)

    def _fail(self, jobs: Sequence[Job], error: Error) -> None:
        self._failure = Failure(error)
        self._failure.reported = True  # The call raises it, so variables return to what they were.
        for job in jobs:
            job.fail(self._failure)
            job.result.ready = None


class _Flushing(threading.Event):
    """To wait for a result that is held back is to run its batch."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._batch = weakref.ref(batch)

    def wait(self, timeout: float | None = None) -> bool:
        if batch := self._batch():
            batch.flush()
        return True


def _takes_pieces(device: Device) -> bool:
    return type(device).execute_piece is not Device.execute_piece


def _lane(op: Op, device: Device) -> _Lane:
    return device, _takes_pieces(device) and OPS.get(op.name) is op


def _run(jobs: Sequence[Job]) -> None:
    """Compute into drafts, and fill the results that anybody holds only if all goes well."""
    drafts = {job.result: Buffer(job.result.device, job.result.spec) for job in jobs}
    own_holds = Counter(buffer for job in jobs for buffer in job.inputs)
    own_holds.update(j.replaces for j in jobs if j.replaces and j.replaces not in j.inputs)
    wanted = {draft: result for result, draft in drafts.items() if result.holds > own_holds[result]}
    rounds = _rounds(
        [
            Job(job.op, [drafts.get(b, b) for b in job.inputs], job.attrs, drafts[job.result], None)
            for job in jobs
        ]
    )
    last_round: dict[Buffer, int] = {}
    for number, groups in enumerate(rounds):
        for group in groups:
            last_round.update(dict.fromkeys(_taken(group), number))
    exported = {*wanted, *last_round}
    passing = [draft for draft in drafts.values() if draft in last_round and draft not in wanted]
    for number, (first, *others) in enumerate(rounds):
        with ThreadPoolExecutor(len(others) or 1, "modfs-pieces") as pool:
            started = [pool.submit(_run_group, group, exported) for group in others]
            _run_group(first, exported)
            for future in started:
                future.result()
        for draft in passing:
            if last_round[draft] == number:
                draft.data = None
    for draft, result in wanted.items():
        result.owned, result.data = draft.owned, draft.data


def _rounds(jobs: Sequence[Job]) -> list[list[list[Job]]]:
    """Return rounds of groups. A group has one lane, and needs only earlier rounds' results."""
    lanes = {job.result: _lane(job.op, job.result.device) for job in jobs}
    round_of: dict[Buffer, int] = {}
    readers: dict[Buffer, list[Buffer]] = defaultdict(list)  # Those in other lanes.
    groups: dict[tuple[int, _Lane], list[Job]] = defaultdict(list)
    for job in jobs:
        lane, number = lanes[job.result], 0
        for buffer in filter(lanes.__contains__, job.inputs):
            number = max(number, round_of[buffer] + (lanes[buffer] != lane))
            if lanes[buffer] != lane:
                readers[buffer].append(job.result)
        round_of[job.result] = number
        groups[number, lane].append(job)

    # A group joins its lane's next one, unless another lane needs it before that is done.
    following: dict[_Lane, int] = {}
    for number, lane in sorted(groups, key=lambda key: -key[0]):
        group, later = groups[number, lane], following.get(lane)
        needs = [round_of[reader] for job in group for reader in readers[job.result]]
        if later is not None and all(need > later for need in needs):
            groups[later, lane][:0] = groups.pop((number, lane))
            round_of.update((job.result, later) for job in group)
        else:
            following[lane] = number
    rounds: dict[int, list[list[Job]]] = defaultdict(list)
    for (number, _), group in groups.items():
        rounds[number].append(group)
    return [rounds[number] for number in sorted(rounds)]


def _taken(group: Sequence[Job]) -> list[Buffer]:
    """Return what a group needs from outside itself."""
    made = {job.result for job in group}
    return list(dict.fromkeys(b for job in group for b in job.inputs if b not in made))


def _run_group(group: Sequence[Job], exported: Collection[Buffer]) -> None:
    device, is_sent = _lane(group[0].op, group[0].result.device)
    if is_sent:
        _send(device, group, exported)
        return
    inner = {job.result for job in group if job.result not in exported}
    last_use = {buffer: job for job in group for buffer in (*job.inputs, job.result)}
    for job in group:
        compute(job.op, job.inputs, job.attrs, job.result, False)
        for buffer in (*job.inputs, job.result):
            if buffer in inner and last_use[buffer] is job:
                buffer.data = None


def _send(device: Device, group: Sequence[Job], exported: Collection[Buffer]) -> None:
    taken, results = _taken(group), [job.result for job in group]
    inputs = [buffer for buffer in taken if not _is_inlined(buffer)]
    constants = [buffer for buffer in taken if _is_inlined(buffer)]
    outputs = [buffer for buffer in results if buffer in exported]
    number = {buffer: index for index, buffer in enumerate([*inputs, *constants, *results])}
    piece = Piece(
        tuple(np.array(buffer.wait()) for buffer in constants),
        tuple(Step(job.op.name, tuple(number[b] for b in job.inputs), job.attrs) for job in group),
        tuple(number[buffer] for buffer in outputs),
        tuple(buffer.spec for buffer in number),
    )
    returned = device.execute_piece(piece, [(buffer.device, buffer.wait()) for buffer in inputs])
    for buffer in inputs:
        if buffer.device is device:
            buffer.owned = False  # An output may be a view of it.
    for buffer, data in zip(outputs, returned, strict=True):
        buffer.data = data


def _is_inlined(buffer: Buffer) -> bool:
    return type(buffer.device) is CPU and buffer.wait().nbytes <= _MOST_INLINED_BYTES
