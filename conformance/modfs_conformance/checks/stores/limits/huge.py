"""What `--large` adds: offsets that need more than 31 and 32 bits, and very long listings."""

from __future__ import annotations

from contextlib import closing

import pytest

import modfs
from modfs import Capability
from modfs.files.location import locate
from modfs.threads import map_in_threads
from modfs_conformance.checks.stores._content import GIB, MIB, assert_same, has, numbered
from modfs_conformance.declare import large, patience

pytestmark = [large, pytest.mark.modfs_safety, patience(60)]

_STEP = 16 * MIB


def _assert_numbered(seen: memoryview, offset: int, size: int, what: str) -> None:
    __tracebackhide__ = True
    assert len(seen) == size, f"the length of {what}"
    for start in range(0, size, _STEP):
        piece = bytes(seen[start : start + _STEP])
        assert_same(piece, numbered(offset + start, len(piece)), f"{what}, past {start:,} bytes,")


def test_offsets_pass_4_gib(root: str) -> None:
    """A file of over 4 GiB has its size, and every kind of read finds each byte at its offset."""
    uri, size = f"{root}/file", 4 * GIB + _STEP
    with modfs.open(uri, "wb") as writer:
        for offset in range(0, size, _STEP):
            writer.write(numbered(offset, _STEP))
            assert writer.tell() == offset + _STEP
    assert modfs.stat(uri).size == size
    assert all(entry.stat.size == size for entry in locate(root).list_dir() if entry.stat)

    offsets = [edge + step for edge in (2 * GIB, 4 * GIB) for step in (-50, 0, 1, MIB)]
    with modfs.open(uri, "rb") as reader:
        for offset in *offsets, size - 100:
            expected = numbered(offset, 100)
            assert_same(modfs.read_bytes(uri, offset, 100), expected, f"the range at {offset:,}")
            reader.seek(offset)
            assert_same(reader.read(100), expected, f"the read at {offset:,}")
        assert reader.read(1) == b""
        reader.seek(0)
        for offset in range(0, size, _STEP):
            _assert_numbered(
                memoryview(reader.read(_STEP)), offset, _STEP, f"at {offset:,}, a read"
            )
    if has(root, Capability.MEMORY_MAP):
        _assert_numbered(modfs.map(uri)[4 * GIB :], 4 * GIB, _STEP, "the map from 4 GiB on")
    if has(root, Capability.APPEND):
        with modfs.open(uri, "ab") as writer:
            assert writer.tell() == size
            writer.write(numbered(size, 100))
        assert_same(modfs.read_bytes(uri, size - 100), numbered(size - 100, 200), "the new end")


def test_one_call_moves_over_2_gib(root: str) -> None:
    """One write, one copy and one read each move more than a system call can."""
    size = 2 * GIB + _STEP
    buffer = memoryview(bytearray(size))
    for offset in range(0, size, _STEP):
        buffer[offset : offset + _STEP] = numbered(offset, _STEP)
    modfs.write_bytes(f"{root}/file", buffer)
    modfs.copy(f"{root}/file", f"{root}/copy")
    modfs.remove(f"{root}/file")
    with closing(locate(f"{root}/copy").open_read()) as file:
        count = file.read_into(1, buffer)  # Shifted, so that what is in the buffer will not do.
    _assert_numbered(buffer[:count], 1, size - 1, "read_into")
    del buffer
    _assert_numbered(memoryview(modfs.read_bytes(f"{root}/copy")), 0, size, "read_bytes")


def test_listing_of_over_10_000_entries_is_whole(root: str) -> None:
    """A directory of more than 10,000 entries is listed, walked and deleted in full."""
    top = f"{root}/directory"
    names = sorted(str(number) for number in range(10_050))
    modfs.makedirs(top)
    map_in_threads(lambda name: modfs.write_bytes(f"{top}/{name}", b""), names, 8)
    assert modfs.listdir(top) == names
    assert sorted(entry.name for entry in locate(top).list_tree()) == names
    modfs.rmtree(top)
    assert modfs.listdir(root) == []
