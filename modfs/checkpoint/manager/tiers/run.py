"""A run in two tiers: steps commit on a local disk, and are uploaded to the run's bucket.

The bucket has the claim, and is where a rewind commits. Each job takes a claim of its own before
its first save, so a step's epoch says whether a job on another host has since gone back on it.

A claim or a save clears the job to save from that step up with no word from the bucket. A resume,
a refusal, or a failure that a save hears of revokes that, so the next save looks and claims anew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from modfs.caller import warn
from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.history import StepInfo, describe_step
from modfs.checkpoint.manager.retention import Retention
from modfs.checkpoint.manager.run import Request, Run
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.tiers.backlog import Backlog
from modfs.checkpoint.manager.tiers.local import LocalFence, LocalTier
from modfs.checkpoint.manager.tiers.resuming import TieredReader
from modfs.checkpoint.manager.tiers.uploading import upload
from modfs.checkpoint.protocols.team import Team
from modfs.checkpoint.saving.commit import is_same_save
from modfs.errors import DataLoss, Error, FailedPrecondition, ResourceExhausted
from modfs.files.location import Location

_LAST_TWO = Retention(2, None, None, "min")
_LAST = Retention(1, None, None, "min")


class TieredRun:
    """It has the methods of a `Run`. While a step is owed, only its upload may use the bucket."""

    def __init__(
        self, root: Location, local: Location, retention: Retention, incremental: bool, max_lag: int
    ) -> None:
        self._retention, self._max_lag = retention, max_lag
        self.fence, self._local_fence = Fence(root, is_shared=False), LocalFence(local)
        self._bucket = Run(self.fence, retention, incremental=incremental)
        self._disk = Run(self._local_fence, _LAST_TWO, incremental=incremental)
        self._tier = LocalTier(self._local_fence, self._disk.survey)
        self._backlog = Backlog(self._choose, self._upload)
        self._cleared_from: int | None = None
        """The lowest step that may be saved with no word from the bucket. With None, none may."""
        self._unclaimed: int | None = None
        """A step that was resumed from, and that nobody is uploading."""
        self._raised: DataLoss | None = None

    def directory(self, number: int) -> Location:
        return self._disk.directory(number)

    def claim(self) -> None:
        self._cleared_from = None
        self._tier.look()
        self._bucket.survey.note_claims()
        self._look_at_bucket()
        floor = max([*self._bucket.survey.numbers, *self._disk.survey.numbers], default=-1) + 1
        self._claim(floor)
        with suppress(ResourceExhausted):
            self._disk.writer.take(floor)
        self._cleared_from = floor

    def describe(self) -> list[StepInfo]:
        """Describe the bucket's steps, and the local ones that it lacks and should have."""
        self._tier.look()
        found = {info.step: info for info in self._bucket.describe()}
        found.update((step.number, describe_step(step)) for step in self._lacking())
        return [found[number] for number in sorted(found)]

    def read_latest(
        self, read: Callable[[int, Location], Any], team: Team
    ) -> tuple[int, Any] | None:
        self._cleared_from = None
        found = TieredReader(self.fence, self._bucket.survey, self._tier, team).read_latest(read)
        if not team.rank:
            self._unclaimed = max((step.number for step in self._lacking()), default=None)
        return found

    def commit(self, request: Request, flat: FlatState, team: Team) -> None:
        number = request.step.number
        has_claimed = team.by_leader(lambda: self._admit(number, request.rewind))
        request = request._replace(rewind=request.rewind and has_claimed)
        try:
            self._disk.commit(request, flat, team, spared=self._backlog)
        except ResourceExhausted as error:
            team.by_leader(partial(self._go_around, request, has_claimed, str(error)))
            self._bucket.commit(request, flat, team)
            self._cleared_from = None if request.rewind else number
            team.by_leader(lambda: self._make_room(number))
        else:
            team.by_leader(lambda: self._send(request))

    def wait(self, wait_for_saves: Callable[[], None], team: Team) -> None:
        """Wait for saves and uploads, or raise why the newest step is not in the bucket."""

        def wait() -> None:
            with self._backlog.hurried():
                wait_for_saves()
            self._wait_for_uploads()

        team.together(wait)

    def close(self, wait_for_saves: Callable[[], None]) -> None:
        """`wait`, and leave no upload running. The steps before a save that failed still go."""
        try:
            with self._backlog.hurried():
                wait_for_saves()
        except Exception as failure:
            try:
                self._finish()
            except Exception as error:
                failure.add_note(f"An upload failed too: {error}")
            raise
        self._finish()

    def _wait_for_uploads(self) -> None:
        with self._revoking_on(FailedPrecondition):
            self._backlog.wait()
        if self._cleared_from is not None and self._local_fence.held:
            with suppress(Error):  # The next save deletes them too.
                self._disk.writer.prune(_LAST_TWO)
        if (loss := self._backlog.loss) and loss is not self._raised:
            self._raised = loss
            raise loss

    def _finish(self) -> None:
        self._backlog.close()
        self._raised = None  # Even if `wait` has raised the loss of the newest step.
        try:
            self._wait_for_uploads()
        finally:
            self._backlog.loss = None
        if (number := self._unclaimed) is not None:
            self._unclaimed = None
            warn(
                f"step {number} is only in {self._local_fence.root.uri}; a manager uploads it once "
                "it has saved a step, or after claim()"
            )

    def _admit(self, number: int, rewind: bool) -> bool:
        """Refuse a step, or make way for it. Return whether that took a new claim."""
        with self._revoking_on(BaseException):
            self._backlog.report()
        if self._cleared_from is not None and number >= self._cleared_from:
            return False
        self._cleared_from = None
        self._backlog.wait()
        self._tier.look()
        self.fence.check()
        self._look_at_bucket()
        self._bucket.writer.admit(number, rewind)  # A refused save must not replace a live job.
        self._disk.writer.admit(number, rewind)
        self._claim(number)
        if rewind:  # Until the bucket has the rewind, it must have all that there was before.
            self._backlog.wait()
        return True

    @contextmanager
    def _revoking_on(self, failure: type[BaseException]) -> Iterator[None]:
        """After such a failure, have the next save ask the bucket."""
        try:
            yield
        except failure:
            self._cleared_from = None
            raise

    def _look_at_bucket(self) -> None:
        survey = self._bucket.survey
        survey.list_steps()
        survey.examine({*survey.unexamined(), *survey.unsettled, *survey.numbers[-1:]})
        self._tier.judge(self.fence, survey)
        self._tier.require_expendable(survey)

    def _claim(self, floor: int) -> None:
        """Take a new claim in the bucket, and queue the local steps that it lacks."""
        for epoch in self._local_fence.strangers(self.fence):  # No step is left of their run.
            self._local_fence.drop(epoch)
        self._bucket.writer.take(floor, anew=True)
        self._tier.look()
        self.fence.check()
        self._tier.require_expendable(self._bucket.survey)  # A link to it may have led nowhere.
        lacking = self._lacking()
        stamps = (step.stamp for step in self._disk.survey.steps().values())
        self._local_fence.follow(self.fence, min((s.epoch for s in stamps if s), default=None))
        self._disk.survey.forget_all()
        self._bucket.survey.expect(step.save_id for step in lacking)
        self._unclaimed = None
        self._backlog.add(*lacking)

    def _lacking(self) -> list[Step]:
        """Return the good local steps that are newer than the newest good one in the bucket."""
        there = [s for s in self._bucket.survey.steps().values() if s.status is Status.GOOD]
        top = there[-1] if there else Step(-1)
        here = self._tier.judge(self.fence, self._bucket.survey).values()
        good = (step for step in here if step.number >= top.number and step.status is Status.GOOD)
        return [step for step in good if not is_same_save(step.save_id, top.save_id)]

    def _send(self, request: Request) -> None:
        number = request.step.number
        if request.rewind:
            upload(self.directory(number), number, self._bucket, (), rewind=True)
        else:
            self._backlog.add(request.step)
        with self._revoking_on(BaseException):
            self._backlog.wait(self._max_lag, is_patient=True)
        self._cleared_from = number

    def _go_around(self, request: Request, has_claimed: bool, reason: str) -> None:
        """Make way for a step that goes straight to the bucket."""
        number = request.step.number
        warn(f"step {number} goes straight to {self.fence.root.uri}: {reason}")
        if not has_claimed and number == self._cleared_from:
            # Only a new epoch voids the local save that this one replaces.
            self._cleared_from = None
            self._admit(number, request.rewind)
        self._backlog.wait()

    def _make_room(self, number: int) -> None:
        """Or a disk with room for just two steps would keep the same two for good."""
        with suppress(Error):
            self._tier.look()
            self._look_at_bucket()
            self._disk.writer.prune(_LAST)
            self.directory(number).delete_dir()  # If not even its record could be written.

    def _choose(self, owed: Sequence[Step]) -> Step:
        """Take the steps that are kept for long or that replace one there, and then the newest."""
        survey = self._bucket.survey
        survey.examine(survey.unexamined())
        there = {n: step for n, step in survey.steps().items() if step.owned and step.is_committed}
        earlier = [step for step in there.values() if step.number < owed[0].number]
        wanted = self._retention.lasting([*earlier, *owed]) | there.keys()
        return next((step for step in owed if step.number in wanted), owed[-1])

    def _upload(self, number: int) -> None:
        upload(self.directory(number), number, self._bucket, self._backlog)
