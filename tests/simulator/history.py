"""What was attempted and when, and what follows from that alone about the source's saves."""

import itertools
import math
from dataclasses import dataclass

from tests.simulator.schedule import SOURCE, Claim, Load, Operation, Save

NEVER = math.inf


@dataclass(eq=False)
class Tenure:
    """A manager's bid to be the writer. Resuming or claiming starts a new one."""

    noted: int
    """From this moment on, a rival's claim fences it."""
    confirmed: float = NEVER
    """When a save or a claim first returned in it."""


@dataclass(eq=False)
class Attempt:
    operation: Operation
    process: str
    tenure: Tenure
    began: int
    ended: float = NEVER
    has_returned: bool = False
    is_faulted: bool = False
    is_stalled: bool = False
    # Only for a save:
    step: int = 0
    settled: float = NEVER
    """When it was known to have taken effect, by returning or by being loaded."""
    is_rotten: bool = False
    is_low: bool = False
    """Whether a higher step was begun before it, so that a claim may not reach down to it."""

    @property
    def number(self):
        return self.operation.number

    @property
    def is_rewind(self):
        return isinstance(self.operation, Save) and self.operation.rewind

    @property
    def may_claim(self):
        is_first = self.tenure.confirmed > self.began
        return isinstance(self.operation, Save | Claim) and (
            is_first or self.is_rewind or self.is_low
        )

    def __str__(self):
        return f"save #{self.number}" + (f" (step {self.step})" if self.step else "")


class History:
    """A lone checkpoint counts as a run whose only step is 0, and which has no fence."""

    def __init__(self, retention):
        self._retention = retention
        self._moments = itertools.count(1)
        self._tenures = {}
        self.attempts = []
        self.saves = []
        """Those to the source."""

    def moment(self):
        return next(self._moments)

    def begin(self, operation, process, step):
        now = self.moment()
        tenure = self._tenures.get(process, Tenure(now))
        if isinstance(operation, Load):
            tenure = Tenure(now)
        elif isinstance(operation, Claim):
            tenure = Tenure(tenure.noted)
        self._tenures[process] = tenure
        attempt = Attempt(operation, process, tenure, now, step=step)
        self.attempts.append(attempt)
        if isinstance(operation, Save) and operation.place == SOURCE:
            attempt.is_low = any(save.step > step for save in self.saves)
            self.saves.append(attempt)
        return attempt

    def end(self, attempt, has_returned):
        attempt.ended, attempt.has_returned = self.moment(), has_returned
        if has_returned and isinstance(attempt.operation, Save | Claim):
            attempt.settled = min(attempt.settled, attempt.ended)
            attempt.tenure.confirmed = min(attempt.tenure.confirmed, attempt.ended)
            attempt.tenure.noted = attempt.began

    def note_loaded(self, save):
        if save.settled is NEVER and not self.is_contested(save):
            save.settled = self.moment()

    def note_power_cut(self):
        for save in self.saves:
            if not save.has_returned:
                save.settled = NEVER

    # Who may write.

    def is_contested(self, attempt):
        """Whether another job may have taken the run over before this attempt ended."""
        return self._retention is not None and any(
            other.may_claim and other.ended > attempt.tenure.noted and other.began < attempt.ended
            for other in self.attempts
            if other.process != attempt.process and other.operation.place == SOURCE
        )

    def may_be_blocked(self, save):
        """Whether a later good step may stand in a save's way."""
        return not save.is_rewind and any(
            other.step > save.step
            and not (other.is_rotten or self.superseder(other, save.began))
            and (other.process == save.process or other.began < save.tenure.confirmed)
            for other in self.saves
        )

    def _is_fenced(self, other, save):
        """Whether `other` is by a job that had been replaced when `save` returned."""
        is_earlier_job = other.process != save.process and other.tenure.confirmed < save.began
        return self._retention is not None and save.has_returned and is_earlier_job

    # What must be gone.

    def superseder(self, save, moment):
        """Return a save that had certainly replaced or rewound this one by that moment."""
        for other in self.saves:
            undoes = other.step == save.step or (other.is_rewind and other.step < save.step)
            is_between = save.ended < other.began and other.settled < moment
            if undoes and is_between and not self._has_rot_since(other):
                return other
        return None

    # What must be there.

    def owed(self, moment):
        """Return the saves that had returned by then, and whose steps must still load."""
        return [save for save in self._returned_by(moment) if not self._may_be_lost(save)]

    def may_hold(self, save, holder):
        """Whether the directory of a save that returned may load `holder`."""
        return holder is save or holder in self._successors(save)

    def floor(self, moment):
        """Return the lowest step that a reader may get if it began at that moment."""
        floors = [save.step for save in self.owed(moment)]
        for save in self._returned_by(moment):
            if not self._has_rot_since(save):
                rewinds = [other.step for other in self._successors(save) if other.is_rewind]
                floors.append(min([save.step, *rewinds]))
        return max(floors, default=0)

    def kept(self, metrics):
        """Return the steps that the options keep, given each step's metric."""
        options = self._retention
        if not options:
            return set(metrics)
        every = options.get("keep_every")
        ranking = sorted((metric, step) for step, metric in metrics.items() if metric is not None)
        return {
            *sorted(metrics)[-options.get("keep_last", 1) :],
            *(step for step in metrics if every and step % every == 0),
            *(step for _, step in ranking[: options.get("keep_best", 0)]),
        }

    def _returned_by(self, moment):
        return [save for save in self.saves if save.has_returned and save.ended < moment]

    def _successors(self, save):
        """Return the saves that may count as later than this one."""
        return [
            other
            for other in self.saves
            if other is not save and other.ended > save.began and not self._is_fenced(other, save)
        ]

    def _may_be_lost(self, save):
        successors = self._successors(save)
        replacements = [other for other in successors if other.step == save.step]
        # What a replaced job commits is a stray, and the owner deletes it.
        if any(not other.has_returned and self.is_contested(other) for other in replacements):
            return True
        return any(
            holder.is_rotten or any(self._may_delete(other, holder) for other in successors)
            for holder in [save, *replacements]
        )

    def _may_delete(self, deleter, save):
        if deleter.step <= save.step:
            return deleter.is_rewind and deleter.step < save.step
        # The worst case: each step that may exist does, with the best metric that it may have.
        rivals = [
            other
            for other in self.saves
            if other.began < deleter.ended and other.step <= deleter.step
            if not self.superseder(other, deleter.began)
        ]
        rivals.sort(key=lambda other: -(other.operation.metric or math.inf))
        metrics = {other.step: other.operation.metric for other in [*rivals, save]}
        return save.step not in self.kept(metrics)

    def _has_rot_since(self, save):
        return any(other.is_rotten and other.ended > save.began for other in self.saves)
