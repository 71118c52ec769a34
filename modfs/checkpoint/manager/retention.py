"""Which steps a new one makes unnecessary."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from modfs.checkpoint.manager.steps import Status, Step
from modfs.errors import InvalidArgument

_FEW = 4


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Return an integer of any library as an `int`, or refuse it."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= minimum:
            return number
    except TypeError:
        pass
    raise InvalidArgument(f"{name} must be an integer of at least {minimum}, not {value!r:.80}")


class Retention:
    """A step stays if any rule keeps it. With no rules, all stay."""

    def __init__(self, last: int | None, every: int | None, count: int | None, best: str) -> None:
        if best not in ("min", "max"):
            raise InvalidArgument(f'best must be "min" or "max", not {best!r:.80}')
        self._last = 1 if last is None else whole_number("keep_last", last, 1)
        self._every = 0 if every is None else whole_number("keep_every", every, 1)
        self._best = 0 if count is None else whole_number("keep_best", count, 1)
        self._sign = 1 if best == "min" else -1
        self.keeps_all = last is None and every is None and count is None

    def obsolete(self, steps: Sequence[Step], new: Step, *, rewind: bool) -> list[Step]:
        """Return those of the steps, given in rising order, to delete once `new` has committed.

        Void steps come first and from the top, since a lower step may be what makes them void.
        """
        kept = self._kept([*_earlier(steps, new), new])
        void, expired = [], []
        for step in steps:
            if not step.owned or step.number in kept:
                continue
            if not step.is_committed or (rewind and step.number > new.number):
                void.append(step)
            elif step.number < new.number:
                expired.append(step)
        return [*reversed(void), *expired]

    def successors(self, steps: Sequence[Step], new: Step) -> list[Step]:
        """Return the newest and the best few of the steps for whose sake others are deleted."""
        good = [step for step in _earlier(steps, new) if step.status is Status.GOOD]
        newest = good[::-1][: min(self._last - 1, _FEW)]
        return [*newest, *self._ranking(good)[: min(self._best, _FEW)]]

    def _ranking(self, good: Sequence[Step]) -> list[Step]:
        ranked = [step for step in good if step.metric is not None and not math.isnan(step.metric)]
        return sorted(ranked, key=lambda step: (self._sign * (step.metric or 0), step.number))

    def _kept(self, steps: Sequence[Step]) -> set[int]:
        committed = [step for step in steps if step.is_committed]
        good = [step for step in committed if step.status is Status.GOOD]
        # A damaged step fills no place, and can be salvaged for as long as a good one would stay.
        oldest = 0 if len(good) < self._last else good[-self._last].number
        return {step.number for step in committed if step.number >= oldest} | self.lasting(steps)

    def lasting(self, steps: Sequence[Step]) -> set[int]:
        """Return the steps that are kept for another reason than being among the last."""
        committed = [step for step in steps if step.is_committed]
        good = [step for step in committed if step.status is Status.GOOD]
        kept = {step.number for step in committed} if self.keeps_all else set()
        if self._every:
            kept.update(step.number for step in committed if step.number % self._every == 0)
        if self._best:
            kept.update(step.number for step in self._ranking(good)[: self._best])
            kept.update(step.number for step in good if step.metric_lost)  # It may be the best.
        return kept


def _earlier(steps: Sequence[Step], new: Step) -> list[Step]:
    return [step for step in steps if step.owned and step.number < new.number]
