"""Arrays that live in other processes, which write and read their shards themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from modfs.dtypes import Array
from modfs.files.location import Location
from modfs.files.mounts import mount_for

_Result = TypeVar("_Result")


class Host(Protocol):
    """Another process that holds arrays, each known here by a handle. Equal hosts are one."""

    def run(
        self,
        function: Callable[[list[Array]], tuple[_Result, list[Array]]],
        handles: Sequence[Any],
    ) -> tuple[_Result, list[Any]]:
        """Call a picklable function there, on the arrays of `handles`, and wait for it.

        It needs this process's filesystem plugins and options, and gives a small result and new
        arrays. Return the result, and handles to the arrays, which stay there. Raise what it
        raises, or `Unavailable` if the process is lost. Any thread may call this.
        """


class Hosted(NamedTuple):
    """The contents that an array had at one moment, left on its host."""

    host: Host
    handle: Any


class PortableLocation(NamedTuple):
    """A location, in a form that can be sent to a host, whose working directory may differ."""

    key: tuple[str, str]
    path: str
    uri: str

    @classmethod
    def of(cls, location: Location) -> Self:
        return cls(location.mount.key, location.path, location.uri)

    def resolve(self) -> Location:
        return Location(mount_for(*self.key, self.uri), self.path, self.uri)
