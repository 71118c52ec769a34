"""Reading: ranges, the end of the file, positions, replaced files and maps."""

from __future__ import annotations

import io
import mmap
import os
import random
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.errors import Changed, InvalidArgument, OutOfRange
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import (
    MIB,
    NEW,
    OLD,
    UNBUFFERED,
    assert_checksum_fits,
    assert_same,
    evict,
    noise,
    plant,
    refused,
)
from modfs_conformance.declare import needs, probed

_SIZE = 3 * UNBUFFERED + 17
_DAY_NS = 24 * 3600 * 10**9

safety = pytest.mark.modfs_safety


def _file(root: str, size: int = _SIZE) -> tuple[str, bytes]:
    data = noise(size)
    modfs.write_bytes(f"{root}/file", data)
    return f"{root}/file", data


@safety
def test_range_gives_exactly_its_bytes(root: str) -> None:
    """A ranged read gives the bytes from its offset, as many as were asked for."""
    uri, data = _file(root)
    ranges = [(0, 0), (0, 1), (1, 1), (5, 0), (UNBUFFERED - 1, 2), (7, 2 * UNBUFFERED)]
    for offset, length in [*ranges, (0, _SIZE), (_SIZE - 1, 1), (_SIZE, 0)]:
        seen = modfs.read_bytes(uri, offset, length)
        assert type(seen) is bytes
        assert_same(seen, data[offset : offset + length], f"the range of {length} from {offset}")


def test_read_without_a_length_gives_the_rest(root: str) -> None:
    """A read from an offset gives all the rest, which at or past the end is nothing."""
    uri, data = _file(root)
    for offset in (1, UNBUFFERED, _SIZE - 1, _SIZE, _SIZE + 1, 2**40):
        assert_same(modfs.read_bytes(uri, offset), data[offset:], f"the rest from {offset}")


@safety
@pytest.mark.parametrize("size", [0, 10])
def test_length_past_the_end_is_out_of_range(root: str, size: int) -> None:
    """A length that goes past the end is OutOfRange, with the bytes that were there in `data`."""
    uri, data = _file(root, size)
    for offset, length in [(0, size + 1), (4, 100), (size, 1), (size + 5, 1), (0, 2**40)]:
        with pytest.raises(OutOfRange) as raised:
            modfs.read_bytes(uri, offset, length)
        assert raised.value.data == data[offset:]


@safety
def test_read_is_short_only_at_the_end(root: str) -> None:
    """`read_into` fills the buffer unless the file ends, and touches nothing past its count."""
    uri, data = _file(root, 2 * MIB + 3)
    end = len(data)
    with closing(locate(uri).open_read()) as file:
        for offset, size in [(1, end - 2), (0, end + 9), (9, 5), (3, 0), (end, 4), (end + 7, 4)]:
            buffer, expected = bytearray(b"?" * size), data[offset : offset + size]
            count = file.read_into(offset, memoryview(buffer))
            assert count == len(expected), f"the count of read_into({offset}, {size} bytes)"
            assert_same(bytes(buffer), expected.ljust(size, b"?"), f"the buffer from {offset}")


@safety
def test_direct_reader_gives_the_same_bytes(root: str) -> None:
    """Any reader from `open_direct` reads as its file does, and outlasts it."""
    _compare_direct_reads(*_file(root, 2 * MIB + 3))


@safety
@probed("local_path")
def test_direct_reader_of_an_uncached_file_gives_the_same_bytes(root: str, disk: Path) -> None:
    """The same holds once the file has left the page cache."""
    uri, data = _file(root, 2 * MIB + 3)
    evict(disk / "file")
    _compare_direct_reads(uri, data)


@safety
@probed("local_path")
def test_direct_reader_of_a_file_cut_short_counts_only_real_bytes(root: str, disk: Path) -> None:
    """If another program truncates the file, a direct read counts no byte that it did not read."""
    uri, data = _file(root, 2 * MIB)
    evict(disk / "file")
    with closing(locate(uri).open_read()) as file:
        direct = file.open_direct(0, len(data))
    if direct is None:
        return
    os.truncate(disk / "file", len(data) - 5)
    with closing(direct), suppress(Changed):
        memory = mmap.mmap(-1, len(data))
        count = direct.read_into(0, memoryview(memory))
        assert count == len(data) - 5, "the count of a read to the old end"
        assert_same(memory[:count], data[:count])


def _compare_direct_reads(uri: str, data: bytes) -> None:
    end, page = len(data), mmap.PAGESIZE
    with closing(locate(uri).open_read()) as file:
        direct = file.open_direct(0, end + 9)
    if direct is None:
        return
    ranges = [(0, MIB), (1, end - 2), (page, end), (9, 5), (page - 1, 2), (3, 0), (end + 7, 4)]
    with closing(direct):
        assert direct.stat.size == end
        for offset, size in ranges:
            for place in offset % page, offset % page + 1:
                memory, expected = mmap.mmap(-1, place + size + page), data[offset : offset + size]
                memory.write(b"?" * len(memory))
                count = direct.read_into(offset, memoryview(memory)[place : place + size])
                assert count == len(expected), f"the count of read_into({offset}, {size} bytes)"
                expected = (b"?" * place + expected).ljust(len(memory), b"?")
                assert_same(memory[:], expected, f"the memory around the buffer from {offset}")


def test_any_offset_past_the_end_gives_nothing(root: str) -> None:
    """A read at an offset that no file could reach gives no bytes, and is no error."""
    uri, _ = _file(root, 10)
    with closing(locate(uri).open_read()) as file:
        for offset in 2**31, 2**32 + 1, 2**63 - 8, 2**63 - 1, 2**63, 2**64 + 1:
            assert file.read_into(offset, memoryview(bytearray(8))) == 0
            assert modfs.read_bytes(uri, offset) == b""


@pytest.mark.parametrize("size", [0, UNBUFFERED - 1, UNBUFFERED, UNBUFFERED + 1, _SIZE])
def test_sequential_reads_give_the_whole_file(root: str, size: int) -> None:
    """Reading in pieces gives the whole file, then nothing, however often it is asked."""
    uri, data = _file(root, size)
    with modfs.open(uri, "rb") as file:
        for offset in range(0, size, 50_000):
            assert_same(file.read(50_000), data[offset : offset + 50_000], f"the piece at {offset}")
        assert (file.read(1), file.read(), file.tell()) == (b"", b"", size)


def test_file_object_behaves_as_pythons_own(root: str, seed: int) -> None:
    """Any mix of `seek`, `read`, `readline` and `tell` gives what it does on a file in memory."""
    uri, data = _file(root)
    model, choices = io.BytesIO(data), random.Random(seed)
    with modfs.open(uri, "rb") as file:
        for _ in range(20):
            whence = choices.choice([os.SEEK_SET, os.SEEK_CUR, os.SEEK_END])
            offset = choices.randrange(_SIZE + 1000) - (0, model.tell(), _SIZE)[whence]
            assert file.seek(offset, whence) == model.seek(offset, whence)
            size = choices.choice([0, 1, 1000, UNBUFFERED + 1, -1])
            assert_same(file.read(size), model.read(size), f"read({size})")
            assert_same(file.readline(), model.readline(), "readline()")
            assert file.tell() == model.tell()


def test_readers_are_independent(root: str) -> None:
    """Each reader has its own position, and closing one does not disturb another."""
    uri, data = _file(root)
    with modfs.open(uri, "rb") as first:
        with modfs.open(uri, "rb") as second:
            second.seek(UNBUFFERED)
            assert first.read(4) == data[:4]
            assert second.read(4) == data[UNBUFFERED : UNBUFFERED + 4]
        assert_same(first.read(), data[4:])


def test_closed_reader_refuses_all_but_close(root: str) -> None:
    """Closing a reader twice is harmless, and any other call is then a ValueError."""
    file = modfs.open(_file(root, 10)[0], "rb")
    file.close()
    file.close()
    for call in (file.read, file.tell, lambda: file.seek(0)):
        with pytest.raises(ValueError, match="closed"):
            call()


@safety
def test_opening_gives_the_latest_content(root: str) -> None:
    """A read after a replacement gives the new content, even while an older reader is open."""
    uri = f"{root}/file"
    modfs.write_bytes(uri, OLD)
    with modfs.open(uri, "rb") as earlier:
        assert earlier.read() == OLD
        for data in (OLD.upper(), NEW, OLD * 2):
            modfs.write_bytes(uri, data)
            with modfs.open(uri, "rb") as file:
                assert file.read() == data
            assert modfs.read_bytes(uri) == data


@safety
@needs(Capability.PINNED_READ)
@pytest.mark.parametrize("first", [0, 10], ids=["before-reading", "while-reading"])
@pytest.mark.parametrize("size", [5, MIB, MIB + 5], ids=["shorter", "same-size", "longer"])
def test_pinned_reader_never_sees_the_replacement(root: str, first: int, size: int) -> None:
    """With PINNED_READ, a reader whose file is replaced gives what it opened or raises Changed."""
    uri, data = _file(root, MIB)
    with modfs.open(uri, "rb") as file:
        assert file.read(first) == data[:first]
        modfs.write_bytes(uri, noise(size, seed=1))
        with suppress(Changed):
            assert_same(file.read(), data[first:], "what the reader gave")


@needs(Capability.MEMORY_MAP)
@pytest.mark.parametrize("size", [1, 4096, _SIZE])
def test_map_is_the_content_and_read_only(root: str, size: int) -> None:
    """With MEMORY_MAP, `map` gives the whole file as a read-only buffer."""
    uri, data = _file(root, size)
    view = modfs.map(uri)
    assert view.readonly
    assert_same(bytes(view), data, "the map")


@needs(Capability.MEMORY_MAP)
def test_empty_file_cannot_be_mapped(root: str) -> None:
    """With MEMORY_MAP, mapping an empty file is InvalidArgument."""
    uri, _ = _file(root, 0)
    with refused(InvalidArgument, uri):
        modfs.map(uri)


@safety
@needs(Capability.MEMORY_MAP)
def test_map_outlives_its_file(root: str) -> None:
    """A map keeps its bytes for as long as a view of it lives, though the file is replaced."""
    uri, data = _file(root)
    view = modfs.map(uri)[5:]
    modfs.write_bytes(uri, NEW)
    modfs.remove(uri)
    assert_same(bytes(view), data[5:], "the map")


@safety
@needs(Capability.MEMORY_MAP)
def test_copy_on_write_map_never_changes_the_file(root: str) -> None:
    """A copy-on-write map can be changed, with no effect on the file or on another map."""
    uri, data = _file(root, 100)
    other = modfs.map(uri)
    view = locate(uri).open_region(copy_on_write=True)
    view[:3] = NEW
    assert bytes(view) == NEW + data[3:]
    assert modfs.read_bytes(uri) == bytes(other) == data


def test_stat_describes_the_content(root: str) -> None:
    """`stat` and an open file agree on size and version, and a checksum fits the content."""
    for size in (0, 1000, 999):
        uri, data = _file(root, size)
        stat = modfs.stat(uri)
        assert (stat.size, stat.is_dir) == (size, False)
        assert_checksum_fits(stat, data)
        with closing(locate(uri).open_read()) as file:
            assert (file.stat.size, file.stat.version) == (size, stat.version)
            assert_checksum_fits(file.stat, data)


def test_mtime_is_in_nanoseconds_since_the_epoch(root: str) -> None:
    """A new file's `mtime_ns` is a whole number of nanoseconds, within a day of now."""
    mtime_ns = modfs.stat(_file(root, 1)[0]).mtime_ns
    assert isinstance(mtime_ns, int)
    assert abs(mtime_ns - time.time_ns()) < _DAY_NS


@safety
def test_different_files_have_different_identities(root: str) -> None:
    """Two files never share an identity, even with equal content, or a copy would be skipped."""
    plant(root, "a")
    modfs.copy(f"{root}/a", f"{root}/b")
    identity = modfs.stat(f"{root}/a").identity
    assert identity is None or identity != modfs.stat(f"{root}/b").identity
