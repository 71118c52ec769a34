"""Finding the newest good step in either of a run's tiers."""

from __future__ import annotations

from modfs.checkpoint.manager.claims import Fence
from modfs.checkpoint.manager.resuming import Damage, RunReader, Sighting
from modfs.checkpoint.manager.survey import Survey
from modfs.checkpoint.manager.tiers.local import LocalTier
from modfs.checkpoint.protocols.team import Team


class TieredReader(RunReader):
    """Merges the two tiers' steps. Of one number, the local copy comes first."""

    def __init__(self, fence: Fence, bucket: Survey, local: LocalTier, team: Team) -> None:
        super().__init__(fence, bucket, team)
        self._local = local

    def _survey_of(self, step: Sighting) -> Survey:
        return self._local.survey if step.is_local else self._survey

    def _look(self, damage: Damage, *, is_first: bool) -> tuple[list[Sighting], bool]:
        self._local.look()
        there, _ = super()._look(damage, is_first=is_first)
        numbers = {step.number for step in there}
        here = [
            Sighting.of(step)._replace(is_local=True)
            for step in self._local.judge(self._fence, self._survey).values()
            if step.is_committed or step.number not in numbers
        ]
        sightings = []
        for step in sorted([*here, *there], key=lambda step: -step.number):
            sightings.append(step)
            if step.state == "readable" and step not in damage:
                break
        return sightings, False
