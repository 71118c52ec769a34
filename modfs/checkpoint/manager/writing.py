"""What the one writer of a run does before and after it saves a step.

It always looks first, then checks the fence, then changes exactly what it saw. So a job that is
replaced at any moment either finds that out, or misses.
"""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple, TypeVar

from modfs.caller import warn
from modfs.checkpoint.format.index import Stamp
from modfs.checkpoint.loading.calls import verify
from modfs.checkpoint.manager import sealed
from modfs.checkpoint.manager import steps as step_files
from modfs.checkpoint.manager.claims import Claim, Fence
from modfs.checkpoint.manager.retention import Retention
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.survey import Survey
from modfs.checkpoint.saving.commit import FencedSave, Transaction, new_save_id
from modfs.errors import Changed, DataLoss, Error, FailedPrecondition, NotFound
from modfs.files import conditional
from modfs.files.copying.order import RECORD_NAME
from modfs.files.copying.record import StepRecord, as_text

_T = TypeVar("_T")

_ATTEMPTS = 10

_log = logging.getLogger("modfs.checkpoint")


class BegunSave(NamedTuple):
    fenced: FencedSave
    obsolete: list[Step]
    """What to delete once the step has committed, in that order."""
    neighbour: int | None
    """The good step that will then stand just below it."""


class RunWriter:
    """Rank 0 has the only one that is used."""

    def __init__(self, fence: Fence, survey: Survey, retention: Retention) -> None:
        self._fence, self._survey, self._retention = fence, survey, retention
        self._fresh: set[int] = set()  # The steps that were examined for the save in hand.

    def claim(self) -> None:
        """Become the writer, whoever was."""
        self._survey.note_claims()
        self._survey.list_steps()
        self.take(max(self._survey.numbers, default=0))

    def take(self, floor: int, *, anew: bool = False) -> Claim:
        """Claim the run, and then see what the writers before have left."""
        claim = self._fence.take(floor, anew=anew)
        self._look(floor)
        if not self._survey.has_inherited:
            self._survey.inherit()
        return claim

    def admit(self, number: int, rewind: bool) -> None:
        """Raise if `begin` would refuse a step for its number. This writes nothing."""
        _despite_others(lambda: self._try_to_admit(number, rewind))

    def begin(self, new: Step, *, rewind: bool) -> BegunSave:
        """Admit a step and write its record, having claimed the run if need be.

        A step that has a save id and a stamp already, from the run's other tier, keeps them.
        """
        return _despite_others(lambda: self._try_to_begin(new, rewind))

    def finish(self, number: int, begun: BegunSave, spared: Container[int] = ()) -> None:
        """See that a committed step counts, then mark it and delete what is obsolete."""
        failure = None
        begun = begun._replace(obsolete=[s for s in begun.obsolete if s.number not in spared])
        try:
            self._survey.examine([number])
            deletions = [self._deletion_of(step) for step in begun.obsolete]
        except Error as error:
            failure = error
        try:
            self._fence.check()
        except Error as error:
            error.add_note(f"Step {number} was written, but may not count. Nothing was deleted.")
            raise
        try:
            if failure:
                raise failure
            self._mend_marks(number, begun)
        except Error as error:
            warn(f"step {number} is saved, but no old step was deleted: {error}")
            return
        for step, delete in zip(begun.obsolete, deletions, strict=True):
            try:
                delete()
            except Error as error:
                warn(f"step {number} is saved, but step {step.number} was not deleted: {error}")
                # After the first, each further step would wait out its retries. After the second,
                # one of them may be all that says that this step is void.
                is_void = step.has_index and (
                    step.status is Status.DISCARDED or step.number > number
                )
                if isinstance(error, ConnectionError) or is_void:
                    return
            else:
                _log.info("deleted step %d of %s", step.number, self._survey.root.uri)

    def prune(self, retention: Retention) -> None:
        """Delete, with no save, the steps that some retention would not keep."""
        survey = self._survey
        survey.list_steps()
        survey.examine(survey.numbers)
        steps = list(survey.steps().values())
        good = (step for step in reversed(steps) if step.owned and step.status is Status.GOOD)
        obsolete = retention.obsolete(steps, next(good, Step(-1)), rewind=False)
        # A damaged step waits for a save, which verifies it first.
        deletions = [self._deletion_of(s) for s in obsolete if s.status is not Status.DAMAGED]
        self._fence.check()
        for delete in deletions:
            delete()

    def _deletion_of(self, step: Step) -> Callable[[], None]:
        """Look at a step now, and return what deletes just that, once the fence is checked."""
        directory = self._survey.directory(step.number)
        staging = step_files.find_staging(directory)

        def delete() -> None:
            step_files.remove(directory, step, staging)
            self._survey.forget(step.number)

        return delete

    def _try_to_admit(self, number: int, rewind: bool) -> None:
        self._look(number)
        self._admit(number, rewind)

    def _try_to_begin(self, new: Step, rewind: bool) -> BegunSave:
        fence = self._fence
        claim = fence.held
        if not (claim and self._survey.has_inherited):
            fence.check()
            if new.stamp and not claim:
                raise FailedPrecondition("the run's claims have been deleted", fence.root.uri)
            # A save that is refused must not replace a live job.
            self._try_to_admit(new.number, rewind)
            claim = self.take(claim.floor if claim and new.stamp else new.number)
        else:
            self._look(new.number)
        obsolete = self._obsolete(new, rewind)
        fence.check()
        if fence.held != claim:  # Another manager of this process has rewound, or the run is gone.
            self._survey.forget_all()
            raise Changed("the run's claims keep changing", self._survey.directory(new.number).uri)
        if self._admit(new.number, rewind):
            obsolete = self._obsolete(new, rewind)
            fence.check()
        if new.stamp:
            self._require_current(new.stamp)
        save_id, stamp = new.save_id or new_save_id(), new.stamp or self._stamp(new, claim)
        steps = self._survey.steps()
        old = steps.get(new.number, Step(new.number))
        removes = {step.number: step.save_id for step in obsolete}
        staying = (n for n in reversed(steps) if n < new.number and n not in removes)
        neighbour = next((n for n in staying if steps[n].status is Status.GOOD), None)
        replaced = (old.save_id, old.metric, old.removes) if old.owned else (None, None, {})
        self._write_record(StepRecord(new.number, save_id, new.metric, removes, *replaced), old)
        return BegunSave(FencedSave(save_id, stamp, fence.check), obsolete, neighbour)

    def _require_current(self, stamp: Stamp) -> None:
        """Refuse a step that would be a stray, as another manager of this process has gone on."""
        for step in self._survey.steps().values():
            epoch = self._fence.epoch_of(step.stamp)
            if step.status is Status.GOOD and epoch and epoch > stamp.epoch:
                raise FailedPrecondition(
                    f"step {stamp.step} was not uploaded, as another manager has since saved step "
                    f"{step.number}; call load_latest() whenever two managers take turns",
                    self._fence.root.uri,
                )

    def _stamp(self, new: Step, claim: Claim) -> Stamp:
        # Under a new epoch, this step voids those above it, in copies of the run too.
        above = [step.stamp for step in self._from(new.number + 1) if step.stamp]
        claim = self._fence.take(new.number, anew=any(each.token == claim.token for each in above))
        keeps_all = self._retention.keeps_all
        return Stamp(claim.epoch, claim.token, new.number, as_text(new.metric), keeps_all)

    def _write_record(self, record: StepRecord, old: Step) -> None:
        directory = self._survey.directory(record.step)
        if record.step in self._survey.numbers:
            Transaction(directory, overwrite=True).prepare()  # It may be another tool's.
        else:
            directory.prepare_dir(durable=True)
        self._survey.forget(record.step)
        seen = old.entries.get(RECORD_NAME)
        conditional.replace(directory.child(RECORD_NAME), seen, sealed.encode(record.fields()))

    def _look(self, number: int) -> None:
        """List the run, and examine the steps that a writer cannot take to be as it knew them."""
        survey = self._survey
        survey.list_steps()
        self._fresh = {*survey.unexamined(), *survey.unsettled, *survey.numbers[-1:]}
        self._fresh.update(survey.numbers[bisect_left(survey.numbers, number) :])
        self._fresh.intersection_update(survey.numbers)
        survey.examine(self._fresh)

    def _from(self, number: int) -> Iterator[Step]:
        """Yield the steps from the newest down to this number."""
        steps = self._survey.steps()
        return (steps[each] for each in takewhile(number.__le__, reversed(steps)))

    def _admit(self, number: int, rewind: bool) -> bool:
        """Refuse a save that a later step would hide, or that would destroy what is not ours.

        Return whether a step that was in the way has proved damaged.
        """
        found_damage = False
        for step in self._from(number):
            is_own_place = step.number == number
            if not (step.status is Status.GOOD or (step.is_link and is_own_place)):
                continue
            if step.owned and (rewind or is_own_place):
                continue
            if step.save_id and not (step.is_link and is_own_place) and not self._is_sound(step):
                found_damage = True
                continue
            cure = (
                "resume with load_latest, or pass rewind=True to delete the later steps"
                if step.owned
                else "no manager of this version wrote it, so move it away yourself"
            )
            raise FailedPrecondition(
                f"cannot save step {number} while step {step.number} exists; {cure}",
                self._survey.directory(step.number).uri,
            )
        return found_damage

    def _is_sound(self, step: Step) -> bool:
        """Read a step in full. It may have rotted, or been mended, since an earlier reading."""
        assert step.save_id
        is_sound = False
        with suppress(DataLoss):
            verify(self._survey.directory(step.number).address)
            is_sound = True
        self._survey.give_verdict(step.number, step.save_id, is_sound)
        return is_sound

    def _obsolete(self, new: Step, rewind: bool) -> list[Step]:
        """Return the steps to delete, on nothing that was only remembered."""
        tried: set[int] = set()
        in_doubt: set[int] = set()
        while True:
            steps = list(self._survey.steps().values())
            obsolete = self._retention.obsolete(steps, new, rewind=rewind)
            grounds = [*obsolete, *self._retention.successors(steps, new)] if obsolete else []
            if stale := {step.number for step in grounds} - self._fresh:
                self._survey.examine(stale)
                self._fresh |= stale
                continue
            accused = [
                step for step in obsolete if _is_accused(step, new) and step.number not in tried
            ]
            if not accused:
                return [step for step in obsolete if step.number not in in_doubt]
            for step in accused:
                tried.add(step.number)
                try:
                    self._is_sound(step)
                except Error:
                    in_doubt.add(step.number)

    def _mend_marks(self, number: int, begun: BegunSave) -> None:
        steps = self._survey.steps()
        if steps[number].status is not Status.GOOD or steps[number].save_id != begun.fenced.save_id:
            raise DataLoss("it is not whole, or was saved over", self._survey.directory(number).uri)
        gone = {step.number for step in begun.obsolete}
        doubtful = {number, *self._fresh, *self._survey.unsettled} & steps.keys()
        for step in (steps[each] for each in sorted(doubtful - gone, reverse=True)):
            if step.wrong_marks():
                self._survey.forget(step.number)
                step_files.mend_marks(self._survey.directory(step.number), step)


def _despite_others(attempt: Callable[[], _T]) -> _T:
    """Start over if another job, or `gc`, changes or deletes what an attempt has looked at."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(*conditional.MISSES, NotFound):
            return attempt()
    return attempt()


def _is_accused(step: Step, new: Step) -> bool:
    """Whether a step is to go on the word of an earlier reading, which found it damaged."""
    is_readable = step.has_index and step.save_id is not None
    return step.status is Status.DAMAGED and is_readable and step.number < new.number
