"""The small file that says a step is a manager's. It is written before the step's shards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeAlias

Removals: TypeAlias = Mapping[int, str | None]
"""Steps to delete, with their save ids."""


class StepRecord(NamedTuple):
    """What holds once a save has committed, and what holds until then, of the one it replaces."""

    step: int
    save_id: str | None
    """None in a record that does not name its save."""
    metric: float | None
    removes: Removals
    old_save_id: str | None
    old_metric: float | None
    old_removes: Removals

    def of_save(self, save_id: str) -> tuple[float | None, Removals] | None:
        """Return the metric and the removals of the save that an index names, if this has them."""
        if save_id == self.old_save_id:
            return self.old_metric, self.old_removes
        return (self.metric, self.removes) if self.save_id in (None, save_id) else None

    def fields(self) -> dict[str, Any]:
        metrics = {"metric": as_text(self.metric), "old_metric": as_text(self.old_metric)}
        return self._asdict() | metrics

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> Self:
        def removals(name: str) -> Removals:
            return {int(step): save_id for step, save_id in fields.get(name, {}).items()}

        return cls(
            int(fields["step"]),
            fields.get("save_id"),
            from_text(fields["metric"]),
            removals("removes"),
            fields["old_save_id"],
            from_text(fields["old_metric"]),
            removals("old_removes"),
        )


def is_one_line(claims: Iterable[Mapping[str, Any]]) -> bool:
    """Whether each of a run's consecutive claims, given by its fields, took over from the last.

    Only then does a higher epoch come after a lower. Runs that were copied into one break the line.
    """
    pairs = pairwise(claims)
    return all("token" in old and new.get("parent") == old["token"] for old, new in pairs)


def as_text(metric: float | None) -> str | None:
    """JSON has neither NaN nor infinities."""
    return None if metric is None else repr(metric)


def from_text(text: str | None) -> float | None:
    return None if text is None else float(text)
