"""What an incremental save knows of the steps before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import Index, Shard
from modfs.checkpoint.format.tensors import Shape
from modfs.files.copying.order import INDEX_NAME
from modfs.files.location import Location

PieceId: TypeAlias = tuple[str, str, str, Shape, Shape | None]
"""The tensor's name, kind and dtype, and the piece's shape and offsets."""


class EarlierShard(NamedTuple):
    folder: str
    """The name of its step's directory."""
    shard: Shard
    digests: dict[PieceId, bytes]
    """Of each piece, in the order of their bytes."""


class Precedent(NamedTuple):
    """Only the leader's holds anything."""

    newest: Sequence[EarlierShard] = ()
    """The shards of the newest good step."""
    donors: Sequence[EarlierShard] = ()
    """Those that may be cloned if all their pieces are still, the best first."""


def read_shards(directory: Location, parsed: Index | None = None) -> list[EarlierShard]:
    """Describe a step's shards. Its index is read unless it is given."""
    location = directory.child(INDEX_NAME)
    parsed = parsed or Index(index.read(location) or b"", location.uri)
    _, shards, tensors, _ = parsed.contents()
    found = [EarlierShard(directory.name, shard, {}) for shard in shards]
    placed = ((piece, tensor) for tensor in tensors for piece in tensor.pieces)
    for piece, tensor in sorted(placed, key=lambda pair: (pair[0].start, pair[0].nbytes)):
        kind, dtype, shape, _ = tensor.spec
        offsets, shape = piece.box or (None, shape)
        found[piece.shard].digests[tensor.name, kind, dtype, shape, offsets] = piece.digests or b""
    return found
