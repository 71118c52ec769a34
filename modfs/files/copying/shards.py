"""Reading a shard against what its index says, on its way to a copy or to nowhere."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

from modfs.abi import Checksum, FileStat, RandomAccessFile, WriteOptions
from modfs.errors import DataLoss
from modfs.files.copying.comparing import RunningCrc, keeps_crc
from modfs.files.copying.integrity import CHUNK_SIZE, DIGEST_SIZE, MAX_HEADER_SIZE, checksum
from modfs.files.location import Location

MALFORMED = AttributeError, LookupError, RecursionError, TypeError, ValueError
"""What comes of reading JSON that does not have the expected shape."""

_T = TypeVar("_T")
_READS = 3
_LENGTH_SIZE = 8


class Expected(NamedTuple):
    """What an index says of one shard."""

    size: int
    header_size: int
    header_checksum: str
    checksums: str
    origin: str = ""
    """The name under which its bytes were first written, if an incremental save set it apart."""


def damaged(reason: str, location: Location) -> DataLoss:
    advice = "to salvage a damaged checkpoint, copy its files one by one"
    return DataLoss(f"{reason}, so its checkpoint was not copied; {advice}", location.uri)


def verify(
    shard: Location, expected: Expected, pulse: Callable[[], None], *, with_crc: bool = False
) -> Checksum | None:
    """Raise `DataLoss` unless a shard is sound. On request, return its CRC32C."""

    def read() -> Checksum | None:
        crc = RunningCrc()
        with closing(shard.open_read()) as file:
            for block in _sound_blocks(shard, file, expected):
                if with_crc:
                    crc.extend(block)
                pulse()
        return crc.checksum if with_crc else None

    return _insisting(read)


def is_sound_copy(
    source: tuple[Location, FileStat],
    copy: tuple[Location, FileStat],
    expected: Expected,
    pulse: Callable[[], None],
) -> bool:
    """Whether a shard's copy is sound. If it is and its source is not, that is `DataLoss`."""
    if keeps_crc(copy[1]):
        return verify(source[0], expected, pulse, with_crc=True) == copy[1].checksum
    try:
        crc = verify(copy[0], expected, pulse, with_crc=keeps_crc(source[1]))
    except DataLoss:
        return False
    if crc is None or crc != source[1].checksum:
        verify(source[0], expected, pulse)
    return True


def copy_verified(
    shard: Location,
    target: Location,
    expected: Expected,
    options: WriteOptions,
    advance: Callable[[int], None],
) -> None:
    """Copy a shard, and publish the copy only if every byte that passed was sound."""
    reported = 0

    def copy() -> None:
        nonlocal reported
        mode, durable, size, version = options[:4]
        with (
            closing(shard.open_read()) as file,
            target.open_write(mode, durable=durable, size_hint=size, if_version=version) as writer,
        ):
            done = 0
            for block in _sound_blocks(shard, file, expected):
                writer.write(block)
                done += len(block)
                advance(max(done - reported, 0))
                reported = max(done, reported)

    _insisting(copy)


def is_whole(shard: Location) -> bool | None:
    """Whether a safetensors file holds all that its header says. None if it has no such header."""
    for _ in range(_READS):
        verdict = None
        with closing(shard.open_read()) as file, suppress(DataLoss, *MALFORMED):
            length = int.from_bytes(_read(shard, file, 0, bytearray(_LENGTH_SIZE)), "little")
            if length <= min(MAX_HEADER_SIZE, file.stat.size):
                header = _read(shard, file, 0, bytearray(_LENGTH_SIZE + length))
                verdict = len(header) + sum(_piece_sizes(header)) <= file.stat.size
        if verdict:
            break
    return verdict


def _insisting(read: Callable[[], _T]) -> _T:
    """Bytes can flip on their way, so only a mismatch that comes back is damage."""
    for _ in range(_READS - 1):
        with suppress(DataLoss):
            return read()
    return read()


def _sound_blocks(
    shard: Location, file: RandomAccessFile, expected: Expected
) -> Iterator[memoryview]:
    """Yield a shard's bytes, each only once it is checked. A block is valid until the next."""
    if file.stat.size != expected.size:
        raise damaged(f"has {file.stat.size} bytes where its index says {expected.size}", shard)
    header = _read(shard, file, 0, bytearray(expected.header_size))
    if checksum(header) != expected.header_checksum:
        raise damaged("its header does not match its checksum", shard)
    try:
        sizes = _piece_sizes(header)
        if len(header) + sum(sizes) != expected.size:
            raise ValueError("its pieces do not add up to it")
    except MALFORMED as error:
        raise damaged("its header is malformed", shard) from error
    yield header

    offset, width = len(header), 2 * DIGEST_SIZE
    digests = (
        expected.checksums[at : at + width] for at in range(0, len(expected.checksums), width)
    )
    buffer = memoryview(bytearray(min(CHUNK_SIZE, expected.size)))
    for chunks in _batches(sizes):
        rest = block = _read(shard, file, offset, buffer[: sum(chunks)])
        for size in chunks:
            if checksum(rest[:size]) != next(digests, None):
                raise damaged(f"the chunk at byte {offset} does not match its checksum", shard)
            rest, offset = rest[size:], offset + size
        yield block


def _read(
    shard: Location, file: RandomAccessFile, offset: int, buffer: bytearray | memoryview
) -> memoryview:
    view = memoryview(buffer)
    if (count := file.read_into(offset, view)) < len(view):
        raise damaged(f"ends early, at byte {offset + count}", shard)
    return view


def _piece_sizes(header: memoryview) -> list[int]:
    """Return the sizes of the entries of a safetensors header, in the order of their bytes."""
    entries = json.loads(bytes(header[_LENGTH_SIZE:]))
    spans = sorted(entry["data_offsets"] for key, entry in entries.items() if key != "__metadata__")
    return [operator.index(stop - start) for start, stop in spans]


def _batches(piece_sizes: list[int]) -> Iterator[list[int]]:
    """Cut pieces into chunks, and yield the sizes of as many as one read should take."""
    batch: list[int] = []
    total = 0
    for piece in piece_sizes:
        for start in range(0, piece, CHUNK_SIZE):
            size = min(CHUNK_SIZE, piece - start)
            if total + size > CHUNK_SIZE:
                yield batch
                batch, total = [], 0
            batch.append(size)
            total += size
    if batch:
        yield batch
