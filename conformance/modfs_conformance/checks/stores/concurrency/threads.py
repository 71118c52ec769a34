"""Calls that overlap, in the threads of one process."""

from __future__ import annotations

import threading
from contextlib import closing, suppress
from functools import partial

import pytest

import modfs
from modfs import Capability
from modfs.errors import Changed, FailedPrecondition
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import noise
from modfs_conformance.checks.stores._racing import (
    MEETING_TIMEOUT,
    at_once,
    jostled,
    slow_motion,
    try_to_create,
    watched,
)
from modfs_conformance.checks.stores._trees import LONG, digest, files_in
from modfs_conformance.declare import needs

THREADS = 4


@pytest.mark.modfs_safety
def test_one_reader_serves_many_threads(root: str) -> None:
    """Threads that share a `RandomAccessFile` each get the bytes at their own offset."""
    data = noise(LONG)
    modfs.write_bytes(f"{root}/file", data)

    def read(number: int) -> None:
        with slow_motion():
            for offset in range(number * 1000, LONG - 32, 30_011):
                buffer = bytearray(32)
                count = reader.read_into(offset, memoryview(buffer))
                assert bytes(buffer[:count]) == data[offset : offset + 32], f"at offset {offset}"

    with closing(locate(f"{root}/file").open_read()) as reader:
        at_once(THREADS, read)


@pytest.mark.modfs_safety
def test_threads_keep_to_their_own_files(root: str) -> None:
    """Threads that work on different files of one directory do not disturb each other."""

    def work(number: int) -> None:
        uri, data = f"{root}/{number}", noise(LONG, number)
        with slow_motion(), modfs.open(f"{uri}.new", "wb") as file:
            file.write(data[: LONG // 2])
            file.write(data[LONG // 2 :])
        assert f"{number}.new" in modfs.listdir(root)
        modfs.copy(f"{uri}.new", f"{uri}.copy")
        modfs.rename(f"{uri}.copy", uri)
        modfs.remove(f"{uri}.new")
        assert modfs.stat(uri).size == LONG

    at_once(THREADS, work)
    assert files_in(root) == {str(number): digest(noise(LONG, number)) for number in range(THREADS)}


def test_file_may_change_threads(root: str) -> None:
    """A file opened by one thread can be used and closed by another."""
    with modfs.open(f"{root}/file", "wb") as writer:
        at_once(1, lambda _: writer.write(noise(LONG)))
    reader = modfs.open(f"{root}/file", "rb")
    assert at_once(1, lambda _: digest(reader.read())) == [digest(noise(LONG))]
    at_once(1, lambda _: reader.close())


@needs(Capability.ATOMIC_REPLACE)
@pytest.mark.modfs_safety
@pytest.mark.parametrize("call", ["write", "copy"])
def test_readers_never_see_part_of_a_replacement(root: str, call: str) -> None:
    """While a file is replaced, a reader finds the old content or the new, and always a file."""
    uri, versions = f"{root}/file", [noise(LONG, number) for number in range(4)]
    whole = [digest(data) for data in versions]
    modfs.write_bytes(uri, versions[0])

    def replace() -> None:
        for data in versions[1:]:
            if call == "copy":
                modfs.write_bytes(f"{root}/source", data)
            with slow_motion():
                if call == "copy":
                    modfs.copy(f"{root}/source", uri)
                else:
                    modfs.write_bytes(uri, data)

    def read() -> None:
        with suppress(Changed):
            assert digest(modfs.read_bytes(uri)) in whole

    watched(replace, read)
    assert digest(modfs.read_bytes(uri)) == whole[-1]


@needs(Capability.ATOMIC_REPLACE)
@pytest.mark.modfs_safety
def test_racing_writers_leave_one_whole_file(root: str) -> None:
    """When several threads replace one file, it ends as the whole of what one of them wrote."""
    versions = [noise(LONG + number, number) for number in range(THREADS)]

    def write(number: int) -> None:
        with slow_motion():
            modfs.write_bytes(f"{root}/file", versions[number])

    at_once(THREADS, write)
    assert files_in(root) in [{"file": digest(data)} for data in versions]


@needs(Capability.ATOMIC_RENAME)
def test_rename_is_one_step(root: str) -> None:
    """While a file is renamed, it never has both names, or neither."""

    def observe(old: str, new: str) -> None:
        def rename() -> None:
            with slow_motion():
                modfs.rename(old, new)

        def look() -> None:
            # The order matters: a rename may fall between any two of these.
            new_before, has_old, new_after = (
                locate(uri).stat_if_any() is not None for uri in (new, old, new)
            )
            assert not (new_before and has_old), "the file had both names"
            assert has_old or new_after, "the file had neither name"

        watched(rename, look)

    modfs.write_bytes(f"{root}/0", b"content")
    for number in range(5):
        observe(f"{root}/{number}", f"{root}/{number + 1}")
    assert files_in(root) == {"5": b"content"}


@needs(Capability.EXCLUSIVE_CREATE)
@pytest.mark.modfs_safety
def test_one_racing_creator_wins(root: str) -> None:
    """Of several threads that create one file, exactly one succeeds, and the file is its own."""

    def race(uri: str) -> None:
        barrier = threading.Barrier(THREADS, timeout=MEETING_TIMEOUT)

        def meet() -> None:
            with suppress(threading.BrokenBarrierError):
                barrier.wait()

        won = at_once(THREADS, lambda number: try_to_create(uri, b"%d" % number, meet))
        winners = [b"%d" % number for number in range(THREADS) if won[number]]
        assert winners == [modfs.read_bytes(uri)]

    for name in "abcde":
        race(f"{root}/{name}")
    assert modfs.listdir(root) == list("abcde")


@needs(Capability.APPEND)
def test_racing_appenders_lose_nothing_flushed(root: str) -> None:
    """A line that one appender flushed stays, whatever others do; they may be refused instead."""
    modfs.write_bytes(f"{root}/log", b"first\n")
    flushed = [b"first\n"]

    def append(number: int) -> None:
        with suppress(FailedPrecondition), modfs.open(f"{root}/log", "ab") as file, slow_motion():
            for count in range(2):
                line = b"line %d of thread %d\n" % (count, number)
                file.write(line)
                file.flush()
                flushed.append(line)

    at_once(3, append)
    lines = modfs.read_bytes(f"{root}/log").splitlines(keepends=True)
    assert len(flushed) > 1, "every appender was refused"
    assert {line: lines.count(line) for line in flushed} == dict.fromkeys(flushed, 1)


def test_racing_makedirs_all_succeed(root: str) -> None:
    """Threads that make the same directories at once all succeed."""

    def make(number: int) -> None:
        with slow_motion():
            modfs.makedirs(f"{root}/a/b")
        modfs.write_bytes(f"{root}/a/b/c/{number}", b"", parents=True)

    at_once(THREADS, make)
    assert files_in(root) == {f"a/b/c/{number}": b"" for number in range(THREADS)}


def test_racing_makedirs_each_make_their_own(root: str) -> None:
    """Threads that race to make different directories, with the same parents, each get theirs."""

    def make(race: int, number: int) -> None:
        with jostled() if race % 4 else slow_motion():
            modfs.makedirs(uri := f"{root}/{race}/a/{number}")
        assert locate(uri).stat().is_dir

    for race in range(12):
        at_once(3, partial(make, race))
