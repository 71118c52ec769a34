"""The arrays of a restore: where each is read to, and what then stands in its place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from modfs.checkpoint.format.tensors import Box, StoredTensor, hold_the_same, new_record
from modfs.checkpoint.frameworks.lookup import kind_named
from modfs.checkpoint.loading.batches import BatchedRead, read_in_batches
from modfs.checkpoint.loading.casting import cast
from modfs.checkpoint.loading.hosts import HostedRead, hosts_can_read, read_on_hosts
from modfs.checkpoint.protocols.devices import SpreadKind, is_spread
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.checkpoint.sources import ReadTarget, Source
from modfs.dtypes import Array
from modfs.files.location import Location
from modfs.files.progress import Meter, Progress


class SavedApart(Exception):
    """Memory that is bound for one tensor, `args[0]`, is asked to take another."""


class Reads:
    """Collects reads, and touches nothing until `run`."""

    def __init__(self, *, is_dry: bool) -> None:
        self._is_dry = is_dry
        """Whether it will never run, and so asks no array for its memory."""
        self._direct: list[ReadTarget] = []
        self._overwritten: dict[ArrayKind, list[Any]] = defaultdict(list)
        self._batched: list[BatchedRead] = []
        self._hosted: list[HostedRead] = []
        self._origins: dict[Hashable, dict[Hashable, StoredTensor]] = defaultdict(dict)
        """By an array's kind, dtype and shape, and then by its identity."""
        self._replacements: dict[Hashable, list[Any]] = {}
        self._fresh: dict[Hashable, Any] = {}

    @property
    def tensors(self) -> list[StoredTensor]:
        wanted = [each.tensor for each in self._direct] + [d.tensor for d in self._batched]
        wanted += [each.fallback.tensor for each in self._hosted]
        return list(dict.fromkeys(wanted))

    def into(
        self, kind: ArrayKind, array: Any, tensor: StoredTensor, dtype: str
    ) -> Callable[[], Any] | None:
        """Plan to fill or replace an array of this dtype, and of the tensor's shape.

        Return a function that gives the outcome, or None if that is sure to be the array itself.
        """
        if is_spread(kind) and (boxes := kind.boxes(array)) is not None:
            return self._spread(kind, array, boxes, tensor, dtype)
        offsets, local = kind.region(array)
        spec, tie = tensor.spec, None
        if kind.is_mutable(local):
            tie = form, identity = (kind.name, dtype, spec.shape), kind.identity(local)
            origins = self._origins[form]
            if (origin := origins.get(identity)) is None:
                origins[identity] = tensor
            elif 0 in local.shape or hold_the_same(origin, tensor):
                return self._outcome(tie, array)
            else:
                raise SavedApart(origin)
            if self._is_dry:
                return None
            if dtype == spec.dtype and (memory := kind.memory(local)) is not None:
                self._direct.append(new_record(ReadTarget, (tensor, memory, offsets)))
                self._overwritten[kind].append(array)
                return None
        replacement: list[Any] = []
        if tie is not None:
            self._replacements[tie] = replacement
        self._copy(kind, array, tensor, dtype, replacement.append)
        return lambda: replacement[-1] if replacement else array

    def _spread(
        self, kind: SpreadKind, array: Any, boxes: Sequence[Box], tensor: StoredTensor, dtype: str
    ) -> Callable[[], Any]:
        placed: list[Any] = []

        def take(box: Box, values: Array) -> None:
            placed.append(kind.place(array, box, _as_dtype(values, tensor, dtype)))

        self._batched += [BatchedRead(tensor, partial(take, box), box) for box in boxes]
        return lambda: kind.assemble(array, placed)

    def _copy(
        self,
        kind: ArrayKind,
        array: Any,
        tensor: StoredTensor,
        dtype: str,
        replace: Callable[[Any], None],
    ) -> None:
        offsets, local = kind.region(array)

        def take(values: Array) -> None:
            if (assigned := kind.assign(local, _as_dtype(values, tensor, dtype))) is not local:
                replace(assigned)

        def take_handle(handle: Any) -> None:
            replace(kind.assign_handle(array, handle))

        if offsets is not None:
            self._batched.append(BatchedRead(tensor, take, Box(offsets, tuple(local.shape))))
        elif dtype == tensor.spec.dtype and (host := kind.host(array)) is not None:
            self._hosted.append(HostedRead(host, take_handle, BatchedRead(tensor, take)))
        else:
            self._batched.append(BatchedRead(tensor, take))

    def through_tie(self, kind: ArrayKind, array: Any) -> Callable[[], Any] | None:
        """If a tensor is bound for this array's memory, return what gives the outcome."""
        _, local = kind.region(array)
        tie = form, identity = (kind.name, *kind.describe(array)), kind.identity(local)
        return self._outcome(tie, array) if identity in self._origins[form] else None

    def _outcome(self, tie: Hashable, array: Any) -> Callable[[], Any]:
        replacement = self._replacements.get(tie)
        return lambda: replacement[-1] if replacement else array

    def add_fresh(
        self, tensor: StoredTensor, kind: ArrayKind | None = None, dtype: str | None = None
    ) -> None:
        """Plan to read a tensor for which the target has no array, by default as `load` would."""
        if (key := (tensor, kind, dtype)) not in self._fresh:
            maker = kind or kind_named(tensor.spec.kind)
            self._fresh[key] = None

            def take(values: Array) -> None:
                values = _as_dtype(values, tensor, dtype or tensor.spec.dtype)
                self._fresh[key] = maker.from_numpy(values, None)

            self._batched.append(BatchedRead(tensor, take))

    def fresh(
        self, tensor: StoredTensor, kind: ArrayKind | None = None, dtype: str | None = None
    ) -> Any:
        return self._fresh[tensor, kind, dtype]

    def run(
        self, source: Source, location: Location, verify: bool, progress: Progress | None
    ) -> None:
        everything = self._batched + [each.fallback for each in self._hosted]
        total = sum(target.out.nbytes for target in self._direct if target.out is not None)
        total += sum(each.spec.nbytes for each in everything)
        for kind, arrays in self._overwritten.items():  # First: a failed read changes them too.
            for array in arrays:
                kind.mark_changed(array)
        with Meter(progress, total) as meter:
            source.read(self._direct, meter)
            if self._hosted and hosts_can_read(source, location):
                read_in_batches(source, self._batched, meter)
                read_on_hosts(source, location, self._hosted, verify, meter)
            else:
                read_in_batches(source, everything, meter)


def _as_dtype(values: Array, tensor: StoredTensor, dtype: str) -> Array:
    return values if dtype == tensor.spec.dtype else cast(values, dtype, tensor.name)
