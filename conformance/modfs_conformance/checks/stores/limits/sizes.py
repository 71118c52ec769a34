"""Files large enough to take a plugin's other paths: parts, chunks and capped transfers."""

from __future__ import annotations

import gc
import gzip
import itertools
import tracemalloc
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import modfs
from modfs import Capability, checkpoint
from modfs.abi import RandomAccessFile, WriteMode
from modfs.errors import AlreadyExists, Changed
from modfs.files.location import locate
from modfs.files.tuning import threads_for
from modfs_conformance.checks.stores._content import (
    BIG,
    KIB,
    MIB,
    NEW,
    OLD,
    assert_checksum_fits,
    assert_same,
    big,
    has,
    noise,
    numbered,
    refused,
)
from modfs_conformance.checks.stores._racing import (
    at_once,
    in_step,
    interrupt_evenly,
    jostled,
    slow_motion,
)
from modfs_conformance.declare import lacks, needs, patience

pytestmark = [pytest.mark.modfs_safety, patience(10)]

_PARTS = 33 * MIB + 5
"""Enough that an upload is under way, in parts, long before its commit."""
_BLOCK = noise(MIB)
_PATTERNS: dict[str, Callable[[], bytes]] = {
    "zeros": lambda: bytes(2 * MIB),
    "holes": lambda: bytes(MIB) + _BLOCK + bytes(MIB) + b"x" + bytes(2 * MIB - 1),
    "repeats": lambda: _BLOCK * 3 + _BLOCK[::-1] + _BLOCK,
    "gzip": lambda: gzip.compress(_BLOCK),
    "white-space": lambda: b"\xef\xbb\xbf \r\n0123\r\n\0 \n",
}


def _assert_reads(file: RandomAccessFile, offset: int, size: int, data: bytes) -> None:
    __tracebackhide__ = True
    buffer = bytearray(size)
    del buffer[file.read_into(offset, memoryview(buffer)) :]
    assert_same(buffer, data[offset : offset + size], f"read_into({offset}, {size} bytes)")


def test_large_file_moves_in_one_call(root: str) -> None:
    """Tens of megabytes go in one write, and come back in one read of any kind."""
    uri, data = f"{root}/file", big()
    modfs.write_bytes(uri, data)
    stat = modfs.stat(uri)
    assert stat.size == BIG
    assert_checksum_fits(stat, data)
    assert all(entry.stat.size == BIG for entry in locate(root).list_dir() if entry.stat)
    assert_same(modfs.read_bytes(uri), data)
    assert_same(modfs.read_bytes(uri, 3, 65 * MIB), data[3 : 3 + 65 * MIB], "the range")
    with closing(locate(uri).open_read()) as file:
        _assert_reads(file, 5, BIG, data)
        edges = [MIB << power for power in range(7)] + [5 * MIB, 10**7, 48 * MIB, 80 * MIB]
        for edge in edges:
            for offset, size in (edge - 1, 2), (edge, 9), (edge - 9, 9):
                _assert_reads(file, offset, size, data)
    if has(root, Capability.MEMORY_MAP):
        assert_same(bytes(modfs.map(uri)[-MIB:]), data[-MIB:], "the end of the map")


def test_large_file_streams_from_one_buffer(root: str) -> None:
    """A file that ends on every usual chunk is whole, and unseen until its commit."""
    uri, data, step = f"{root}/file", big()[: 64 * MIB], 16 * MIB
    modfs.write_bytes(uri, OLD)
    buffer = bytearray(step)
    with modfs.open(uri, "wb") as writer:
        for offset in range(0, len(data), step):
            buffer[:] = memoryview(data)[offset : offset + step]
            writer.write(buffer)
        buffer[:] = bytes(step)
        assert writer.tell() == len(data)
        assert_same(modfs.read_bytes(uri), OLD, "the file before the commit")
        assert modfs.listdir(root) == ["file"]
    with closing(locate(uri).open_read()) as file:
        for offset in range(0, len(data) + 1, 1_000_003):  # In order, to set off any read-ahead.
            _assert_reads(file, offset, 1_000_003, data)
    modfs.write_bytes(uri, data[1 : MIB + 1])
    assert_same(modfs.read_bytes(uri), data[1 : MIB + 1], "the smaller file that replaced it")


def test_every_edge_of_a_chunk_is_a_good_size(root: str) -> None:
    """A file is whole at each usual size of a block or a chunk, and a byte to either side."""
    edges = [1 << power for power in range(8, 23)] + [1000, 10**5, 10**6, 255 * KIB, 3 * MIB]
    for size in (edge + step for edge in edges for step in (0, -1, 1)):
        data = numbered(size, size)
        modfs.write_bytes(f"{root}/{size}", data)
        assert_same(modfs.read_bytes(f"{root}/{size}"), data, f"the file of {size:,} bytes")


def test_range_may_start_and_end_anywhere(root: str) -> None:
    """A range is right whether it starts or ends before, on or after the edge of a chunk."""
    uri, data = f"{root}/file", big()[: 4 * MIB + 7]
    modfs.write_bytes(uri, data)
    with closing(locate(uri).open_read()) as file:
        for edge in 4 * KIB, 64 * KIB, 256 * KIB, MIB:
            for offset, size in (edge, edge), (edge - 1, edge + 2), (edge + 1, edge - 1), (1, edge):
                _assert_reads(file, offset, size, data)
                seen = modfs.read_bytes(uri, offset, size)
                assert_same(seen, data[offset : offset + size], f"the {size} bytes from {offset}")


def test_size_hint_may_be_far_out(root: str) -> None:
    """A file is whole though it was announced as large and is small, or the other way round."""
    for hint, size in (BIG, 0), (BIG, 100), (1, 17 * MIB):
        with locate(f"{root}/file").open_write(size_hint=hint) as file:
            file.write(memoryview(big())[:size])
        assert_same(modfs.read_bytes(f"{root}/file"), big()[:size])


@lacks(Capability.COMMITS_DISCARD_UPLOADS)
def test_large_writers_of_one_file_do_not_mix(root: str) -> None:
    """Uploads in parts to one name keep their parts apart, and an abort takes only its own."""
    place, half = locate(f"{root}/file"), 9 * MIB
    contents = [memoryview(big())[shift : shift + 2 * half] for shift in range(3)]
    with place.open_write() as last:
        with place.open_write() as first:
            aborted = place.open_write()
            for part in slice(half), slice(half, None):
                for file, data in zip((first, last, aborted), contents, strict=True):
                    file.write(data[part])
            aborted.abort()
        assert_same(place.read_bytes(), bytes(contents[0]))
    assert_same(place.read_bytes(), bytes(contents[1]))


def test_file_may_have_very_many_pieces(root: str) -> None:
    """More writes than an upload has parts, or a system call has vectors, arrive in order."""
    data = numbered(0, 10_050 * 7)
    with locate(f"{root}/file").open_write() as file:
        for offset in range(0, len(data), 7):
            file.write(memoryview(data[offset : offset + 7]))
    assert_same(modfs.read_bytes(f"{root}/file"), data)


@pytest.mark.parametrize("pattern", _PATTERNS)
def test_content_means_nothing_to_the_store(root: str, pattern: str) -> None:
    """Zeros, repeats and what looks like text or an archive are stored and copied as they are."""
    data = _PATTERNS[pattern]()
    modfs.write_bytes(f"{root}/file.gz", data)
    modfs.write_bytes(f"{root}/twin", data)
    modfs.copy(f"{root}/file.gz", f"{root}/copy")
    assert_same(modfs.read_bytes(f"{root}/file.gz"), data)
    modfs.remove(f"{root}/file.gz")
    for name in "twin", "copy":
        assert modfs.stat(f"{root}/{name}").size == len(data)
        assert_same(modfs.read_bytes(f"{root}/{name}"), data, f"the {name}")


def test_one_reader_serves_large_reads_at_once(root: str) -> None:
    """Threads that share a reader each get their own bytes, however much they ask for."""
    data = big()[:_PARTS]
    modfs.write_bytes(f"{root}/file", data)

    def read_together(size: int) -> None:
        def read(number: int) -> None:
            with slow_motion(60) if number else jostled():
                _assert_reads(file, number * 300_007, size, data)

        at_once(3, read)
        if size > MIB + 1:  # Chance alone would need many rounds, which are dear at these sizes.
            in_step(lambda number: _assert_reads(file, number * 300_007, size, data))

    with closing(locate(f"{root}/file").open_read()) as file:
        for size in 5 * KIB, 70 * KIB, 300 * KIB, MIB + 1, 5 * MIB, 32 * MIB + 1:
            read_together(size)


@needs(Capability.PINNED_READ)
def test_large_reader_is_pinned_too(root: str) -> None:
    """With PINNED_READ, a reader gives no byte of a replacement, however much it has left."""
    uri, data = f"{root}/file", big()[:_PARTS]
    modfs.write_bytes(uri, data)
    with closing(locate(uri).open_read()) as file:
        _assert_reads(file, 0, 10, data)
        modfs.write_bytes(uri, memoryview(big())[1 : _PARTS + 1])
        for offset, size in (_PARTS - 10, 10), (0, _PARTS):
            with suppress(Changed):
                _assert_reads(file, offset, size, data)


@needs(Capability.PINNED_READ | Capability.ATOMIC_REPLACE)
def test_large_read_is_of_one_version(root: str) -> None:
    """With PINNED_READ, a read that is fetched in pieces never joins those of two versions."""
    place, size = locate(f"{root}/file"), 17 * MIB
    versions = [big()[shift : shift + size] for shift in (0, 1)]
    for number, data in enumerate(versions):
        modfs.write_bytes(f"{root}/{number}", data)
    sources = itertools.cycle([f"{root}/0", f"{root}/1"])

    def read_into() -> bytearray:
        with closing(place.open_read()) as file:
            del (buffer := bytearray(size))[file.read_into(0, memoryview(buffer)) :]
        return buffer

    def assert_whole(read: Callable[[], bytes | bytearray]) -> None:
        with suppress(Changed):
            is_whole = read() in versions
            assert is_whole, "a read gave parts of two versions"

    def replace() -> None:
        modfs.copy(next(sources), place.given)

    interrupt_evenly(partial(assert_whole, place.read_bytes), replace, times=8)
    interrupt_evenly(partial(assert_whole, read_into), replace, times=4)


@pytest.mark.parametrize(
    "ending",
    [
        "abort",
        pytest.param("create", marks=needs(Capability.EXCLUSIVE_CREATE)),
        pytest.param("condition", marks=needs(Capability.CONDITIONAL_REPLACE)),
    ],
)
def test_large_write_that_must_not_land_does_not(root: str, ending: str) -> None:
    """An upload in parts is held to an abort, to mode x and to a version, as a small one is."""
    place, data = locate(f"{root}/file"), memoryview(big())[:_PARTS]
    if ending == "abort":
        place.write_bytes(NEW)
        file = place.open_write(size_hint=_PARTS)
        file.write(data)
        file.abort()
    else:
        version = None
        if ending == "condition":
            place.write_bytes(OLD)
            version = place.stat().version
        mode = WriteMode.CREATE if version is None else WriteMode.REPLACE
        with (
            refused(AlreadyExists if version is None else Changed),
            place.open_write(mode, size_hint=_PARTS, if_version=version) as file,
        ):
            file.write(data)
            place.write_bytes(NEW)
    assert_same(place.read_bytes(), NEW)
    assert modfs.listdir(root) == ["file"]
    # If the reply that opens an upload is lost, nobody can abort that one. It holds no bytes.
    staging = locate(root).sweep(float("-inf"), dry_run=True)
    assert [entry for entry in staging if not entry.stat or entry.stat.size] == []


@needs(Capability.APPEND)
def test_large_appends_follow_in_order(root: str) -> None:
    """Megabytes are appended in order, and an abort discards those that were not flushed."""
    uri, data = f"{root}/log", big()[:_PARTS]
    modfs.write_bytes(uri, data[:5])
    with modfs.open(uri, "ab") as file:
        file.write(data[5:100])
        file.write(data[100:-3])
        file.flush()
        file.write(data[-3:])
    aborted = locate(uri).open_append()
    assert aborted.tell() == _PARTS
    aborted.write(memoryview(data)[: 17 * MIB])
    aborted.abort()
    assert_same(modfs.read_bytes(uri), data)


@needs(Capability.APPEND)
def test_log_takes_many_flushes(root: str) -> None:
    """A log that is flushed more often than one request can join parts keeps its lines in order."""
    lines = [b"line %d\n" % number for number in range(40)]
    with modfs.open(f"{root}/log", "ab") as file:
        for line in lines:
            file.write(line)
            file.flush()
    assert_same(modfs.read_bytes(f"{root}/log"), b"".join(lines))


def test_large_file_is_copied_whole(
    root: str, scratch: Path, caveat: Callable[[str], None]
) -> None:
    """A large file is whole after a copy in, a copy within, a rename and a copy out."""

    def copy(direction: str, source: str | Path, target: str | Path) -> None:
        if _peak_memory(lambda: modfs.copy(source, target)) > 0.9 * BIG:
            greedy.append(direction)

    greedy: list[str] = []
    (scratch / "file").write_bytes(big())
    copy("into", scratch / "file", f"{root}/file")
    (scratch / "file").unlink()
    copy("within", f"{root}/file", f"{root}/copy")
    modfs.remove(f"{root}/file")
    modfs.rename(f"{root}/copy", f"{root}/renamed")
    copy("out of", f"{root}/renamed", scratch / "file")
    assert_same((scratch / "file").read_bytes(), big())
    (scratch / "file").unlink()
    if greedy:
        caveat(
            f"a copy {' or '.join(greedy)} the store does not take bounded memory: "
            f"it held all of a file of {BIG // MIB} MiB"
        )


def _peak_memory(action: Callable[[], object]) -> int:
    gc.collect()
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_checkpoint_of_several_shards_loads(root: str) -> None:
    """A checkpoint of tens of megabytes, whose shards are written and read at once, loads whole."""
    content = np.frombuffer(big(), np.uint8)
    pieces = np.split(content, [34 * MIB, 34 * MIB + 100, 44 * MIB, 62 * MIB])
    checkpoint.save(root, pieces)
    if threads_for(locate(root)) > 1:  # A store that takes one request at a time gets one shard.
        assert len(modfs.listdir(root)) > 2, "expected an index and several shards"
    loaded = checkpoint.load(root)
    assert [np.array_equal(*pair) for pair in zip(loaded, pieces, strict=True)] == [True] * 5
