"""Checkpoints of a parallel device whose components are all in other processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from modfs.errors import FailedPrecondition
from modfs.runtime.specs import Array

if TYPE_CHECKING:
    from modfs.checkpoint import Host
    from modfs.runtime.parallel.mirrors import Mirror

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Replicas:
    """The components' hosts as one. The first does the work, and the others copy from it."""

    mirror: Mirror
    hosts: tuple[Host, ...]

    def run(
        self,
        function: Callable[[list[Array]], tuple[_Result, list[Array]]],
        handles: Sequence[Any],
    ) -> tuple[_Result, list[Any]]:
        if handles:
            self._require_equal(handles)
        result, made = self.hosts[0].run(function, [parts[0] for parts in handles])
        devices = self.mirror.devices
        copies = self.mirror.each(
            lambda i: [devices[i].receive(devices[0], data) for data in made] if i else made
        )
        return result, list(zip(*copies, strict=True))

    def _require_equal(self, handles: Sequence[Any]) -> None:
        first, *others = self.mirror.each(
            lambda i: self.hosts[i].run(_digest, [parts[i] for parts in handles])[0]
        )
        for device, other in zip(self.mirror.devices[1:], others, strict=True):
            if other != first:
                raise FailedPrecondition(
                    f"a tensor on {self.mirror.name} has no single value, since "
                    f"{self.mirror.devices[0].name} and {device.name} differ; "
                    "unpack or all-reduce it"
                )


def _digest(arrays: list[Array]) -> tuple[bytes, list[Array]]:
    hasher = xxhash.xxh3_128()
    for array in arrays:
        hasher.update(array.ravel().view("uint8").data)
    return hasher.digest(), []
