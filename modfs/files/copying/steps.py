"""What copying needs to know of a run: which step makes which void, and where it resumes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from modfs.errors import NotADirectory, NotFound
from modfs.files.copying.indexes import HeldIndex, read_surely
from modfs.files.copying.integrity import RECORD_OPENING, is_sealed
from modfs.files.copying.order import CLAIMS_NAME, INDEX_NAME, RECORD_NAME, claim_name
from modfs.files.copying.record import Removals, StepRecord, is_one_line
from modfs.files.copying.shards import MALFORMED
from modfs.files.location import Location


class SealedFile:
    """One version of a step's record or of a claim. A damaged one has no fields."""

    def __init__(self, location: Location) -> None:
        self.data = read_surely(location, RECORD_OPENING)
        self.is_sound = is_sealed(RECORD_OPENING, self.data)
        self.fields: dict[str, Any] = {}
        with suppress(*MALFORMED):
            self.fields = {**json.loads(self.data)} if self.is_sound else {}

    def as_record(self) -> StepRecord | None:
        with suppress(*MALFORMED):
            return StepRecord.decode(self.fields)
        return None

    def named_removals(self) -> Removals:
        """Return all that a record says to delete, whichever of its two saves has committed."""
        record = self.as_record()
        return {**record.old_removes, **record.removes} if record else {}


def read_sealed(location: Location) -> SealedFile | None:
    with suppress(NotFound, NotADirectory):
        return SealedFile(location)
    return None


class CommittedStep(NamedTuple):
    number: int
    save_id: str | None
    epoch: int | None
    token: str | None
    removes: Removals

    def voids(self, later: CommittedStep) -> bool:
        if later.number <= self.number:
            return False
        if self.epoch is not None and later.epoch is not None and self.epoch > later.epoch:
            return True
        return (later.number, later.save_id) in self.removes.items()


def describe(
    number: int, save_id: str | None, index: HeldIndex | None, record: SealedFile | None
) -> CommittedStep:
    known = record and record.as_record()
    said = known.of_save(save_id) if known and save_id and known.step == number else None
    removes = said[1] if said else {}
    if index and index.stamp and index.stamp.step == number:
        return CommittedStep(number, save_id, index.stamp.epoch, index.stamp.token, removes)
    return CommittedStep(number, save_id, None, None, removes)


def read_step(directory: Location, number: int) -> CommittedStep | None:
    """Describe the step in a directory, unless it lacks a sound index."""
    with suppress(NotFound, NotADirectory):
        index = HeldIndex(directory, INDEX_NAME)
        if index.save_id or index.shards:
            return describe(number, index.save_id, index, read_sealed(directory.child(RECORD_NAME)))
    return None


def resumed_from(run: Location, steps: Iterable[CommittedStep]) -> int | None:
    """Return the highest step that is not void. An epoch counts if the run has its very claim."""

    @cache
    def claim(epoch: int) -> Mapping[str, Any]:
        file = read_sealed(run.child(CLAIMS_NAME).child(claim_name(epoch)))
        return file.fields if file else {}

    def voids(low: CommittedStep, step: CommittedStep) -> bool:
        is_ordered = low.epoch and step.epoch and low.epoch > step.epoch
        if is_ordered and not is_one_line(map(claim, range(step.epoch or 0, (low.epoch or 0) + 1))):
            low = low._replace(epoch=None)
        return low.voids(step)

    counted = [
        s if s.epoch and claim(s.epoch).get("token") == s.token else s._replace(epoch=None)
        for s in sorted(steps, key=lambda step: -step.number)
    ]
    return next((s.number for s in counted if not any(voids(low, s) for low in counted)), None)
