"""Stored tensors on their way into plain safetensors files, which any tool reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from modfs.caller import warn
from modfs.checkpoint.format import selection
from modfs.checkpoint.format.names import Place, abridge, make_unique
from modfs.checkpoint.format.tensors import (
    CHUNK_SIZE,
    OutgoingPiece,
    StoredSpec,
    StoredTensor,
    bytes_of,
    make_spec,
)
from modfs.checkpoint.sources.base import Source, StoredContent
from modfs.dtypes import DTYPES, FLOAT4, FLOAT4_PAIRS, Array, can_pack, pack
from modfs.errors import InvalidArgument

CASTABLE = ("bfloat16", "float16", "float32", "float64")
"""Narrower floats are quantized codes, which mean nothing apart from their scales."""
_WIDER = {"int4": "int8", "uint4": "uint8", FLOAT4: "float8_e4m3fn"}


@dataclass(slots=True)
class _Recast:
    """Content that changes its dtype, a chunk at a time, as it is read."""

    source: Source
    tensor: StoredTensor
    overflowed: bool = False

    @classmethod
    def stream(cls, run: Iterable[tuple[OutgoingPiece, Self]]) -> Iterator[memoryview]:
        pairs = list(run)
        chunks = pairs[0][1].source.stream([content.tensor for _, content in pairs])
        for piece, content in pairs:
            spec = content.tensor.spec
            left = spec.nbytes
            while left:
                values = np.frombuffer(next(chunks), DTYPES[spec.dtype])
                left -= values.nbytes
                for at in range(0, len(values), CHUNK_SIZE):
                    part = content._cast(values[at : at + CHUNK_SIZE], piece.spec.dtype)
                    yield bytes_of(part).data
        next(chunks, None)  # A source may check a tensor only once it has given all of it.

    def _cast(self, values: Array, dtype: str) -> Array:
        if dtype == FLOAT4_PAIRS:
            return pack(values)
        with np.errstate(all="ignore"):
            result = values.astype(DTYPES[dtype])
            if (infinite := np.isinf(result)).any() and np.isfinite(values[infinite]).any():
                self.overflowed = True
        return result


def plan_pieces(
    source: Source, tensors: Iterable[tuple[str, StoredTensor]], dtype: str | None = None
) -> list[OutgoingPiece]:
    """Return a piece for each name. With `dtype`, the `CASTABLE` ones are cast to it."""
    pieces = []
    for number, (name, tensor) in enumerate(tensors):
        spec = _plain_spec(tensor.spec, dtype)
        content = StoredContent(source, tensor) if spec is tensor.spec else _Recast(source, tensor)
        pieces.append(OutgoingPiece(name, number, spec, content))
    make_unique(pieces)
    return pieces


def _plain_spec(spec: StoredSpec, dtype: str | None) -> StoredSpec:
    if spec.dtype == FLOAT4 and can_pack(spec.shape):
        return make_spec(spec.kind, FLOAT4_PAIRS, (*spec.shape[:-1], spec.shape[-1] // 2))
    wanted = dtype if dtype and spec.dtype in CASTABLE else _WIDER.get(spec.dtype, spec.dtype)
    return spec if wanted == spec.dtype else make_spec(spec.kind, wanted, spec.shape)


def aligned(pieces: Iterable[OutgoingPiece]) -> list[OutgoingPiece]:
    """Put wider elements first, which aligns every tensor with no padding."""
    return sorted(pieces, key=lambda piece: -DTYPES[piece.spec.dtype].itemsize)


def report_changes(pieces: Sequence[OutgoingPiece], uri: str) -> None:
    """Warn of what the written pieces lost."""
    widened, overflowed = [], []
    for piece in pieces:
        if isinstance(content := piece.content, _Recast):
            if _WIDER.get(content.tensor.spec.dtype) == piece.spec.dtype:
                widened.append(piece.key)
            if content.overflowed:
                overflowed.append(piece.key)
    report(uri, "4-bit tensors that safetensors has no type for were widened to 8 bits", widened)
    report(uri, "values too large for the dtype became infinite", overflowed)


def report_metadata(source: Source, uri: str) -> None:
    report(uri, "the shards' metadata disagreed, and the first one's was kept", source.disputed)


def names_to_write(keys: str | Iterable[str] | None, uri: str) -> list[str] | None:
    """Return the names of what is to be written, or None for all."""
    names = selection.key_names(keys, uri)
    if names == []:
        raise InvalidArgument("keys are one or more names such as 'model'", uri)
    return names


def report(uri: str, what: str, names: Sequence[str]) -> None:
    if names:
        warn(f"{uri}: {what}: {abridge(names)}")


def check_names(written: Iterable[Place], limit: int, uri: str) -> None:
    """Refuse names that are too long to store, before spelling them fills the memory."""
    if (size := sum(place.length for place in written)) > limit:
        message = f"the tensors' names would take {size} bytes, over the limit of {limit}"
        raise InvalidArgument(message, uri)
