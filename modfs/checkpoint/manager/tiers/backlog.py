"""The local steps that the bucket is owed, and the one thread that sees to them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from modfs.caller import warn
from modfs.checkpoint.manager.steps import Step
from modfs.errors import DataLoss, FailedPrecondition

PAUSE = 1.0
"""The seconds between attempts on a bucket that is down. Each attempt has retries of its own."""

_log = logging.getLogger("modfs.checkpoint")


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
        self._has_thread = self._is_busy = self._is_closed = self._is_hurried = False
        self._begun = self._ended = 0  # Attempts.
        self._failure: Exception | None = None  # That of the last.
        self._warnings: dict[int | None, str] = {}  # By lost step. None is a passing failure.
        self.loss: DataLoss | None = None
        """Why the newest step will never arrive."""

    def __contains__(self, number: object) -> bool:
        return number in self._owed

    def add(self, *steps: Step) -> None:
        with self._changed:
            self._owed.update((step.number, step) for step in steps)
            self.loss = None if steps else self.loss
            is_needed = bool(self._owed) and not self._has_thread
            self._has_thread |= is_needed
        if is_needed:
            self._start()

    def report(self) -> None:
        """Warn of what has failed meanwhile, or raise it if this job was refused."""
        with self._changed:
            warnings, self._warnings = self._warnings, {}
            if isinstance(refusal := self._failure, FailedPrecondition):
                self._owed, self._failure = {}, None
                raise refusal
        for text in warnings.values():
            warn(text)

    def wait(self, most: int = 0, *, is_patient: bool = False) -> None:
        """Wait until at most so many are owed, or raise why an attempt since this call has failed.

        If `is_patient`, a bucket that is down is waited for.
        """
        with self._changed:
            seen = self._begun
            while len(self._owed) > most and not self._is_refused:
                if is_patient and self._is_hurried:
                    break
                if self._failure and self._ended > seen:
                    if not (is_patient and self._may_pass):
                        self._failure.add_note(f"Step {max(self._owed)} has not been uploaded.")
                        raise self._failure
                    seen = self._ended
                    self.report()
                    self._changed.wait(PAUSE)
                else:
                    self._take_a_turn()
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

    @property
    def _is_refused(self) -> bool:
        return isinstance(self._failure, FailedPrecondition)

    @property
    def _may_pass(self) -> bool:
        """Whether the failure is worth waiting out. An interpreter that is exiting cannot."""
        return isinstance(self._failure, ConnectionError) and threading.main_thread().is_alive()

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
                while self._owed and not (self._is_closed or self._is_refused):
                    self._take_a_turn()
                    if self._failure and not (is_patient and self._may_pass):
                        break
                    if self._failure:
                        self._changed.wait(PAUSE)
            finally:
                self._has_thread = False

    def _take_a_turn(self) -> None:
        """Make an attempt, or wait for the one under way. The lock is let go meanwhile."""
        if self._is_busy:
            self._changed.wait()
            return
        owed = [self._owed[number] for number in sorted(self._owed)]
        step, failure = owed[-1], None
        self._is_busy, self._begun = True, self._begun + 1
        self._changed.release()
        try:
            step = self._choose(owed)
            self._upload(step.number)
        except Exception as error:
            failure = error
            _log.warning("modfs: step %d was not uploaded: %s", step.number, error)
        finally:
            self._changed.acquire()
            self._is_busy = False
            self._changed.notify_all()
        self._settle(step, failure)

    def _settle(self, step: Step, failure: Exception | None) -> None:
        number, is_lost = step.number, isinstance(failure, DataLoss)
        self._ended, self._failure = self._begun, None if is_lost else failure
        if is_lost:
            self._warnings[number] = f"step {number} will never be uploaded: {failure}"
        elif failure:
            self._warnings[None] = f"step {number} is only on the local disk so far: {failure}"
        else:
            self._warnings.pop(None, None)
            self._owed = {n: owed for n, owed in self._owed.items() if n >= number}
        if not self._failure and self._owed.get(number) is step:  # Or it was saved again meanwhile.
            if isinstance(failure, DataLoss) and number == max(self._owed):
                self.loss = failure
            del self._owed[number]
