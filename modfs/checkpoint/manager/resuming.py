"""Finding the newest good step of a run, which its writer may be changing meanwhile."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

from modfs.caller import warn
from modfs.checkpoint.format.names import abridge
from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.survey import Survey
from modfs.checkpoint.protocols.team import Team
from modfs.errors import Changed, DataLoss, NotFound
from modfs.files.location import Location

_ATTEMPTS = 100
# Orbax's 500, transformers' checkpoint-500, DeepSpeed's global_step500, Lightning's last.ckpt, and
# a checkpoint that is no step at all.
_ANOTHER_TOOLS = re.compile(
    r"(?i)[0-9]+|.*(checkpoint|ckpt|step|epoch|iter)[-_=]?[0-9]+.*|checkpoints?"
    r"|.*\.(ckpt|pt|pth|distcp|msgpack|safetensors|index|index\.json)|pytorch_model.*\.bin"
)


class Sighting(NamedTuple):
    """A step as a resume sees it. It crosses between ranks as JSON."""

    number: int
    save_id: str | None
    state: str
    """`readable`, `unfinished`, `lost` if only its index is, or `void`."""
    is_local: bool = False

    @classmethod
    def of(cls, step: Step) -> Self:
        if step.status is Status.DISCARDED or step.is_stray or not step.entries:
            state = "void"
        elif step.has_index or step.status is Status.GOOD:
            state = "readable"
        else:
            state = "unfinished" if step.status is Status.UNFINISHED else "lost"
        return cls(step.number, step.save_id, state)

    def __str__(self) -> str:
        return f"{'the local copy of ' * self.is_local}step {self.number}"


Damage: TypeAlias = dict[Sighting, DataLoss]
"""The steps that a resume has read and found damaged."""


class RunReader:
    """Each rank has one. Only rank 0's looks at the run."""

    def __init__(self, fence: Fence, survey: Survey, team: Team) -> None:
        self._fence, self._survey, self._team = fence, survey, team
        self._uri = fence.root.uri

    def read_latest(self, read: Callable[[int, Location], Any]) -> tuple[int, Any] | None:
        """Return the newest step that `read` finds sound in its directory, and what it returned."""
        damage: Damage = {}
        vanished: list[Sighting] = []
        skipped: list[Sighting] = []
        try:
            while len(vanished) < _ATTEMPTS:
                rows = self._team.by_leader(lambda: self._sight(damage))
                skipped = [Sighting(*row) for row in rows]
                if not skipped or skipped[-1].state != "readable" or skipped[-1] in damage:
                    self._explain_absence(skipped, damage)
                    return None
                step = skipped.pop()
                try:
                    state = self._team.together(partial(read, step.number, self._directory(step)))
                except DataLoss as error:
                    damage[step] = error
                except NotFound:  # The writer has pruned it, so a newer one is there.
                    if step in vanished:
                        raise
                    vanished.append(step)
                    continue
                is_sound = step not in damage
                if step.save_id:
                    self._survey_of(step).give_verdict(step.number, step.save_id, is_sound)
                if is_sound:
                    return step.number, state
            raise Changed(f"each of {_ATTEMPTS} steps was deleted as it was read", self._uri)
        finally:
            for step in skipped:
                if why := self._damage_of(step, damage):
                    warn(f"skipping {step}, which is damaged: {why}")
                elif step.state == "unfinished":
                    uri = self._directory(step).uri
                    warn(f"skipping {step}, which is unfinished: {uri} has no index")

    def _survey_of(self, step: Sighting) -> Survey:
        return self._survey

    def _directory(self, step: Sighting) -> Location:
        return self._survey_of(step).directory(step.number)

    def _explain_absence(self, steps: list[Sighting], damage: Damage) -> None:
        if errors := [error for step in steps if (error := self._damage_of(step, damage))]:
            message = f"every committed step is damaged ({len(errors)} in all); the newest"
            raise DataLoss(f"{message}: {errors[0]}", self._uri) from errors[0]
        names = self._survey.other_names
        if theirs := self._team.by_leader(lambda: sorted(filter(_ANOTHER_TOOLS.fullmatch, names))):
            warn(
                f"{self._uri} has no step to resume from, but it holds what looks like another "
                f"tool's run: {abridge(theirs)}. A manager reads only directories named step-<n>; "
                "to go on from one of these, load it yourself, or convert it into one"
            )

    def _damage_of(self, step: Sighting, damage: Damage) -> DataLoss | None:
        if step.state != "lost":
            return damage.get(step)
        return DataLoss("the step was committed, but its index is gone", self._directory(step).uri)

    def _sight(self, damage: Damage) -> list[Sighting]:
        """Return the steps from the newest down to one worth reading, as two looks agree on them.

        A step that seems unfinished or gone may have just been pruned, and one listing can miss
        both a new step and the one that it replaces.
        """
        previous = None
        for _ in range(_ATTEMPTS):
            sightings, is_certain = self._look(damage, is_first=previous is None and not damage)
            if is_certain or sightings == previous:
                return sightings
            previous = sightings
        raise Changed(f"the run changed during each of {_ATTEMPTS} looks at it", self._uri)

    def _look(self, damage: Damage, *, is_first: bool) -> tuple[list[Sighting], bool]:
        """Return the steps that `_sight` wants, and whether this one look is enough."""
        self._survey.note_claims(is_first=is_first)
        return self._look_at_steps(damage)

    def _look_at_steps(self, damage: Damage) -> tuple[list[Sighting], bool]:
        fence, survey = self._fence, self._survey
        survey.list_steps()
        # What an earlier look has passed over may have been saved over since.
        known = survey.steps().values()
        survey.examine(step.number for step in known if not _is_open(Sighting.of(step), damage))
        sightings: list[Sighting] = []
        judged: dict[int, Step] = {}
        for number in reversed(survey.numbers):
            if number not in judged or _is_open(Sighting.of(judged[number]), damage):
                judged = self._judge(number)
            sightings.append(sighting := Sighting.of(step := judged[number]))
            if sighting.state == "readable" and sighting not in damage:
                is_newest = len(sightings) == 1 and fence.epoch_of(step.stamp) == fence.noted
                nobody_prunes = bool(fence.held or (step.stamp and step.stamp.keeps_all))
                return sightings, is_newest and nobody_prunes
        has_latecomer = any(step.state == "void" and step.save_id for step in sightings)
        if has_latecomer and survey.accept_latecomers():  # A replaced job's step beats none.
            survey.note_claims(is_first=False)
            return self._look_at_steps(damage)
        return sightings, False

    def _judge(self, number: int) -> dict[int, Step]:
        """Examine a step, and such lower ones as could make it void."""
        survey = self._survey
        (step,) = survey.examine([number])
        if step.is_committed and step.owned:
            epoch = self._fence.epoch_of(step.stamp)
            floor = self._fence.floor_after(epoch) if epoch else 0
            if floor is not None:
                survey.examine(n for n in survey.unexamined() if n >= floor)
        return survey.steps()


def _is_open(sighting: Sighting, damage: Damage) -> bool:
    """Whether a resume may yet want a step, as it now is."""
    return sighting.state != "void" and sighting not in damage
