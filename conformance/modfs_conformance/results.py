"""The records that pass from the worker, through the runner, to the reports."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from modfs import Capability

NONE = Capability(0)


class Check(NamedTuple):
    """One case of one rule."""

    area: str
    name: str
    rule: str
    needs: Capability = NONE
    lacks: tuple[Capability, ...] = ()
    safety: bool = False
    """Whether the safety of checkpoints rests on it."""

    @property
    def id(self) -> str:
        return f"{self.area}::{self.name}"

    def obstacle(self, declared: Capability) -> str | None:
        """Say why this does not apply to a store with these capabilities, unless it does."""
        if missing := self.needs & ~declared:
            return f"needs {' and '.join(names(missing))}"
        for capability in self.lacks:
            if capability in declared:
                return f"needs a store without {' and '.join(names(capability))}"
        return None


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_APPLICABLE = "not applicable"


class Result(NamedTuple):
    check: Check
    outcome: Outcome
    detail: str = ""
    seconds: float = 0.0


@dataclass
class Report:
    """All that was found out about one target."""

    root: str
    scheme: str
    label: str
    """Its heading in a table, where a bare path differs from `file://`."""
    capabilities: Capability = NONE
    results: list[Result] = field(default_factory=list)
    verdict: str = ""
    subject: str = "Checkpoints"
    """What the verdict is on."""

    def having(self, outcome: Outcome) -> list[Result]:
        return [result for result in self.results if result.outcome is outcome]


def names(capabilities: Capability) -> list[str]:
    return [str(capability.name) for capability in capabilities]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
