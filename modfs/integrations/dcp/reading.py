"""The steps of a load. Each tensor is offered whole, so a planner asks for just its own boxes."""

from __future__ import annotations

import io
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType

from modfs.checkpoint.format.selection import tensors_in
from modfs.checkpoint.format.tensors import Box, StoredTensor
from modfs.checkpoint.format.tree import fill
from modfs.checkpoint.frameworks.lookup import kind_named
from modfs.checkpoint.loading.batches import BatchedRead, read_in_batches
from modfs.checkpoint.sources import ReadTarget, Source, with_source
from modfs.dtypes import Array
from modfs.errors import Changed, InvalidArgument
from modfs.files.progress import Meter
from modfs.integrations.dcp import sizes, trees
from modfs.integrations.dcp.places import Placed, done


class StorageReader(Placed, dcp.StorageReader):
    """Has `dcp.load` read and verify anything that `checkpoint.load` reads."""

    _save_id: str | None = None

    def read_metadata(self) -> dcp.Metadata:
        def describe(source: Source) -> dcp.Metadata:
            self._save_id, leaves = source.save_id, _named(source)
            entries = {name: _describe(leaf, source) for name, (_, leaf) in leaves.items()}
            return dcp.Metadata(entries, {name: path for name, (path, _) in leaves.items()})

        return with_source(self._locate(), describe)

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return replace(plan, storage_data=self._save_id)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise Changed("the ranks read different saves", self._locate().uri)
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        place = self._locate()

        def read(source: Source) -> None:
            if source.save_id != plan.storage_data:
                raise Changed("it was overwritten while it was loaded", place.uri)
            if torch.distributed.is_initialized():
                source.readers = torch.distributed.get_world_size()
            leaves = _named(source)
            wanted = [(item, leaves[item.storage_index.fqn][1]) for item in plan.items]
            _read_tensors(source, [p for p in wanted if p[0].type is LoadItemType.TENSOR], planner)
            _read_values(source, [p for p in wanted if p[0].type is LoadItemType.BYTE_IO], planner)

        with_source(place, read, warns=False)
        return done(None)


def _named(source: Source) -> dict[str, tuple[trees.Path, Any]]:
    found: dict[str, tuple[trees.Path, Any]] = {}
    for path, leaf in trees.leaves(source.skeleton, source.metadata):
        if (name := ".".join(map(str, path))) in found:
            raise InvalidArgument(f"two places in the checkpoint have the flat name {name!r}")
        found[name] = path, leaf
    return found


def _describe(node: Any, source: Source) -> dcp.TensorStorageMetadata | dcp.BytesStorageMetadata:
    if not trees.is_tensor(node, source.metadata):
        return dcp.BytesStorageMetadata()
    size = torch.Size(node.spec.shape)
    whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    properties = TensorProperties(getattr(torch, node.spec.dtype, torch.uint8))
    return dcp.TensorStorageMetadata(properties, size, [whole])


def _read_tensors(
    source: Source, wanted: list[tuple[dcp.ReadItem, StoredTensor]], planner: dcp.LoadPlanner
) -> None:
    kind = kind_named("torch")
    direct, filled, batched = [], [], []

    def take(item: dcp.ReadItem, target: torch.Tensor, values: Array) -> None:
        kind.assign(target, values)
        planner.commit_tensor(item, target)

    source.prepare(list(dict.fromkeys(tensor for _, tensor in wanted)))
    for item, tensor in wanted:
        target = planner.resolve_tensor(item).detach()
        box = Box(tuple(item.storage_offsets), tuple(item.lengths))
        is_alike = kind.describe(target) == (tensor.spec.dtype, box.shape)
        if is_alike and (memory := kind.memory(target)) is not None:
            kind.mark_changed(target)
            direct.append(ReadTarget(tensor, memory, box.offsets))
            filled.append((item, target))
        else:
            batched.append(BatchedRead(tensor, partial(take, item, target), box))
    source.read(direct, Meter(None, 0))
    for item, target in filled:
        planner.commit_tensor(item, target)
    read_in_batches(source, batched, Meter(None, 0))


def _read_values(
    source: Source, wanted: list[tuple[dcp.ReadItem, Any]], planner: dcp.LoadPlanner
) -> None:
    arrays: dict[StoredTensor, Any] = {}

    def take(tensor: StoredTensor, values: Array) -> None:
        arrays[tensor] = kind_named(tensor.spec.kind).from_numpy(values, None)

    source.prepare(inner := tensors_in([value for _, value in wanted]))
    read_in_batches(source, [BatchedRead(t, partial(take, t)) for t in inner], Meter(None, 0))
    marks = sizes.marks_in(source.metadata)
    for item, stored in wanted:
        value = sizes.restored(fill(stored, arrays.__getitem__), marks.get(item.storage_index.fqn))
        torch.save(value, pickled := io.BytesIO())  # As planners expect.
        pickled.seek(0)
        planner.load_bytes(item, pickled)
