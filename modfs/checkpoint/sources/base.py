"""What the reader of a format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple, Self

from modfs.checkpoint.format.tensors import OutgoingPiece, Shape, StoredTensor, new_record
from modfs.dtypes import Array
from modfs.files.progress import Meter


class ReadTarget(NamedTuple):
    """Where a tensor, or a box of it, is to go."""

    tensor: StoredTensor
    out: Array | None
    """Of the tensor's dtype, with any strides. None checks the tensor and keeps nothing."""
    offsets: Shape | None = None
    """Where in the tensor `out` begins, if it is to take only a box."""


def whole_targets(tensors: Iterable[StoredTensor], arrays: Iterable[Array]) -> Iterator[ReadTarget]:
    """Pair each tensor with the array that takes all of it."""
    return map(new_record, repeat(ReadTarget), zip(tensors, arrays, repeat(None)))


class Source(ABC):
    """An open checkpoint. After `prepare`, it may be read from several threads."""

    format: str
    save_id: str | None = None
    unchecked: str | None = None
    """What the format gives no means to verify."""
    skipped: Mapping[str, str] = {}
    """The entries that are left out of the skeleton, and what each is."""
    metadata: Mapping[str, str] = {}
    """What safetensors calls `__metadata__`."""
    disputed: Sequence[str] = ()
    """The keys of `metadata` on which shards disagree. The first shard's value stands."""
    readers: int = 1
    """How many processes read these files together, each about as much as this one."""
    files: dict[str, int]
    tensors: list[StoredTensor]
    skeleton: Any

    def require(self, keys: Sequence[str] | None) -> None:  # noqa: B027
        """Refuse a request, for these names or for all, that only skipped tensors could meet."""

    @abstractmethod
    def prepare(self, tensors: Sequence[StoredTensor]) -> None:
        """Check that the files hold these tensors, before memory is taken for them."""

    @abstractmethod
    def read(self, targets: Iterable[ReadTarget], meter: Meter) -> None:
        """Fill the targets. After `DataLoss`, they hold anything."""

    @abstractmethod
    def stream(self, tensors: Sequence[StoredTensor]) -> Iterator[memoryview]:
        """Yield each tensor's bytes in chunks, each valid until the next is asked for."""

    def map(self, tensors: Sequence[StoredTensor], meter: Meter) -> dict[StoredTensor, Array]:
        """Map, copy-on-write, those of the tensors that lie in their files as they do in memory."""
        return {}

    @abstractmethod
    def close(self) -> None:
        """Release the files. Mapped arrays stay valid."""


@dataclass(slots=True)
class StoredContent:
    """Content that is read from an open checkpoint as it is written to another."""

    source: Source
    tensor: StoredTensor

    @classmethod
    def stream(cls, run: Iterable[tuple[OutgoingPiece, Self]]) -> Iterator[memoryview]:
        contents = [content for _, content in run]
        return contents[0].source.stream([content.tensor for content in contents])
