"""Ops that have yet to run, and the queue that runs an asynchronous context's in order."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modfs.errors import Error, FailedPrecondition, Internal
from modfs.runtime.execution.buffers import Buffer, Failure, compute
from modfs.runtime.op import Op

_IDLE_SECONDS = 0.05


class QueuedRun:
    """One run of a function or a session. As in eager code, no op of it follows one that fails."""

    failure: Failure | None = None
    latest: Buffer | None = None

    def finish(self) -> None:
        """Wait for the ops that it has queued so far, and raise if one has failed."""
        if self.latest:
            self.latest.wait()


class PendingOp(NamedTuple):
    """An op that has yet to run."""

    op: Op
    inputs: Sequence[Buffer]
    attrs: Mapping[str, Any]
    result: Buffer
    replaces: Buffer | None
    """The value of the variable that is to take the result."""
    part_of: QueuedRun | None = None

    def hold(self, change: int) -> None:
        """Take, or with -1 release, the buffers that it needs."""
        for buffer in self.inputs:
            buffer.holds += change
        if self.replaces and self.replaces not in self.inputs:
            self.replaces.holds += change

    def run(self) -> None:
        compute(self.op, self.inputs, self.attrs, self.result, True)

    def fail(self, failure: Failure) -> None:
        if old := self.replaces:
            has_failed = old.settle()
            old.owned = False  # The variable may return to it, without having held it meanwhile.
            self.result.last_good = old.last_good if has_failed else old
        self.result.failure = failure


class OpQueue:
    """Its thread ends when it is idle, so nothing has to close it, and an exit waits for it."""

    def __init__(self) -> None:
        self._waiting: deque[PendingOp] = deque()  # The first stays here while it runs.
        self._changed = threading.Condition()
        self._is_serving = False
        self._failures: list[Failure] = []
        weakref.finalize(self, _log_unreported, self._failures)
        _QUEUES.add(self)

    def submit(self, pending: PendingOp) -> None:
        """Queue an op that has taken its holds."""
        pending.result.ready = threading.Event()
        if pending.part_of:
            pending.part_of.latest = pending.result
        for buffer in pending.inputs:
            if buffer.failure and buffer.failure.reported:
                # The caller went on with a result that it knew to be bad, which is a new mistake.
                pending.fail(self._remember(buffer.failure.error))
                break
        with self._changed:
            if not self._is_serving:
                threading.Thread(target=self._serve, name="modfs-ops", daemon=False).start()
                self._is_serving = True
            self._waiting.append(pending)
            self._changed.notify()

    def drain(self) -> None:
        """Wait for every op, then raise the first failure that nobody has seen."""
        with self._changed:
            last = self._waiting[-1].result.ready if self._waiting else None
        if last:
            last.wait()
        with self._changed:
            unseen = [failure for failure in self._failures if not failure.reported]
            self._failures.clear()
            for failure in unseen:
                failure.reported = True
        errors = list(dict.fromkeys(failure.error for failure in unseen))
        for later in errors[1:10]:
            errors[0].add_note(f"A later op failed too: {later}")
        if errors:
            raise errors[0]

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(self._waiting.__len__, _IDLE_SECONDS):
                    self._is_serving = False
                    return
            ready = self._waiting[0].result.ready
            assert ready is not None
            self._attempt(self._waiting[0])
            with self._changed:
                pending = self._waiting.popleft()
                ready.set()
            del pending  # Outside the lock, since freeing its inputs can run anybody's deallocator.

    def _attempt(self, pending: PendingOp) -> None:
        run = pending.part_of
        try:
            inherited = filter(None, map(Buffer.settle, pending.inputs))
            if failure := pending.result.failure or (run and run.failure) or next(inherited, None):
                pending.fail(failure)
            else:
                pending.run()
        except BaseException as error:
            named = error if isinstance(error, Error) else Internal(f"{pending.op.name}: {error!r}")
            pending.fail(self._remember(named))
        finally:
            pending.hold(-1)
        if run:
            run.failure = run.failure or pending.result.failure

    def _remember(self, error: Error) -> Failure:
        failure = Failure(error)
        with self._changed:
            while self._failures and self._failures[-1].reported:
                self._failures.pop()
            self._failures.append(failure)
        return failure

    def _abandon(self) -> None:
        """In a forked child, fail the ops that only the parent's thread is going to finish."""
        waiting, self._waiting = self._waiting, deque()
        self._changed, self._is_serving = threading.Condition(), False
        self._failures.clear()
        for pending in waiting:
            reason = f"{pending.op.name} had not finished at the fork; synchronize before forking"
            pending.result.data, pending.result.failure = None, Failure(FailedPrecondition(reason))
            pending.result.ready = None


def _log_unreported(failures: Sequence[Failure]) -> None:
    for failure in failures:
        if not failure.reported:
            logging.getLogger("modfs").error("An asynchronous op failed unseen: %s", failure.error)


def _after_fork() -> None:
    for queue in _QUEUES:
        queue._abandon()


_QUEUES: weakref.WeakSet[OpQueue] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
