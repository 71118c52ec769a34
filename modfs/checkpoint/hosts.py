"""Arrays that live in other processes, which write and read their shards themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from modfs.checkpoint.tensors import Array
from modfs.files import mounts
from modfs.files.location import Location
from modfs.registry.options import configured

_Result = TypeVar("_Result")


class Host(Protocol):
    """Another process that holds arrays, each known here by a handle. Equal hosts are one."""

    def run(
        self,
        function: Callable[[list[Array]], tuple[_Result, list[Array]]],
        handles: Sequence[Any],
    ) -> tuple[_Result, list[Any]]:
        """Call a picklable function there, on the arrays of `handles`, and wait for it.

        It gives a small result and new arrays. Return the result, and handles to the arrays, which
        stay there. Raise what it raises, or `Unavailable` if the process is lost. Several threads
        may call this at once.
        """


class Hosted(NamedTuple):
    """The contents that an array had at one moment, left on its host."""

    host: Host
    handle: Any


@dataclass(frozen=True)
class Directions:
    """A location, in a form that can be sent to a host."""

    key: tuple[str, str]
    path: str
    uri: str
    options: dict[str, Any] = field(repr=False)  # They may be secret, and hosts log their calls.

    @classmethod
    def to(cls, location: Location) -> Self:
        key = location.mount.key
        options = configured.get((key[0], ""), {}) | configured.get(key, {})
        return cls(key, location.path, location.uri, options)

    def follow(self) -> Location:
        """Resolve it with the sender's options, and leave this process's own as they are."""
        if self.options:
            return Location(mounts.start(*self.key, self.options), self.path, self.uri)
        return Location(mounts.mount_for(*self.key, self.uri), self.path, self.uri)
