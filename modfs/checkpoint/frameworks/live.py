"""The bytes of arrays that are in use: which of them this process has, and how to get at them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.tensors import (
    CHUNK_SIZE,
    Box,
    Content,
    OutgoingPiece,
    Shape,
    StoredSpec,
    make_spec,
)
from modfs.checkpoint.frameworks.numpy import array_chunks, gather_chunks
from modfs.checkpoint.protocols.devices import is_queued, is_spread
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.dtypes import Array
from modfs.errors import InvalidArgument

_DOWNLOAD_SIZE = 16 * CHUNK_SIZE


@dataclass(slots=True)
class LiveArray:
    """Content that is an array's own memory, or else is put in order one chunk at a time."""

    kind: ArrayKind
    array: Any

    @classmethod
    def stream(cls, run: Iterable[tuple[OutgoingPiece, Self]]) -> Iterator[bytes | memoryview]:
        for piece, live in run:
            nbytes = piece.spec.nbytes
            if nbytes > _DOWNLOAD_SIZE and live.is_on_device:
                yield from live._download(piece.spec)
                continue
            array = live.kind.to_numpy(live.array)
            if array.nbytes != nbytes:
                raise InvalidArgument(f"the array {piece.key!r} changed its size during the save")
            yield from array_chunks(array)

    @property
    def is_on_device(self) -> bool:
        return is_queued(self.kind) and self.kind.on_accelerator(self.array)

    def _download(self, spec: StoredSpec) -> Iterator[memoryview]:
        def part(box: Box) -> Array:
            return self.kind.to_numpy(boxes.part(self.array, box))

        return gather_chunks(spec.dtype, spec.shape, part, _DOWNLOAD_SIZE)


def settle(pieces: Iterable[OutgoingPiece]) -> None:
    """Wait for the caller's work on devices, which the threads that write would overtake."""
    waiting: dict[Any, list[Any]] = defaultdict(list)
    for piece in pieces:
        if type(live := piece.content) is LiveArray and live.is_on_device:
            waiting[live.kind].append(live.array)
    for kind, arrays in waiting.items():
        kind.settle(arrays)


def regions_of(kind: ArrayKind, array: Any, spec: StoredSpec) -> list[tuple[Shape | None, Any]]:
    """Return what this process holds of an array, as `region` does. A part of None is nothing."""
    if not is_spread(kind) or kind.boxes(array) is None:
        return [kind.region(array)]
    parts = kind.parts(array).items()
    regions = [(None if box.shape == spec.shape else box.offsets, part) for box, part in parts]
    return regions or [((0,) * len(spec.shape), None)]


def as_piece(kind: ArrayKind, part: Any, whole: StoredSpec) -> tuple[StoredSpec, Content | None]:
    if part is None:
        return make_spec(kind.name, whole.dtype, (0,) * max(len(whole.shape), 1)), None
    return make_spec(kind.name, *kind.describe(part)), LiveArray(kind, part)
