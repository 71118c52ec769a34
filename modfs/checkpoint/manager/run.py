"""A run in one directory: a manager's view of it, and the saving of a step to it."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.donors import Donors
from modfs.checkpoint.manager.history import StepInfo, describe_run
from modfs.checkpoint.manager.resuming import RunReader
from modfs.checkpoint.manager.retention import Retention
from modfs.checkpoint.manager.steps import Step
from modfs.checkpoint.manager.survey import Survey
from modfs.checkpoint.manager.writing import BegunSave, RunWriter
from modfs.checkpoint.protocols.team import Team
from modfs.checkpoint.saving.incremental.precedent import Precedent
from modfs.checkpoint.saving.pipeline import write
from modfs.errors import NotFound
from modfs.files.location import Location
from modfs.files.progress import Progress


class Request(NamedTuple):
    """What a call to `save` asks for, apart from the state."""

    step: Step
    rewind: bool
    progress: Progress | None


class Run:
    """Each rank has one. Only rank 0 calls `claim` and `describe`."""

    def __init__(self, fence: Fence, retention: Retention, *, incremental: bool) -> None:
        self.fence = fence
        self.survey = Survey(fence)
        self.writer = RunWriter(fence, self.survey, retention)
        self._donors = Donors(self.survey) if incremental else None

    def directory(self, number: int) -> Location:
        """Return where a save of this step is written."""
        return self.survey.directory(number)

    def claim(self) -> None:
        self.writer.claim()

    def describe(self) -> list[StepInfo]:
        return describe_run(self.fence, self.survey)

    def read_latest(
        self, read: Callable[[int, Location], Any], team: Team
    ) -> tuple[int, Any] | None:
        return RunReader(self.fence, self.survey, team).read_latest(read)

    def commit(
        self, request: Request, flat: FlatState, team: Team, spared: Container[int] = ()
    ) -> None:
        """Save a step, and delete those that it makes obsolete, apart from the `spared`."""
        (new, rewind, progress), donors = request, self._donors
        begun = team.together(lambda: None if team.rank else self.writer.begin(new, rewind=rewind))
        precedent = None
        if donors:
            precedent = donors.precedent(begun.neighbour) if begun else Precedent()
        try:
            doubts = write(
                self.survey.directory(new.number),
                flat,
                overwrite=True,
                progress=progress,
                team=team,
                fenced=begun and begun.fenced,
                precedent=precedent,
            )
        except NotFound:  # As when the job that replaced this one has cleared the step away.
            team.by_leader(self.fence.check)
            raise

        def finish(begun: BegunSave) -> None:
            if donors and donors.condemn(doubts):  # The older steps may now be worth keeping.
                later = [step for step in begun.obsolete if step.number > new.number]
                begun = begun._replace(obsolete=later)
            self.writer.finish(new.number, begun, spared)

        team.together(lambda: finish(begun) if begun else None)

    def wait(self, wait_for_saves: Callable[[], None], team: Team) -> None:
        """A step that is saved has arrived, so the ranks need not meet."""
        wait_for_saves()

    def close(self, wait_for_saves: Callable[[], None]) -> None:
        wait_for_saves()
