"""A run's checkpoints, one for each step: saving them, pruning them and resuming from them."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from modfs import uri as uris
from modfs.caller import warn
from modfs.checkpoint.frameworks.lookup import team_for
from modfs.checkpoint.loading.calls import load, verify
from modfs.checkpoint.loading.restore import PARTLY_OVERWRITTEN, restore
from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.history import Follower, StepInfo
from modfs.checkpoint.manager.retention import Retention, whole_number
from modfs.checkpoint.manager.run import Request, Run
from modfs.checkpoint.manager.schedule import Schedule, seconds
from modfs.checkpoint.manager.sigterm import SigtermWatch
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.tiers.run import TieredRun
from modfs.checkpoint.saving.calls import stage_then
from modfs.checkpoint.saving.pipeline import take
from modfs.checkpoint.saving.queue import lane_of, release_staging, wait_for_earlier_saves
from modfs.errors import DataLoss, Error, FailedPrecondition, InvalidArgument, NotFound
from modfs.files.copying.order import step_name
from modfs.files.location import Location, locate
from modfs.files.progress import Progress
from modfs.uri import URILike


class Manager:
    """A run's checkpoints, one for each step. Use it from one thread, and close it.

    A step stays if any `keep_` option keeps it. Given none of them, all stay. If a background save
    fails, the next call raises its error instead of doing its work. The first save claims the run,
    after which the saves of any other process that had it are refused.

    Args:
        uri: The run's directory. Step `n` is the checkpoint `step-<n>` in it.
        keep_last: Keep this many of the highest good steps.
        keep_every: Keep the multiples of this number.
        keep_best: Keep this many steps with the best `metric`.
        best: Whether the best metric is the lowest or the highest.
        save_every_steps: Have `should_save` be true for the multiples of this number.
        save_every_seconds: Have it be true once this long has passed since the last save.
        watch_sigterm: Whether SIGTERM, instead of ending the process, makes `should_stop` true.
        group: A process group or `"jax"`, all of whose ranks make the same calls in one order.
        incremental: Whether to clone the tensors that have not changed from an earlier step,
            instead of writing them. On a disk, every other step then shares their blocks.
        local: A directory in which steps commit first, and from which they are uploaded to `uri`
            in the background. It keeps the last two. All ranks must share it.
        max_lag: With `local`, a save waits while more than this many steps are yet to be uploaded.

    Raises:
        InvalidArgument: An option is not a positive number, `best` or `group` is wrong, or one of
            `uri` and `local` lies in the other.
        FailedPrecondition: `watch_sigterm` was asked for outside the main thread.
    """

    def __init__(
        self,
        uri: URILike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best: Literal["min", "max"] = "min",
        save_every_steps: int | None = None,
        save_every_seconds: float | None = None,
        watch_sigterm: bool = False,
        group: Any = None,
        incremental: bool = False,
        local: URILike | None = None,
        max_lag: int = 2,
    ) -> None:
        self._retention = Retention(keep_last, keep_every, keep_best, best)
        self._schedule = Schedule(save_every_steps, save_every_seconds)
        self._group = group
        self._team = team_for(group)
        self._root = self._team.together(lambda: _root_of(uri))
        self._local = None if local is None else self._team.together(lambda: self._beside(local))
        self._incremental, self._max_lag = bool(incremental), whole_number("max_lag", max_lag, 0)
        self._pending: list[Future[None]]
        self._start_afresh()
        self._closed = self._has_staged = False
        self._watch = SigtermWatch() if watch_sigterm else None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            if failure is not error:
                error.add_note(f"An asynchronous save failed too: {failure}")

    def claim(self) -> None:
        """Become the run's one writer now, in place of any other job.

        The first save does this by itself. Call it before `load_latest` if the job that this one
        replaces may still be running, so that it commits nothing that counts after the resume.

        Raises:
            FailedPrecondition: Another job claimed the run at the same moment and won, or the
                manager is closed.
        """
        self.wait()
        self._team.together(self._require_open)
        self._team.require_same("directories", self._place(), "refers")
        self._team.by_leader(self._run.claim)
        if not self._run.fence.is_enforced:
            warn(f"{self._root.uri}: without EXCLUSIVE_CREATE, a claim stops no other job")

    def save(
        self,
        step: SupportsIndex,
        state: Any,
        *,
        metric: SupportsFloat | None = None,
        rewind: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Commit a step, then delete those that are no longer kept.

        Args:
            step: Its number, from 0 up. Saving the highest step again replaces it.
            state: What to save, as for `checkpoint.save`.
            metric: The number by which `keep_best` ranks the step.
            rewind: Whether to delete all later steps, which otherwise block this one.
            progress: Called with the bytes done and the bytes in all, as for `checkpoint.save`.

        Raises:
            FailedPrecondition: Another job has taken over the run, a later good step exists,
                something that no manager wrote is in the way, or the manager is closed.
            InvalidArgument: The step, the metric or the state is wrong, or the ranks disagree.
        """
        self._wait_for_saves()
        new = self._agree_on(step, metric, rewind)
        flat = self._team.together(lambda: take(state, self._local or self._root, self._team))
        self._run.commit(Request(new, rewind, progress), flat, self._team)
        self._schedule.restart()

    def save_async(
        self,
        step: SupportsIndex,
        state: Any,
        *,
        metric: SupportsFloat | None = None,
        rewind: bool = False,
        progress: Progress | None = None,
    ) -> Future[None]:
        """Copy the state, and `save` the copy in the background. The arguments are `save`'s.

        Returns:
            A future, as from `checkpoint.save_async`. It raises if the step is refused.

        Raises:
            InvalidArgument: The step, the metric or the state is wrong, or the ranks disagree.
            FailedPrecondition: The manager is closed.
            ResourceExhausted: There is no memory for the copy.
        """
        self._poll()
        new = self._agree_on(step, metric, rewind)
        finish = partial(self._run.commit, Request(new, rewind, progress))
        future = stage_then(finish, self._run.directory(new.number), state, self._group)
        self._pending.append(future)
        self._has_staged = True
        self._schedule.restart()
        return future

    def load_latest(
        self,
        into: Any = None,
        *,
        strict: bool = True,
        framework: str | None = None,
        device: Any = None,
        progress: Progress | None = None,
    ) -> tuple[int, Any] | None:
        """Return the newest good step and its state, or None if no step was ever committed.

        It warns of each damaged or unfinished step that it skips, and of another tool's run where
        it finds no step. It writes nothing. A manager that another job replaced may save again
        after it.

        Args:
            into: A target to `restore` into. Without one, this is a `load`.
            strict: With `into`, whether every place must match.
            framework: Without `into`, the kind of array to return.
            device: Without `into`, where to put the arrays.
            progress: Called with the bytes done and the bytes in all, as for `load`.

        Raises:
            DataLoss: Every committed step is damaged.
            InvalidArgument: The target does not match, or comes with `framework` or `device`.
            Unimplemented: The newest step has a newer format than this modfs.
            Unavailable: The store cannot be reached. That never passes for an older step.
        """
        if into is not None and (framework is not None or device is not None):
            raise InvalidArgument("with into=, the target decides the framework and the device")
        self.wait()
        team, group = self._team, self._group
        team.require_same("directories", self._place(), "refers")
        touched: list[int] = []

        def read(number: int, directory: Location) -> Any:
            uri = directory.address
            if into is None:
                return load(uri, framework=framework, device=device, group=group, progress=progress)
            if not strict:
                # The step before may lack entries of this one, and so could not overwrite them.
                if touched:
                    raise FailedPrecondition(
                        "a step changed while it was being restored", directory.uri
                    )
                team.by_leader(lambda: verify(uri).tensors)
            try:
                return restore(uri, into, strict=strict, group=group, progress=progress)
            except (DataLoss, NotFound) as error:
                if error.message.endswith(PARTLY_OVERWRITTEN):
                    touched.append(number)
                raise

        try:
            return self._run.read_latest(read, team)
        except Error as error:
            if touched:
                error.add_note(f"The target may be partly overwritten, from step {touched[-1]}.")
            raise
        finally:
            self._schedule.restart()

    def steps(self) -> list[int]:
        """Return the committed steps not known to be damaged, in rising order, after `wait`."""
        return [info.step for info in self.history() if info.condition == "good"]

    def history(self) -> list[StepInfo]:
        """Describe every step, good or not, in rising order, after `wait`. No tensor is read."""
        self.wait()
        return [StepInfo(*row) for row in self._team.by_leader(self._run.describe)]

    def follow(
        self,
        after: SupportsIndex | None = None,
        *,
        interval: float = 5.0,
        timeout: float | None = None,
    ) -> Iterator[int]:
        """Yield the good steps in rising order, and then each that commits, or is saved again.

        It writes nothing, and warns of nothing. It ends once `should_stop` is true.

        Args:
            after: Leave out the steps up to this one that are there already.
            interval: The seconds between looks at the run.
            timeout: End once no step has come for so many seconds.

        Raises:
            InvalidArgument: `after` is no step, or a time is not a number of seconds.
            Unavailable: The store cannot be reached.
        """
        follower = Follower(self._root, None if after is None else whole_number("after", after, 0))
        pause = seconds("interval", interval)
        patience = math.inf if timeout is None else seconds("timeout", timeout, may_be_zero=True)

        def steps() -> Iterator[int]:
            deadline = time.monotonic() + patience
            while not self._poll():
                step, left = self._team.by_leader(
                    lambda: (follower.next_step(), deadline - time.monotonic())  # noqa: B023
                )
                if step is not None:
                    yield step
                    deadline = time.monotonic() + patience
                elif left <= 0:
                    return
                else:
                    time.sleep(min(pause, left))

        return steps()

    def should_save(self, step: SupportsIndex) -> bool:
        """Whether a step is due by `save_every_steps` or `save_every_seconds`, or SIGTERM has come.

        Args:
            step: The one that would be saved. If it is due on any rank, it is on all.

        Raises:
            InvalidArgument: The step is wrong.
        """
        if not (self._schedule.has_rules or self._watch):
            warn("should_save is never true without save_every_steps or save_every_seconds")
        is_due = self._team.together(lambda: self._schedule.is_due(whole_number("a step", step, 0)))
        return self._poll(is_due)

    def should_stop(self) -> bool:
        """Whether any rank that watches SIGTERM has received it."""
        return self._poll()

    def wait(self) -> None:
        """Wait for the asynchronous saves, and raise a failure that no call has raised yet.

        With `local` this also waits for the uploads, and all ranks must call it.

        Raises:
            Unavailable: The bucket cannot be reached. The uploads go on in the background.
        """
        self._forget_parent()
        self._run.wait(self._wait_for_saves, self._team)

    def close(self) -> None:
        """`wait`, then stop watching SIGTERM and refuse further saves. This is not collective."""
        self._closed = True
        self._forget_parent()
        try:
            self._run.close(self._wait_for_saves)
        finally:
            if self._has_staged:
                release_staging()
            if self._watch:
                self._watch.close()

    def _wait_for_saves(self) -> None:
        self._forget_parent()
        failures = [error for future in self._pending if (error := future.exception())]
        self._pending.clear()
        wait_for_earlier_saves(self._local or self._root)
        if failures:
            for later in failures[1:]:
                failures[0].add_note(f"A later save failed too: {later}")
            raise failures[0]

    def _poll(self, is_due: bool = False) -> bool:
        """Raise on all ranks a failure that any saw, or say whether any had SIGTERM or is due."""
        self._forget_parent()
        self._pending = [f for f in self._pending if not f.done() or f.exception()]
        has_failed = any(future.done() and future.exception() for future in self._pending)
        flags = [has_failed, is_due or bool(self._watch and self._watch.received)]
        failed, received = self._team.agree(
            flags, lambda rows: [*map(any, zip(*rows, strict=True))]
        )
        if failed:
            self._team.together(self._wait_for_saves)
        return bool(received)

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._pending = []
        self._run: Run | TieredRun
        if self._local:
            options = self._retention, self._incremental, self._max_lag
            self._run = TieredRun(self._root, self._local, *options)
        else:
            self._run = Run(Fence(self._root), self._retention, incremental=self._incremental)

    def _beside(self, uri: URILike) -> Location:
        local = _root_of(uri)
        one, other = sorted(f"{each.path.rstrip('/')}/" for each in (local, self._root))
        if lane_of(local) == lane_of(self._root) and other.startswith(one):
            raise InvalidArgument(f"this and {self._root.uri} must be apart", local.uri)
        return local

    def _place(self, below: str = "") -> str:
        """Say what all ranks must agree on."""
        through = f" through {self._local.uri.rstrip('/')}" if self._local else ""
        return f"{self._root.uri.rstrip('/')}{below}{through}{' incrementally' * self._incremental}"

    def _forget_parent(self) -> None:
        """A forked child has neither its parent's saves nor its claim."""
        if self._pid != os.getpid():
            self._start_afresh()

    def _require_open(self) -> None:
        if self._closed:
            raise FailedPrecondition("the manager is closed", self._root.uri)

    def _agree_on(self, step: SupportsIndex, metric: SupportsFloat | None, rewind: bool) -> Step:
        def check() -> Step:
            self._require_open()
            number = whole_number("a step", step, 0)
            return Step(number, {}, Status.GOOD, owned=True, metric=_as_metric(metric))

        new = self._team.together(check)
        place = self._place(f"/{step_name(new.number)}")
        self._team.require_same("steps", f"{place} with rewind" if rewind else place)
        return new


def _root_of(uri: URILike) -> Location:
    root = locate(uri)
    if not uris.split(root.given)[0]:  # The working directory may change during the run.
        root = locate(root.path)
    root.refuse_mangled_uri()  # Or the run would start afresh, and fail only later.
    return root


def _as_metric(metric: Any) -> float | None:
    if metric is None:
        return None
    try:
        value = metric.item() if hasattr(metric, "item") else metric
        if not isinstance(value, str | bytes):
            return float(value)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        pass
    raise InvalidArgument(f"a metric must be one real number, not {metric!r:.80}")
