"""Which of a run's shards an incremental save may clone, and what follows if one has rotted."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from modfs.abi import Capability
from modfs.caller import warn
from modfs.checkpoint.format.index import Index
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.survey import Survey
from modfs.checkpoint.saving.incremental.precedent import EarlierShard, Precedent, read_shards
from modfs.errors import DataLoss, Error, NotFound
from modfs.files.copying import shards
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.order import INDEX_NAME
from modfs.files.copying.twins import DONOR_STEPS


class Donors:
    """Rank 0 has the only one that is used."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._read: dict[str | None, list[EarlierShard]] = {}
        """By save id."""
        self._surveyed: dict[str | None, Index] = {}
        """The index that the survey read last, which is usually the one that `_read` lacks."""
        survey.on_index = self._keep

    def precedent(self, neighbour: int | None) -> Precedent:
        """Say what a step can build on, given the one that will stand just below it."""
        good = self._good()
        if not (good and self._survey.root.has(Capability.CLONE)):
            return Precedent()
        newest = good[::-1][:DONOR_STEPS]
        # The two newest steps share no file, so that one bad block leaves one of them whole.
        neighbours = [step for step in good if step.number == neighbour]
        needed = {step.save_id: step for step in (*newest, *neighbours)}
        try:
            self._read = {save_id: self._shards_of(step) for save_id, step in needed.items()}
        except Error:
            return Precedent()
        shared = {each.shard.origin for step in neighbours for each in self._read[step.save_id]}
        offered = (each for step in newest for each in self._read[step.save_id])
        donors = [each for each in offered if each.shard.origin not in {None, *shared}]
        return Precedent(self._read[newest[0].save_id], donors)

    def condemn(self, doubts: Iterable[str]) -> bool:
        """Count as damaged each step that has a doubted donor's origin, if that donor is damaged.

        Return whether there was any. They are verified once more before they are deleted.
        """
        known = (each for found in self._read.values() for each in found)
        origins = {f"{each.folder}/{each.shard.name}": each.shard.origin for each in known}
        damage = {origins[path]: reason for path in doubts if (reason := self._damage_in(path))}
        victims = []
        for step in self._good() if damage else ():
            with suppress(Error):
                if any(each.shard.origin in damage for each in self._shards_of(step)):
                    victims.append(step)
        for step in victims:
            assert step.save_id
            self._survey.give_verdict(step.number, step.save_id, False)
        for reason in damage.values():
            numbers = ", ".join(str(step.number) for step in victims)
            warn(f"{reason}. The new step is whole, but these count as damaged: {numbers}")
        return bool(damage)

    def _keep(self, index: Index) -> None:
        self._surveyed = {index.save_id: index}

    def _good(self) -> list[Step]:
        steps = self._survey.steps().values()
        return [step for step in steps if step.status is Status.GOOD and step.save_id]

    def _shards_of(self, step: Step) -> list[EarlierShard]:
        known = self._read.get(step.save_id)
        parsed = self._surveyed.pop(step.save_id, None)
        return known or read_shards(self._survey.directory(step.number), parsed)

    def _damage_in(self, path: str) -> str | None:
        run, (folder, _) = self._survey.root, path.split("/")
        with suppress(Error):  # A failure to read is no evidence.
            expected = HeldIndex(run, f"{folder}/{INDEX_NAME}").expected.get(path)
            try:
                if expected:
                    shards.verify(run.child(path), expected, lambda: None)
            except (DataLoss, NotFound):
                return f"the shard {run.child(path).uri} is damaged or missing"
        return None
