"""A run that keeps the steps which a `Trainer` would."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from modfs.checkpoint.loading.calls import verify
from modfs.checkpoint.manager.manager import Manager
from modfs.checkpoint.manager.retention import Retention
from modfs.checkpoint.manager.steps import Status, Step
from modfs.files.location import Location

STATE_FILE = "trainer_state.json"
_STOCK_NAME = re.compile(r"checkpoint-([0-9]+)")


class _TotalLimit(Retention):
    """The best step counts towards the limit. The newest stays even if that exceeds it."""

    def __init__(self, limit: int | None) -> None:
        super().__init__(limit, None, None, "min")
        self.best_as_of: dict[int, int | None] = {}
        """By the step that is saved, since training goes on meanwhile."""

    def _kept(self, steps: Sequence[Step]) -> set[int]:
        kept, new = super()._kept(steps), steps[-1].number
        good = [step.number for step in steps if step.status is Status.GOOD]
        if (best := self.best_as_of.get(new)) not in good or best in kept:
            return kept
        oldest = min(kept.intersection(good))
        return (kept if oldest == new else kept - {oldest}) | {best}


class Run(Manager):
    def __init__(self, uri: str, limit: int | None, group: Any) -> None:
        super().__init__(uri, group=group)
        self._retention = self.limit = _TotalLimit(limit if limit and limit > 0 else None)
        self._start_afresh()
        self.root = self._root

    def directory(self, step: int) -> Location:
        return self._run.directory(step)

    def holds(self, place: Location) -> bool:
        """Whether a place, however it is spelt, is one of this run's checkpoints."""
        ours = self.root.child(place.name)
        if not ((stat := place.stat_if_any()) and (own := ours.stat_if_any())):
            return False
        return ours.uri == place.uri or (own.identity is not None and own.identity == stat.identity)

    def last(self) -> Location | None:
        """Return the highest checkpoint that was ever committed, whether ours or transformers'."""
        found = self._stock() | self._committed()
        return found[max(found)] if found else None

    def newest_sound(self) -> Location | None:
        """Verify before anything is restored, since a `Trainer` restores in several parts."""

        def check(step: int, directory: Location) -> None:
            self._team.by_leader(lambda: verify(directory.address).tensors)

        if (stock := self._stock()) and max(stock) > max(self._committed(), default=-1):
            return stock[max(stock)]
        found = self._run.read_latest(check, self._team)
        return found and self.directory(found[0])

    def _stock(self) -> dict[int, Location]:
        names = [entry.name for entry in self.root.list_dir()] if self.root.stat_if_any() else []
        named = {int(m[1]): self.root.child(m[0]) for m in map(_STOCK_NAME.fullmatch, names) if m}
        return {number: place for number, place in named.items() if is_stock(place)}

    def _committed(self) -> dict[int, Location]:
        steps = (info.step for info in self.history() if info.condition in ("good", "damaged"))
        return {step: self.directory(step) for step in steps}


def is_stock(place: Location) -> bool:
    """Whether transformers itself has written a checkpoint there."""
    return place.child(STATE_FILE).stat_if_any() is not None
