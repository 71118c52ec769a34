"""The arrays of a restore: where each is read to, and what then stands in its place."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from modfs.checkpoint.format.tensors import Box, StoredTensor
from modfs.checkpoint.frameworks.lookup import kind_named
from modfs.checkpoint.loading.batches import BatchedRead, read_in_batches
from modfs.checkpoint.loading.hosts import HostedRead, hosts_can_read, read_on_hosts
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.checkpoint.sources import ReadTarget, Source
from modfs.dtypes import Array
from modfs.files.location import Location
from modfs.files.progress import Meter, Progress


class Reads:
    """Collects reads, and touches nothing until `run`."""

    def __init__(self) -> None:
        self._direct: list[ReadTarget] = []
        self._overwritten: list[tuple[ArrayKind, Any]] = []
        self._batched: list[BatchedRead] = []
        self._hosted: list[HostedRead] = []
        self._origins: dict[Hashable, StoredTensor] = {}
        self._fresh: dict[StoredTensor, Any] = {}

    @property
    def tensors(self) -> list[StoredTensor]:
        wanted = [each.tensor for each in self._direct] + [d.tensor for d in self._batched]
        wanted += [each.fallback.tensor for each in self._hosted]
        return list(dict.fromkeys(wanted))

    def origin(self, kind: ArrayKind, array: Any) -> StoredTensor | None:
        """Return the tensor that is already bound for this array's memory."""
        return self._origins.get(_tie(kind, array))

    def into(self, kind: ArrayKind, array: Any, tensor: StoredTensor) -> Callable[[], Any]:
        """Plan to fill or replace an array. Return a function that gives the outcome."""
        offsets, local = kind.region(array)
        outcome = [array]
        if kind.is_mutable(local):
            tie = _tie(kind, array)
            if tie in self._origins:
                return outcome.pop
            if 0 not in local.shape:
                self._origins[tie] = tensor
            if (memory := kind.memory(local)) is not None:
                self._direct.append(ReadTarget(tensor, memory, offsets))
                self._overwritten.append((kind, array))
                return outcome.pop

        def take(values: Array) -> None:
            if (assigned := kind.assign(local, values)) is not local:
                outcome[0] = assigned

        def take_handle(handle: Any) -> None:
            outcome[0] = kind.assign_handle(array, handle)

        if offsets is not None:
            self._batched.append(BatchedRead(tensor, take, Box(offsets, tuple(local.shape))))
        elif (host := kind.host(array)) is not None:
            self._hosted.append(HostedRead(host, take_handle, BatchedRead(tensor, take)))
        else:
            self._batched.append(BatchedRead(tensor, take))
        return outcome.pop

    def add_fresh(self, tensor: StoredTensor) -> None:
        """Plan to read a tensor for which the target has no array, as `load` would."""
        if tensor not in self._fresh:
            kind = kind_named(tensor.spec.kind)
            self._fresh[tensor] = None

            def take(values: Array) -> None:
                self._fresh[tensor] = kind.from_numpy(values, None)

            self._batched.append(BatchedRead(tensor, take))

    def fresh(self, tensor: StoredTensor) -> Any:
        return self._fresh[tensor]

    def run(
        self, source: Source, location: Location, verify: bool, progress: Progress | None
    ) -> None:
        everything = self._batched + [each.fallback for each in self._hosted]
        total = sum(target.out.nbytes for target in self._direct if target.out is not None)
        total += sum(each.spec.nbytes for each in everything)
        for kind, array in self._overwritten:  # First, since a failed read changes them too.
            kind.mark_changed(array)
        with Meter(progress, total) as meter:
            source.read(self._direct, meter)
            if self._hosted and hosts_can_read(source, location):
                read_in_batches(source, self._batched, meter)
                read_on_hosts(source, location, self._hosted, verify, meter)
            else:
                read_in_batches(source, everything, meter)


def _tie(kind: ArrayKind, array: Any) -> Hashable:
    _, local = kind.region(array)
    return kind.name, kind.describe(array), kind.identity(local)
