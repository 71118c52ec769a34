"""A call is stopped at one line after another, and a rival is let past it there.

A gap of a microsecond, which a race would seldom hit, is thus hit every time.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import pytest

import modfs
from modfs import Capability
from modfs.abi import WriteMode, WriteOptions
from modfs.errors import Changed, NotFound
from modfs.files.location import Location, locate
from modfs_conformance.checks.stores._content import NEW, OLD, files_below
from modfs_conformance.children import Child
from modfs_conformance.declare import needs, patience

pytestmark = patience(5)

_STOPS, _REMOTE_STOPS = 48, 6
_HEAD_START = 0.02
"""A rival that takes longer is probably waiting for the stopped call, which then goes on."""

_Call = Callable[[Location], object]


def _overtakings(root: str, call: _Call, rival: _Call, stops: int = _STOPS) -> Iterator[list[Any]]:
    """Run both on a fresh file, again and again, and yield what each returned or raised."""
    place = locate(f"{root}/file")

    def run(stop: int) -> tuple[int, list[Any]]:
        lines, may_pass = 0, threading.Event()

        def overtake() -> object:
            may_pass.wait()
            return _outcome(rival, place)

        def trace(frame: object, event: str, argument: object) -> Any:
            nonlocal lines
            lines += event == "line"
            if lines == stop and not may_pass.is_set():
                may_pass.set()
                wait([passing], _HEAD_START)
            return trace

        place.write_bytes(OLD)
        passing = pool.submit(overtake)  # Now, since the call may be stopped inside a pool's lock.
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            outcome = _outcome(call, place)
        finally:
            sys.settrace(previous)
            may_pass.set()
        return lines, [outcome, passing.result()]

    with ThreadPoolExecutor(1) as pool:
        place.write_bytes(OLD)
        call(place)  # Or what is done only the first time would be counted too.
        lines, _ = run(stop=-1)
        step = math.ceil(lines / min(stops, _REMOTE_STOPS if place.fs.is_remote else stops))
        for stop in range(1, lines + 1, step):
            yield run(stop)[1]


def _outcome(call: _Call, place: Location) -> object:
    try:
        return call(place)
    except (NotFound, Changed) as error:
        return type(error)


def _delete(place: Location) -> None:
    place.fs.delete_file(place.path)


def _write(place: Location, version: Any = None) -> None:
    options = WriteOptions(WriteMode.REPLACE, if_version=version)
    with place.fs.open_write(place.path, options) as file:
        file.write(memoryview(NEW))


def test_overtaken_read_is_whole_or_not_found(root: str) -> None:
    """Wherever a deletion overtakes a read, the read gives the content or is NotFound."""
    for seen, _ in _overtakings(root, Location.read_bytes, _delete):
        assert seen in (OLD, NotFound)


def test_overtaken_deletion_succeeds_or_is_not_found(root: str) -> None:
    """Wherever one deletion overtakes another, each succeeds or is NotFound."""
    for outcomes in _overtakings(root, _delete, _delete, stops=2 * _STOPS):
        assert set(outcomes) in ({None}, {None, NotFound})
        assert modfs.listdir(root) == []


@needs(Capability.ATOMIC_REPLACE)
@pytest.mark.modfs_safety
def test_overtaken_write_shows_old_or_new(root: str) -> None:
    """With ATOMIC_REPLACE, a read that overtakes a write gives the old content or the new."""
    for _, seen in _overtakings(root, _write, Location.read_bytes):
        assert seen in (OLD, NEW)


@needs(Capability.ATOMIC_REPLACE)
def test_overtaken_write_is_whole_or_deleted(root: str) -> None:
    """With ATOMIC_REPLACE, a deletion that overtakes a write takes the old file or the new."""
    for outcomes in _overtakings(root, _write, _delete):
        assert outcomes == [None, None]
        assert files_below(root) in ({}, {"file": NEW})


@needs(Capability.ATOMIC_RENAME)
@pytest.mark.modfs_safety
def test_overtaken_rename_loses_no_write(root: str) -> None:
    """With ATOMIC_RENAME, a write to the old name comes wholly before the rename or after it."""

    def rename(place: Location) -> None:
        place.fs.rename(place.path, f"{place.path}.new", False)

    for _ in _overtakings(root, rename, _write):
        assert files_below(root) in ({"file.new": NEW}, {"file.new": OLD, "file": NEW})


@needs(Capability.CONDITIONAL_REPLACE)
@pytest.mark.modfs_safety
@pytest.mark.parametrize(
    "change", ["write", pytest.param("delete", marks=needs(Capability.CONDITIONAL_DELETE))]
)
def test_overtaken_change_of_a_version_loses(root: str, change: str) -> None:
    """Wherever one conditional change overtakes another of the same version, only one succeeds."""
    modfs.write_bytes(f"{root}/file", b"bytes that never return, since a version may be their hash")
    stale = locate(f"{root}/file").stat().version
    versions: list[Any] = []

    def first(place: Location) -> None:
        versions[:] = [version := place.stat().version]
        if change == "write":
            return _write(place, version)
        return place.fs.delete_version(place.path, version)

    def second(place: Location) -> None:
        _write(place, versions.pop() if versions else stale)  # The first may be yet to look.

    for outcomes in _overtakings(root, first, second, stops=2 * _STOPS):
        assert outcomes in ([None, Changed], [Changed, None])
        versions.clear()


@needs(Capability.FORK_SAFE)
def test_fork_may_come_during_another_threads_call(root: str) -> None:
    """With FORK_SAFE, a child works whatever another thread of its parent was doing at the fork."""

    def fork(place: Location) -> object:
        with Child(modfs.listdir, root, fork=True) as child:
            return child.result()

    for _, names in _overtakings(root, _delete, fork, stops=_REMOTE_STOPS):
        assert names in ([], ["file"])
