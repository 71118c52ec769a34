"""The processes that act on one checkpoint together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from modfs import errors
from modfs.errors import Error, FailedPrecondition, InvalidArgument

_T = TypeVar("_T")


class Team(ABC):
    """Ranks that make the same collective calls in the same order, from one thread each."""

    rank: int
    size: int

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """Give a JSON value, and get every rank's. If a rank is gone, raise `Unavailable`."""

    def together(self, action: Callable[[], _T]) -> _T:
        """Have every rank act, and return its own result. If one raises, all raise that kind."""
        try:
            result = action()
        except Exception as error:
            self._compare(error)
            raise
        self._compare(None)
        return result

    def by_leader(self, action: Callable[[], Any]) -> Any:
        """Have rank 0 act, and give every rank its JSON result or its failure."""
        return self.gather(self.together(action if self.rank == 0 else lambda: None))[0]

    def require_same(self, what: str, value: str, verb: str = "saves") -> None:
        """Raise on every rank unless all name one place."""
        first, *others = self.gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise InvalidArgument(
                    f"the ranks name different {what}: "
                    f"rank 0 {verb} to {first}, but rank {rank} to {other}"
                )

    def _compare(self, own: Exception | None) -> None:
        """Raise on every rank what the first to fail did, unless that is this rank."""
        report = None
        if isinstance(own, Error):
            report = [type(own).__name__, own.message, own.uri]
        elif own is not None:
            report = [FailedPrecondition.__name__, repr(own), None]
        for rank, failure in enumerate(self.gather(report)):
            if failure and rank != self.rank:
                name, message, uri = failure
                raise getattr(errors, name, FailedPrecondition)(f"on rank {rank}: {message}", uri)
            if failure:
                return


class _Alone(Team):
    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]


ALONE: Team = _Alone()
