"""The thread that runs an asynchronous context's ops, in the order of their calls."""

from __future__ import annotations

import queue
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from modfs.errors import Error, Internal
from modfs.runtime.buffers import Buffer, Failure, compute

if TYPE_CHECKING:
    from modfs.runtime.op import Op


class Job(NamedTuple):
    """An op that has one hold on each of its inputs."""

    op: Op
    inputs: Sequence[Buffer]
    attrs: Mapping[str, Any]
    result: Buffer

    def run(self) -> None:
        try:
            compute(*self, reuse=True)
        finally:
            self.release()

    def release(self) -> None:
        for buffer in self.inputs:
            buffer.holds -= 1


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last: threading.Event | None = None
        self._failures: list[Failure] = []

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="modfs-ops", daemon=True)
                self._thread.start()
            self._last = job.result.ready = threading.Event()
            self._jobs.put(job)

    def drain(self) -> None:
        """Wait for every job, then raise the first failure that nobody has seen."""
        if last := self._last:
            last.wait()
        failures, self._failures = self._failures, []
        unseen = [failure.error for failure in failures if not failure.reported]
        for later in unseen[1:10]:
            unseen[0].add_note(f"A later op failed too: {later}")
        if unseen:
            raise unseen[0]

    def stop(self) -> None:
        """Finish the jobs and end the thread. Another job starts another."""
        with self._lock:
            if self._thread is not None:
                self._jobs.put(None)
                self._thread.join()
                self._thread = None

    def _serve(self) -> None:
        while job := self._jobs.get():
            ready = job.result.ready
            assert ready is not None
            self._attempt(job)
            del job  # Its inputs may be large, and the next job a long time coming.
            ready.set()

    def _attempt(self, job: Job) -> None:
        job.result.failure = next(filter(None, map(Buffer.settle, job.inputs)), None)
        if job.result.failure:
            job.release()
            return
        try:
            job.run()
        except BaseException as error:
            named = error if isinstance(error, Error) else Internal(f"{job.op.name}: {error!r}")
            job.result.failure = Failure(named)
            self._failures.append(job.result.failure)
