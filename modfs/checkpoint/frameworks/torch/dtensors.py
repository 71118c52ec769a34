"""Where a rank's part of a DTensor lies. Imported only once one is met."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard

from modfs.checkpoint.format.tensors import Box, Shape


def region(array: DTensor) -> tuple[Shape, torch.Tensor]:
    """Return the offsets and the memory of this rank's part, or raise `ValueError`."""
    for placement in array.placements:
        if not isinstance(placement, Shard | _StridedShard | Replicate):
            raise ValueError(
                f"a DTensor placed as {placement!r} holds no final values; "
                "redistribute it to Shard or Replicate"
            )
    mesh, local = array.device_mesh, array._local_tensor.detach()
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return (0,) * array.ndim, local.new_empty((0,) * max(array.ndim, 1))
    box = _box(tuple(array.shape), tuple(mesh.shape), tuple(coordinate), tuple(array.placements))
    if 0 in box.shape and not local.numel():
        return (0,) * array.ndim, local.reshape(box.shape)
    if tuple(local.shape) != box.shape:
        raise ValueError(
            f"this rank's part of the DTensor has the shape {list(local.shape)}, but its "
            f"placements call for {list(box.shape)}; give from_local the shape and the stride"
        )
    return box.offsets, local


def identity(array: DTensor) -> Hashable:
    # Ranks must agree on ties, and an empty part has no address. Its storage still is its own.
    local = array._local_tensor
    memory = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
    return memory, array.device_mesh, tuple(array.placements)


@functools.lru_cache(maxsize=4096)
def _box(shape: Shape, mesh: Shape, coordinate: Shape, placements: tuple[Any, ...]) -> Box:
    sizes, offsets = _compute_local_shape_and_global_offset(
        shape, mesh, list(coordinate), placements
    )
    # PyTorch gives a strided part's first offset even if the rest does not follow it.
    for axis in {p.dim for p in placements if isinstance(p, _StridedShard)}:
        indices = torch.arange(shape[axis]).reshape(*[1] * axis, -1)
        for placement, count, position in zip(placements, mesh, coordinate, strict=True):
            if getattr(placement, "dim", None) == axis:
                indices = placement._split_tensor(indices, count, with_padding=False)[0][position]
        if not torch.equal(indices.flatten(), torch.arange(sizes[axis]) + offsets[axis]):
            raise ValueError(
                f"a DTensor placed as {placements} gives this rank scattered rows; "
                "redistribute it to Shard or Replicate"
            )
    return Box(tuple(offsets), tuple(sizes))
