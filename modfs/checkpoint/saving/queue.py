"""The line of asynchronous saves: in order, few at a time, and finished before the process is."""

from __future__ import annotations

import logging
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from modfs.checkpoint.saving.staging import Stage
from modfs.files.location import Location

MAX_IN_FLIGHT = 2

_log = logging.getLogger("modfs.checkpoint")


class _Line:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.jobs: list[Job] = []
        self.idle = [Stage() for _ in range(MAX_IN_FLIGHT)]  # The warmest is last.


_line = _Line()


class Job:
    """One asynchronous save. It holds a stage from its creation until it ends or is dropped."""

    def __init__(self, place: Location) -> None:
        self.place = place
        self._thread: threading.Thread | None = None
        self._line = line = _line
        with line.changed:
            line.changed.wait_for(lambda: line.idle)
            self.stage = line.idle.pop()
            self._holds_stage = True

    def drop(self) -> None:
        """Give up a job, unless it is under way."""
        if self._thread is None:
            self._leave()

    def start(self, work: Callable[[], None]) -> Future[None]:
        """Do the work after that of all earlier jobs: on a thread, if one can be relied on."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()  # A rank that cancelled would strand the others.
        with self._line.changed:
            self._line.jobs.append(self)
        # The interpreter waits for its threads before it runs `atexit`, and not again after.
        if threading.main_thread().is_alive():
            thread = threading.Thread(
                target=self._run, args=(work, future), name="modfs-save", daemon=False
            )
            try:
                thread.start()
            except RuntimeError:
                pass
            except BaseException:  # Ctrl-C, most likely while waiting for the thread to begin.
                if thread in threading.enumerate():
                    self._thread = thread
                raise
            else:
                self._thread = thread
                return future
        self._run(work, future)
        return future

    def _run(self, work: Callable[[], None], future: Future[None]) -> None:
        line = self._line
        try:
            with line.changed:
                line.changed.wait_for(lambda: line.jobs[0] is self)
            self._thread = threading.current_thread()
            work()
        except BaseException as error:
            self._leave()
            _report(self.place, error)
            future.set_exception(error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            self._leave()  # First, so that a callback of the future may save.
            future.set_result(None)

    def _leave(self) -> None:
        with self._line.changed:
            if self in self._line.jobs:
                self._line.jobs.remove(self)
            if self._holds_stage:
                self._holds_stage = False
                self._line.idle.append(self.stage)
            self._line.changed.notify_all()


def wait_for_earlier_saves(place: Location) -> None:
    """Wait for those to this filesystem, in which links may give one place many names."""
    line = _line
    with line.changed:
        if line.jobs and line.jobs[0]._thread is threading.current_thread():
            return
        earlier = {job for job in line.jobs if job.place.mount.key == place.mount.key}
        line.changed.wait_for(lambda: earlier.isdisjoint(line.jobs))


def _report(place: Location, error: BaseException) -> None:
    """Say so at once: nobody may ever ask the future, and the process may end without `atexit`."""
    reason = "".join(traceback.format_exception_only(error)).rstrip()
    with suppress(Exception):  # A closed standard error must not keep the future from ending.
        _log.error("modfs: the asynchronous save to %s failed: %s", place.uri, reason)


def _leave_to_parent() -> None:
    global _line
    _line = _Line()


os.register_at_fork(after_in_child=_leave_to_parent)
