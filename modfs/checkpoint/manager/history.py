"""A run as an onlooker sees it: the steps that it has, and those that come."""

from __future__ import annotations

from typing import NamedTuple

from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.survey import Survey
from modfs.files.copying.order import INDEX_NAME
from modfs.files.location import Location


class StepInfo(NamedTuple):
    """One step of a run."""

    step: int
    time: float | None
    """When its index, or else its newest file, was written there, in seconds since the epoch."""
    nbytes: int
    """Of its files."""
    metric: float | None
    condition: str
    """`good`, `damaged`, `unfinished`, or `discarded` if it is only waiting to be deleted."""


def describe_run(fence: Fence, survey: Survey) -> list[StepInfo]:
    fence.list_claims()
    survey.list_steps()
    survey.examine(survey.numbers)
    return [describe_step(step) for step in survey.steps().values() if step.entries]


def describe_step(step: Step) -> StepInfo:
    stats = {name: entry.stat for name, entry in step.entries.items() if entry.stat}
    dated = [stats[INDEX_NAME]] if INDEX_NAME in stats else stats.values()
    time = max((stat.mtime_ns / 1e9 for stat in dated if stat.mtime_ns), default=None)
    nbytes = sum(stat.size for stat in stats.values())
    return StepInfo(step.number, time, nbytes, step.metric, step.status.name.lower())


class Follower:
    """Has a view of its own, since a manager that accepts the run's claims may save again."""

    def __init__(self, root: Location, after: int | None) -> None:
        self._survey = Survey(Fence(root))
        self._after = after
        self._given: dict[int, str | None] = {}
        """The save that was last given for each step."""
        self._open: set[int] = set()
        """The steps that can change with no new claim: the highest, and those that are not good."""

    def next_step(self) -> int | None:
        """Return the lowest good step whose save is new, if there is one."""
        survey = self._survey
        survey.note_claims(is_first=False)
        survey.list_steps()
        doubtful = {*self._open, *survey.unexamined(), *survey.numbers[-1:]}
        survey.examine(doubtful.intersection(survey.numbers))
        steps = survey.steps()
        good = {n: step.save_id for n, step in steps.items() if step.status is Status.GOOD}
        self._open = {*survey.numbers[-1:], *(steps.keys() - good.keys())}
        if self._after is not None:
            self._given = {n: save_id for n, save_id in good.items() if n <= self._after}
            self._after = None
        for number, save_id in good.items():
            if (number, save_id) not in self._given.items():
                self._given[number] = save_id
                return number
        return None
