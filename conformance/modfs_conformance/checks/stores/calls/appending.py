"""Appending, which is for logs: a flush publishes for good."""

from __future__ import annotations

import pytest

import modfs
from modfs import Capability
from modfs_conformance.checks.stores._content import (
    NEW,
    OLD,
    UNBUFFERED,
    assert_same,
    files_below,
    noise,
)
from modfs_conformance.declare import needs


@needs(Capability.APPEND)
def test_appends_follow_the_old_content(root: str) -> None:
    """Each append adds its bytes after what was there, and leaves no litter."""
    uri, expected = f"{root}/log", b""
    for size in (0, 5, 0, 2 * UNBUFFERED + 1, 3):
        with modfs.open(uri, "ab") as file:
            file.write(noise(size, seed=size))
        expected += noise(size, seed=size)
        assert_same(modfs.read_bytes(uri), expected)
        assert modfs.stat(uri).size == len(expected)
    assert modfs.listdir(root) == ["log"]


@needs(Capability.APPEND)
def test_tell_counts_from_the_old_size(root: str) -> None:
    """When appending, `tell` is the old size plus the bytes written, before a flush and after."""
    modfs.write_bytes(f"{root}/log", OLD)
    with modfs.open(f"{root}/log", "ab") as file:
        assert file.tell() == len(OLD)
        file.write(noise(UNBUFFERED))
        assert file.tell() == len(OLD) + UNBUFFERED
        file.flush()
        assert file.tell() == len(OLD) + UNBUFFERED


@needs(Capability.APPEND)
@pytest.mark.parametrize("call", ["flush", "sync"])
def test_flush_publishes_each_byte_once(root: str, call: str) -> None:
    """When appending, `flush` and `sync` make the bytes visible, once however often called."""
    uri = f"{root}/log"
    with modfs.open(uri, "ab", durable=call == "sync") as file:
        for count in (1, 2):
            file.write(NEW)
            getattr(file, call)()
            assert modfs.read_bytes(uri) == NEW * count
            assert modfs.stat(uri).size == len(NEW) * count
            getattr(file, call)()
    assert modfs.read_bytes(uri) == NEW * 2


@needs(Capability.APPEND)
@pytest.mark.parametrize("size", [3, UNBUFFERED])
def test_abort_keeps_what_was_flushed(root: str, size: int) -> None:
    """Aborting an append keeps the old content and what was flushed, and discards the rest."""
    uri = f"{root}/log"
    modfs.write_bytes(uri, OLD)
    file = modfs.open(uri, "ab")
    file.write(NEW)
    file.flush()
    file.write(noise(size))
    file.abort()
    assert_same(modfs.read_bytes(uri), OLD + NEW)
    assert modfs.listdir(root) == ["log"]


@needs(Capability.APPEND)
def test_aborted_append_creates_nothing(root: str) -> None:
    """An append to a missing file that is aborted before any flush leaves no file."""
    file = modfs.open(f"{root}/log", "ab")
    file.write(NEW)
    file.abort()
    assert modfs.listdir(root) == []


@needs(Capability.APPEND)
def test_appenders_that_take_turns_lose_nothing(root: str) -> None:
    """What one appender has flushed stays when another one flushes."""
    uri = f"{root}/log"
    modfs.write_bytes(uri, b"0")
    with modfs.open(uri, "ab") as first, modfs.open(uri, "ab") as second:
        for file, data in ((first, b"1"), (second, b"2"), (first, b"3")):
            file.write(data)
            file.flush()
    assert modfs.read_bytes(uri) == b"0123"


@needs(Capability.APPEND)
def test_appender_does_not_keep_the_callers_buffer(root: str) -> None:
    """An appender takes the bytes during the call, so the caller may reuse its buffer at once."""
    buffer = bytearray(noise(UNBUFFERED))
    with modfs.open(f"{root}/log", "ab") as file:
        file.write(buffer)
        buffer[:] = bytes(UNBUFFERED)
    assert_same(modfs.read_bytes(f"{root}/log"), noise(UNBUFFERED))


@needs(Capability.APPEND)
def test_append_changes_the_version_and_not_a_copy(root: str) -> None:
    """An append gives the file a new version, and leaves an earlier copy of it alone."""
    uri = f"{root}/log"
    modfs.write_bytes(uri, OLD)
    modfs.copy(uri, f"{root}/copy")
    version = modfs.stat(uri).version
    with modfs.open(uri, "a") as file:
        file.write("é")
    assert version is None or modfs.stat(uri).version != version
    assert files_below(root) == {"log": OLD + "é".encode(), "copy": OLD}
