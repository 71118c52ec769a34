"""Holding back a function's kernels, so that devices get them in as few subgraphs as can be."""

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
from modfs.runtime.devices.subgraphs import Instruction, Subgraph
from modfs.runtime.execution.buffers import Buffer, Failure, compute
from modfs.runtime.execution.context import scopes
from modfs.runtime.execution.pending import PendingOp
from modfs.runtime.op import OPS, Op

_MOST_INLINED_BYTES = 64 << 10

_Target = tuple[Device, bool]
"""A device, and whether kernels go to it as subgraphs."""


@contextmanager
def partitioned(inputs: Sequence[object]) -> Iterator[None]:
    """Gather the kernels of a call, and run them when it ends or a result is needed."""
    if (
        scopes.partitioner is not None
        or scopes.graph is not None
        or not any(map(_takes_subgraphs, list(scopes.context._devices.values())))
        or any(tape._watches(inputs) for tape in scopes.tapes)
    ):
        yield
        return
    partitioner = scopes.partitioner = Partitioner()
    try:
        yield
    finally:
        scopes.partitioner = None
        partitioner.finish()


class Partitioner:
    """Ops that the dispatcher has checked and placed. They succeed or fail together."""

    def __init__(self) -> None:
        self._held: list[PendingOp] = []
        self._lock = threading.Lock()
        self._ready = _FlushOnWait(self)
        self._failure: Failure | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._held or self._failure)

    def takes(self, op: Op, device: Device) -> bool:
        return self.has_begun or _target(op, device)[1]

    def submit(self, pending: PendingOp) -> None:
        # No partitioner waits for another, or two threads that share variables could wait forever.
        for buffer in (*pending.inputs, pending.replaces):
            if buffer and buffer.ready is not self._ready:
                buffer.settle()
        with self._lock:
            if self._failure:
                pending.fail(self._failure)
                pending.hold(-1)
            else:
                pending.result.ready = self._ready
                self._held.append(pending)
        if self._failure:
            raise self._failure.error

    def finish(self) -> None:
        self.flush()
        if self._failure:
            raise self._failure.error

    def flush(self) -> None:
        """Run what has been held back. Any thread that needs a result may do this."""
        with self._lock:
            if not self._held:
                return
            held, self._held = self._held, []
            try:
                with scopes.overridden(partitioner=None):
                    _run(held)
            except Error as error:
                self._fail(held, error)
            except BaseException as error:
                self._fail(held, Internal(f"a function stopped at {error!r}"))
                raise
            finally:
                for pending in held:
                    pending.result.ready = None
                    pending.hold(-1)

    def _fail(self, held: Sequence[PendingOp], error: Error) -> None:
        self._failure = Failure(error)
        self._failure.reported = True  # The call raises it, so variables return to what they were.
        for pending in held:
            pending.fail(self._failure)
            pending.result.ready = None


class _FlushOnWait(threading.Event):
    """To wait for a result that is held back is to run all that is held back with it."""

    def __init__(self, partitioner: Partitioner) -> None:
        super().__init__()
        self._partitioner = weakref.ref(partitioner)

    def wait(self, timeout: float | None = None) -> bool:
        if partitioner := self._partitioner():
            partitioner.flush()
        return True


def _takes_subgraphs(device: Device) -> bool:
    return type(device).execute_piece is not Device.execute_piece


def _target(op: Op, device: Device) -> _Target:
    return device, _takes_subgraphs(device) and OPS.get(op.name) is op


def _run(held: Sequence[PendingOp]) -> None:
    """Compute into drafts, and fill the results that anybody holds only if all goes well."""
    drafts = {p.result: Buffer(p.result.device, p.result.spec) for p in held}
    own_holds = Counter(buffer for pending in held for buffer in pending.inputs)
    own_holds.update(p.replaces for p in held if p.replaces and p.replaces not in p.inputs)
    wanted = {draft: result for result, draft in drafts.items() if result.holds > own_holds[result]}
    rounds = _rounds(
        [
            PendingOp(op, [drafts.get(b, b) for b in inputs], attrs, drafts[result], None)
            for op, inputs, attrs, result, *_ in held
        ]
    )
    last_round: dict[Buffer, int] = {}
    for number, groups in enumerate(rounds):
        for group in groups:
            last_round.update(dict.fromkeys(_taken(group), number))
    exported = {*wanted, *last_round}
    passing = [draft for draft in drafts.values() if draft in last_round and draft not in wanted]
    for number, (first, *others) in enumerate(rounds):
        with ThreadPoolExecutor(len(others) or 1, "modfs-subgraphs") as pool:
            started = [pool.submit(_run_group, group, exported) for group in others]
            _run_group(first, exported)
            for future in started:
                future.result()
        for draft in passing:
            if last_round[draft] == number:
                draft.data = None
    for draft, result in wanted.items():
        result.owned, result.data = draft.owned, draft.data


def _rounds(held: Sequence[PendingOp]) -> list[list[list[PendingOp]]]:
    """Return rounds of groups. A group has one target, and needs only earlier rounds' results."""
    targets = {pending.result: _target(pending.op, pending.result.device) for pending in held}
    round_of: dict[Buffer, int] = {}
    readers: dict[Buffer, list[Buffer]] = defaultdict(list)  # Those in other targets.
    groups: dict[tuple[int, _Target], list[PendingOp]] = defaultdict(list)
    for pending in held:
        target, number = targets[pending.result], 0
        for buffer in filter(targets.__contains__, pending.inputs):
            number = max(number, round_of[buffer] + (targets[buffer] != target))
            if targets[buffer] != target:
                readers[buffer].append(pending.result)
        round_of[pending.result] = number
        groups[number, target].append(pending)

    # A group joins its target's next one, unless another target needs it before that is done.
    following: dict[_Target, int] = {}
    for number, target in sorted(groups, key=lambda key: -key[0]):
        group, later = groups[number, target], following.get(target)
        needs = [round_of[reader] for pending in group for reader in readers[pending.result]]
        if later is not None and all(need > later for need in needs):
            groups[later, target][:0] = groups.pop((number, target))
            round_of.update((pending.result, later) for pending in group)
        else:
            following[target] = number
    rounds: dict[int, list[list[PendingOp]]] = defaultdict(list)
    for (number, _), group in groups.items():
        rounds[number].append(group)
    return [rounds[number] for number in sorted(rounds)]


def _taken(group: Sequence[PendingOp]) -> list[Buffer]:
    """Return what a group needs from outside itself."""
    made = {pending.result for pending in group}
    return list(dict.fromkeys(b for pending in group for b in pending.inputs if b not in made))


def _run_group(group: Sequence[PendingOp], exported: Collection[Buffer]) -> None:
    device, is_sent = _target(group[0].op, group[0].result.device)
    if is_sent:
        _send(device, group, exported)
        return
    inner = {pending.result for pending in group if pending.result not in exported}
    last_use = {buffer: p for p in group for buffer in (*p.inputs, p.result)}
    for pending in group:
        compute(pending.op, pending.inputs, pending.attrs, pending.result, False)
        for buffer in (*pending.inputs, pending.result):
            if buffer in inner and last_use[buffer] is pending:
                buffer.data = None


def _send(device: Device, group: Sequence[PendingOp], exported: Collection[Buffer]) -> None:
    taken, results = _taken(group), [pending.result for pending in group]
    inputs = [buffer for buffer in taken if not _is_inlined(buffer)]
    constants = [buffer for buffer in taken if _is_inlined(buffer)]
    outputs = [buffer for buffer in results if buffer in exported]
    number = {buffer: index for index, buffer in enumerate([*inputs, *constants, *results])}
    subgraph = Subgraph(
        tuple(np.array(buffer.wait()) for buffer in constants),
        tuple(Instruction(p.op.name, tuple(number[b] for b in p.inputs), p.attrs) for p in group),
        tuple(number[buffer] for buffer in outputs),
        tuple(buffer.spec for buffer in number),
    )
    returned = device.execute_piece(subgraph, [(buffer.device, buffer.wait()) for buffer in inputs])
    for buffer in inputs:
        if buffer.device is device:
            buffer.owned = False  # An output may be a view of it.
    for buffer, data in zip(outputs, returned, strict=True):
        buffer.data = data


def _is_inlined(buffer: Buffer) -> bool:
    return type(buffer.device) is CPU and buffer.wait().nbytes <= _MOST_INLINED_BYTES
