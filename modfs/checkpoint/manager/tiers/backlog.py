"""The local steps that the bucket is owed, and the one thread that sees to them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from modfs.caller import warn
from modfs.checkpoint.manager.steps import Step
from modfs.errors import DataLoss, FailedPrecondition

PAUSE = 1.0
"""The seconds between attempts on a bucket that is down. Each attempt has retries of its own."""

_log = logging.getLogger("modfs.checkpoint")


class _Failure(NamedTuple):
    """An attempt that has failed, and left its step owed."""

    error: Exception
    attempt: int

    @property
    def is_refusal(self) -> bool:
        return isinstance(self.error, FailedPrecondition)

    @property
    def may_pass(self) -> bool:
        """Whether it is worth waiting out. An interpreter that is exiting cannot."""
        return isinstance(self.error, ConnectionError) and threading.main_thread().is_alive()


class Backlog:
    """A step is *owed* until it has arrived, or a later one has arrived in its stead.

    There is one attempt at a time. Whoever waits makes it, if the thread does not.

    Args:
        choose: Picks the next of the owed steps, which it gets in rising order.
        upload: Brings a step to the bucket. `DataLoss` means that it never can, and
            `FailedPrecondition` that this job may not.
    """

    def __init__(
        self, choose: Callable[[Sequence[Step]], Step], upload: Callable[[int], None]
    ) -> None:
        self._choose, self._upload = choose, upload
        self._changed = threading.Condition()
        self._owed: dict[int, Step] = {}
        self._attempts = 0  # Those begun.
        self._failure: _Failure | None = None  # Of the last to end.
        self._is_attempting = self._has_thread = self._is_closed = self._is_hurried = False
        self._warnings: dict[int | None, str] = {}  # By lost step. None is a passing failure.
        self.loss: DataLoss | None = None
        """Why the newest step will never arrive."""

    def __contains__(self, number: object) -> bool:
        return number in self._owed

    def add(self, *steps: Step) -> None:
        with self._changed:
            self._owed.update((step.number, step) for step in steps)
            if steps:
                self.loss = None
            is_needed = bool(self._owed) and not self._has_thread
            self._has_thread |= is_needed
        if is_needed:
            self._start()

    def report(self) -> None:
        """Warn of what has failed meanwhile, or raise it if this job was refused."""
        with self._changed:
            warnings, self._warnings = self._warnings, {}
            if (failure := self._failure) and failure.is_refusal:
                self._owed, self._failure = {}, None
                raise failure.error
        for text in warnings.values():
            warn(text)

    def wait(self, most: int = 0, *, is_patient: bool = False) -> None:
        """Wait until at most so many are owed, or raise why an attempt since this call has failed.

        If `is_patient`, a bucket that is down is waited for.
        """
        with self._changed:
            seen = self._attempts
            while self._owes_more_than(most) and not (is_patient and self._is_hurried):
                failure = self._failure
                if not failure or failure.attempt <= seen:
                    self._attempt()
                elif is_patient and failure.may_pass:
                    seen = failure.attempt
                    self.report()
                    self._changed.wait(PAUSE)
                else:
                    failure.error.add_note(f"Step {max(self._owed)} has not been uploaded.")
                    raise failure.error
        self.report()

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """Within this, no patient wait lasts: the caller is about to wait for every step."""
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()
        try:
            yield
        finally:
            self._is_hurried = False

    def close(self) -> None:
        """Leave all further attempts to `wait`."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _owes_more_than(self, most: int) -> bool:
        """A job that was refused owes nothing."""
        return len(self._owed) > most and not (self._failure and self._failure.is_refusal)

    def _start(self) -> None:
        # The interpreter waits for its threads before it runs `atexit`, and not again after.
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                threading.Thread(target=self._work, name="modfs-upload", daemon=False).start()
                return
        self._work(is_patient=False)

    def _work(self, *, is_patient: bool = True) -> None:
        with self._changed:
            try:
                while self._owes_more_than(0) and not self._is_closed:
                    self._attempt()
                    if self._failure:
                        if not (is_patient and self._failure.may_pass):
                            break
                        self._changed.wait(PAUSE)
            finally:
                self._has_thread = False

    def _attempt(self) -> None:
        """Make an attempt, or wait for the one under way."""
        if self._is_attempting:
            self._changed.wait()
            return
        owed = [self._owed[number] for number in sorted(self._owed)]
        step, error = owed[-1], None
        with self._attempting():
            try:
                step = self._choose(owed)
                self._upload(step.number)
            except Exception as caught:
                error = caught
                _log.warning("modfs: step %d was not uploaded: %s", step.number, error)
        if error is None:
            self._note_arrival(step)
        elif isinstance(error, DataLoss):
            self._note_loss(step, error)
        else:
            self._failure = _Failure(error, self._attempts)
            self._warnings[None] = f"step {step.number} is only on the local disk so far: {error}"

    @contextmanager
    def _attempting(self) -> Iterator[None]:
        """Let go of the lock, and keep other attempts out."""
        self._attempts += 1
        self._is_attempting = True
        self._changed.release()
        try:
            yield
        finally:
            self._changed.acquire()
            self._is_attempting = False
            self._changed.notify_all()

    def _note_arrival(self, step: Step) -> None:
        self._failure = None
        self._warnings.pop(None, None)
        self._owed = {n: owed for n, owed in self._owed.items() if n >= step.number}
        if self._is_still_owed(step):
            del self._owed[step.number]

    def _note_loss(self, step: Step, loss: DataLoss) -> None:
        self._failure = None
        self._warnings[step.number] = f"step {step.number} will never be uploaded: {loss}"
        if self._is_still_owed(step):
            if step.number == max(self._owed):
                self.loss = loss
            del self._owed[step.number]

    def _is_still_owed(self, step: Step) -> bool:
        """False if its number was saved again during the attempt."""
        return self._owed.get(step.number) is step
