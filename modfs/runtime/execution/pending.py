"""The thread that runs an asynchronous context's ops, in the order of their calls."""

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


class Job(NamedTuple):
    """An op that has yet to run."""

    op: Op
    inputs: Sequence[Buffer]
    attrs: Mapping[str, Any]
    result: Buffer
    replaces: Buffer | None
    """The value of the variable that is to take the result."""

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


class Worker:
    """Its thread ends when it is idle, so nothing has to close it, and an exit waits for it."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()  # The first stays here while it runs.
        self._changed = threading.Condition()
        self._is_serving = False
        self._failures: list[Failure] = []
        weakref.finalize(self, _log_unreported, self._failures)
        _WORKERS.add(self)

    def submit(self, job: Job) -> None:
        """Queue a job that has taken its holds."""
        job.result.ready = threading.Event()
        for buffer in job.inputs:
            if buffer.failure and buffer.failure.reported:
                # The caller went on with a result that it knew to be bad, which is a new mistake.
                job.fail(self._remember(buffer.failure.error))
                break
        with self._changed:
            if not self._is_serving:
                threading.Thread(target=self._serve, name="modfs-ops", daemon=False).start()
                self._is_serving = True
            self._jobs.append(job)
            self._changed.notify()

    def drain(self) -> None:
        """Wait for every job, then raise the first failure that nobody has seen."""
        with self._changed:
            last = self._jobs[-1].result.ready if self._jobs else None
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
                if not self._changed.wait_for(self._jobs.__len__, _IDLE_SECONDS):
                    self._is_serving = False
                    return
            ready = self._jobs[0].result.ready
            assert ready is not None
            self._attempt(self._jobs[0])
            with self._changed:
                job = self._jobs.popleft()
                ready.set()
            del job  # Outside the lock, since freeing its inputs can run anybody's deallocator.

    def _attempt(self, job: Job) -> None:
        try:
            if failure := job.result.failure or next(
                filter(None, map(Buffer.settle, job.inputs)), None
            ):
                job.fail(failure)
            else:
                job.run()
        except BaseException as error:
            named = error if isinstance(error, Error) else Internal(f"{job.op.name}: {error!r}")
            job.fail(self._remember(named))
        finally:
            job.hold(-1)

    def _remember(self, error: Error) -> Failure:
        failure = Failure(error)
        with self._changed:
            while self._failures and self._failures[-1].reported:
                self._failures.pop()
            self._failures.append(failure)
        return failure

    def _abandon(self) -> None:
        """In a forked child, fail the jobs that only the parent's thread is going to finish."""
        jobs, self._jobs = self._jobs, deque()
        self._changed, self._is_serving = threading.Condition(), False
        self._failures.clear()
        for job in jobs:
            reason = f"{job.op.name} had not finished at the fork; synchronize before forking"
            job.result.data, job.result.failure = None, Failure(FailedPrecondition(reason))
            job.result.ready = None


def _log_unreported(failures: Sequence[Failure]) -> None:
    for failure in failures:
        if not failure.reported:
            logging.getLogger("modfs").error("An asynchronous op failed unseen: %s", failure.error)


def _after_fork() -> None:
    for worker in _WORKERS:
        worker._abandon()


_WORKERS: weakref.WeakSet[Worker] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
