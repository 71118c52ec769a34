"""What a tensor is to a checkpoint: a type, a global shape, and pieces that lie in shards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from modfs.dtypes import DTYPES, Array
from modfs.files.copying import integrity

Shape: TypeAlias = tuple[int, ...]

CHUNK_SIZE = integrity.CHUNK_SIZE
DIGEST_SIZE = integrity.DIGEST_SIZE
SMALL = 64 << 10
"""Below this, copying bytes costs less than a call to a store, or handing them to a thread."""
MAX_DIMENSIONS = 64
JAX_KEY_PREFIX = "jax-key-"
"""With a generator's name after it, the kind of JAX's typed random keys."""
new_record = tuple.__new__
"""Makes a named tuple from its class and all its fields, in half the time of calling the class."""


class StoredSpec(NamedTuple):
    """All about a tensor but its name and contents. Equal tensors share one instance."""

    kind: str
    dtype: str
    shape: Shape
    nbytes: int


def make_spec(kind: str, dtype: str, shape: Any) -> StoredSpec:
    """Return a spec, or raise `ValueError`. The arguments may come from an untrusted file."""
    if not isinstance(kind, str):
        raise ValueError(f"{kind!r} is not a kind of array")
    if dtype not in DTYPES:
        raise ValueError(f"the dtype {dtype} is not supported")
    itemsize, sizes = DTYPES[dtype].itemsize, make_shape(shape)
    if math.prod(filter(None, sizes)) * itemsize >= 1 << 63:
        raise ValueError(f"the shape {list(sizes)} is too large")
    return StoredSpec(kind, dtype, sizes, math.prod(sizes) * itemsize)


def make_shape(sizes: Any) -> Shape:
    """Return a shape or offsets as a tuple, or raise `ValueError`."""
    if (
        not isinstance(sizes, list | tuple)
        or len(sizes) > MAX_DIMENSIONS
        or not all(type(size) is int and size >= 0 for size in sizes)
    ):
        raise ValueError(f"{sizes!r:.80} is not a shape")
    return tuple(sizes)


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Shape
    shape: Shape


class Piece(NamedTuple):
    """A part of a tensor whose bytes lie together in one shard, in row-major order."""

    shard: int
    start: int
    nbytes: int
    digests: bytes | None
    """One for each chunk. Other tools' files have none."""
    box: Box | None
    """None if the piece is the whole tensor."""


@dataclass(eq=False, slots=True)
class StoredTensor:
    """A tensor that has not been read. Tied places in a tree hold the same instance."""

    name: str
    spec: StoredSpec
    pieces: tuple[Piece, ...]


def hold_the_same(one: StoredTensor, other: StoredTensor) -> bool:
    """Whether two tensors are known, without reading them, to have the same values."""
    first, second = ([(piece.box, piece.digests) for piece in t.pieces] for t in (one, other))
    is_alike = first == second and one.spec.dtype == other.spec.dtype
    return one is other or (is_alike and all(digests for _, digests in first))


class Content(Protocol):
    """How an outgoing piece gives its bytes."""

    @classmethod
    def stream(cls, run: Iterable[tuple[OutgoingPiece, Self]]) -> Iterator[bytes | memoryview]:
        """Yield the bytes of neighbours, in whole chunks. Each is valid until the next."""


@dataclass(eq=False, slots=True)
class OutgoingPiece:
    """A tensor, or a box of one, on its way to a shard."""

    key: str
    """Its name in the shard's header."""
    tensor: int
    """The tensor's number in the tree."""
    spec: StoredSpec
    """Of the piece, which for a box is smaller than the tensor."""
    content: Content | None
    """None if another process holds it."""
    offsets: Shape | None = None
    whole: StoredSpec | None = None
    """Of the tensor, if it is spread over ranks."""
    per_rank: str | None = None
    """The name of the `PerRank` value that holds it, if one does."""


def stream(pieces: Iterable[OutgoingPiece]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of pieces in order. Neighbours of one kind of content may be read at once."""
    filled = (piece for piece in pieces if piece.spec.nbytes and piece.content)
    runs = groupby(filled, attrgetter("content.__class__"))
    return chain.from_iterable(cls.stream((p, p.content) for p in run) for cls, run in runs)


def bytes_of(array: Array) -> Array:
    """Return the memory of a C-contiguous array, of any dtype, as flat bytes."""
    return array.ravel().view(DTYPES["uint8"])
