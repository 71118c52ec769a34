"""Writing shards: safetensors files, checksummed in the same pass."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import xxhash

from modfs.abi import WriteMode
from modfs.checkpoint.format.index import Shard, WrittenShard
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE
from modfs.checkpoint.format.tensors import (
    CHUNK_SIZE,
    SMALL,
    OutgoingPiece,
    StoredSpec,
    stream,
)
from modfs.dtypes import CODES, DTYPES, FLOAT4_PAIRS, LOOSE_4_BITS
from modfs.errors import InvalidArgument
from modfs.files.location import Location
from modfs.files.progress import Meter
from modfs.files.tuning import is_remote
from modfs.threads import map_in_threads

Runs: TypeAlias = list[list[OutgoingPiece]]
"""The pieces of each shard that one process writes."""
Share: TypeAlias = Mapping[str, Sequence[OutgoingPiece]]
"""The same, by the shards' names."""

MIN_SHARD_SIZE = 16 << 20
MAX_SHARD_SIZE = 4 << 30
MAX_SHARD_PIECES = 100_000
_HEADER_ALIGNMENT = 64
_REMOTE_STEP = 256 << 20  # A store can send a large write with no copy, and in parallel.


def plan_shards(pieces: Sequence[OutgoingPiece], threads: int) -> Runs:
    """Deal pieces into runs of about equal size, enough to keep every thread writing.

    Neighbours stay together, so that a subtree is later read in few requests.
    """
    total = sum(piece.spec.nbytes for piece in pieces)
    rounds = -(-total // (MAX_SHARD_SIZE * threads))
    count = max(1, min(rounds * threads, total // MIN_SHARD_SIZE))
    runs: Runs = [[] for _ in range(count)]
    before = 0
    for piece in pieces:
        middle = before + piece.spec.nbytes // 2
        runs[middle * count // (total + 1)].append(piece)
        before += piece.spec.nbytes
    return [
        widest_first(run[start : start + MAX_SHARD_PIECES])
        for run in runs
        for start in range(0, len(run), MAX_SHARD_PIECES)
    ]


def widest_first(pieces: Iterable[OutgoingPiece]) -> list[OutgoingPiece]:
    """Order a shard's pieces so that each is aligned, with no padding between them."""
    width = {name: -dtype.itemsize for name, dtype in DTYPES.items()}
    return sorted(pieces, key=lambda piece: width[piece.spec.dtype])


class _Abandoned(Exception):
    pass


def size_of(share: Share) -> int:
    return sum(piece.spec.nbytes for pieces in share.values() for piece in pieces)


def write_shards(
    directory: Location,
    share: Share,
    threads: int,
    meter: Meter,
    metadata: Mapping[str, str] | None = None,
) -> list[WrittenShard]:
    def write(name: str, advance: Callable[[int], None]) -> WrittenShard:
        return write_shard(
            directory.child(name), share[name], advance, metadata=for_torch(metadata)
        )

    return side_by_side(write, share, threads, meter)


def side_by_side(
    write: Callable[[str, Callable[[int], None]], WrittenShard],
    names: Iterable[str],
    threads: int,
    meter: Meter,
) -> list[WrittenShard]:
    """Write each shard, given a way to report progress. The first failure stops the others."""
    failed = threading.Event()

    def advance(count: int) -> None:
        if failed.is_set():
            raise _Abandoned
        meter.advance(count)

    def attempt(name: str) -> WrittenShard | None:
        try:
            return write(name, advance)
        except _Abandoned:
            return None
        except BaseException:
            failed.set()
            raise

    return [written for written in map_in_threads(attempt, names, threads) if written]


def write_shard(
    location: Location,
    pieces: Sequence[OutgoingPiece],
    advance: Callable[[int], None],
    mode: WriteMode = WriteMode.REPLACE,
    metadata: Mapping[str, str] | None = None,
) -> WrittenShard:
    header = header_of(pieces, metadata)
    size = len(header) + sum(piece.spec.nbytes for piece in pieces)
    digests, pending = bytearray(), bytearray()
    with location.open_write(mode, durable=True, size_hint=size) as file:

        def write(data: bytes | bytearray | memoryview) -> None:
            file.write(memoryview(data))
            advance(len(data))

        file.write(memoryview(header))
        step = _REMOTE_STEP if is_remote(location) else CHUNK_SIZE
        for run in _cut(stream(pieces), step):
            if len(run) <= CHUNK_SIZE:
                digests += xxhash.xxh3_64_digest(run)
            else:
                digests += b"".join(map(xxhash.xxh3_64_digest, _cut([run], CHUNK_SIZE)))
            is_small = len(run) < SMALL
            if pending and (not is_small or len(pending) >= CHUNK_SIZE):
                write(pending)
                pending = bytearray()
            if is_small:
                pending += run
            else:
                write(run)
        if pending:
            write(pending)
    shard = Shard(location.name, size, len(header), xxhash.xxh3_64_digest(header))
    return WrittenShard(shard, pieces, bytes(digests))


def to_report(written: Iterable[WrittenShard]) -> list[Any]:
    """Describe shards in JSON, for the process that planned them and will commit them."""
    return [[as_row(shard), digests.hex()] for shard, _, digests in written]


def from_report(report: list[Any], share: Share) -> list[WrittenShard]:
    """Return the shards that were reported. That none is missing is checked before the commit."""
    return [
        WrittenShard(from_row(row), pieces, bytes.fromhex(digests))
        for pieces, (row, digests) in zip(share.values(), report, strict=False)
    ]


def as_row(shard: Shard) -> list[Any]:
    return [*shard[:3], (shard.header_digest or b"").hex(), *shard[4:]]


def from_row(row: Sequence[Any]) -> Shard:
    name, size, header_size, header_digest, *rest = row
    return Shard(name, size, header_size, bytes.fromhex(header_digest), *rest)


def chunks_of(pieces: Iterable[OutgoingPiece]) -> Iterator[bytes | memoryview]:
    """Yield the runs of bytes that each have a checksum. Each is valid until the next."""
    return _cut(stream(pieces), CHUNK_SIZE)


def _cut(runs: Iterable[bytes | memoryview], size: int) -> Iterator[bytes | memoryview]:
    for run in runs:
        if len(run) <= size:
            yield run
        else:
            yield from (run[start : start + size] for start in range(0, len(run), size))


def for_torch(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """Some versions of transformers refuse a file that does not name a framework of theirs."""
    return {**(metadata or {}), "format": "pt"}


def header_of(pieces: Sequence[OutgoingPiece], metadata: Mapping[str, str] | None = None) -> bytes:
    metadata = metadata or for_torch(None)
    fields = [f'"__metadata__":{json.dumps(dict(metadata), separators=(",", ":"))}']
    types = {spec: _type_fields(spec) for spec in {piece.spec for piece in pieces}}
    quote = json.encoder.encode_basestring_ascii
    start = 0
    for piece in pieces:
        stop = start + piece.spec.nbytes
        fields.append(f'{quote(piece.key)}:{{{types[piece.spec]},"data_offsets":[{start},{stop}]}}')
        start = stop
    text = f"{{{','.join(fields)}}}".encode()
    text += b" " * (-(8 + len(text)) % _HEADER_ALIGNMENT)
    if len(text) > MAX_HEADER_SIZE:
        raise InvalidArgument(
            f"a header would be {len(text)} bytes, over the limit of {MAX_HEADER_SIZE}; "
            "give the tensors shorter names"
        )
    return len(text).to_bytes(8, "little") + text


def _type_fields(spec: StoredSpec) -> str:
    code, shape = CODES.get(spec.dtype), spec.shape
    if spec.dtype == "complex128":
        code, shape = "F64", (*shape, 2)
    elif spec.dtype == FLOAT4_PAIRS:
        code, shape = "F4", (*shape[:-1], 2 * (shape[-1] if shape else 1))
    elif spec.dtype in LOOSE_4_BITS:
        code = "U8"
    return f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'
