"""Descriptors, threads and memory come back, after calls that succeed and calls that fail.

A pool or a cache grows too, but stops. So work is repeated for as long as anything grows, and only
growth that goes on past any reasonable bound is a leak.
"""

from __future__ import annotations

import gc
import os
import threading
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest

import modfs
from modfs import Capability
from modfs.abi import WriteMode
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import KIB, MIB, big, has, reconnect
from modfs_conformance.checks.stores._racing import at_once
from modfs_conformance.checks.stores.mishaps._settling import once_settled
from modfs_conformance.declare import patience

pytestmark = patience(10)


class _Gauge(NamedTuple):
    read: Callable[[], int]
    noise: int
    """Growth of this much in a round is none."""
    bound: int
    """No pool or cache holds more."""


def _threads() -> int:
    with suppress(FileNotFoundError):
        return len(os.listdir("/proc/self/task"))  # Those of native libraries too.
    return threading.active_count()


def _private_memory() -> int:
    with suppress(FileNotFoundError):
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0


_HANDLES = {
    "descriptors": _Gauge(lambda: len(os.listdir("/dev/fd")), 0, 300),
    "threads": _Gauge(_threads, 0, 300),
}
_MEMORY = {
    "bytes of Python's memory": _Gauge(lambda: tracemalloc.get_traced_memory()[0], MIB, 300 * MIB),
    "bytes of memory": _Gauge(_private_memory, MIB, 600 * MIB),
}


def _work(top: str, data: memoryview) -> None:
    """Take every kind of call to its end, good and bad, and leave the store as it was."""
    place = locate(f"{top}/file")
    place.parent.create_dirs()
    place.write_bytes(data)
    place.write_bytes(data, durable=True)
    with closing(place.open_read()) as reader:
        reader.read_into(0, memoryview(bytearray(len(data) // 2)))
        reader.read_into(len(data), memoryview(bytearray(1)))
    place.open_read().close()
    modfs.write_bytes(f"{top}/empty", b"")
    modfs.read_bytes(f"{top}/empty")
    place.read_bytes()
    place.read_bytes(len(data) + 1, 1)
    version = place.stat().version
    aborted = [place.open_write()]
    if has(top, Capability.APPEND):
        with place.open_append() as file:
            file.write(data[:10])
        aborted.append(place.open_append())
    for file in aborted:
        file.write(data)
        file.abort()
    if has(top, Capability.MEMORY_MAP):
        place.open_region()
    next(iter(place.fs.list_dir(place.parent.path)))  # A caller may stop early.
    place.parent.list_tree()
    place.parent.sweep(3600)
    modfs.copy(place.uri, f"{top}/copy")
    modfs.rename(f"{top}/copy", f"{top}/renamed")

    def lose_race(mode: WriteMode, if_version: object = None) -> None:
        with locate(f"{top}/{mode.name}").open_write(mode, if_version=if_version) as file:
            file.write(data)
            modfs.write_bytes(f"{top}/{mode.name}", b"")

    failing: list[Callable[[], object]] = [
        *(locate(f"{top}/missing").open_read, locate(f"{top}/missing").read_bytes),
        *(place.parent.open_read, place.parent.read_bytes, place.parent.delete_dir, place.list_dir),
        lambda: modfs.copy(f"{top}/missing", place.uri),
        lambda: modfs.copy(place.uri, f"{top}/missing/copy"),
        lambda: place.open_write(WriteMode.CREATE).abort(),
        locate(f"{top}/empty").open_region,
        lambda: place.delete_version(version),
        lambda: lose_race(WriteMode.CREATE),
        lambda: lose_race(WriteMode.REPLACE, version or 1),
    ]
    for call in failing:
        with suppress(modfs.Error):
            call()
    modfs.remove(f"{top}/renamed")
    modfs.rmtree(top)


def _assert_bounded(
    gauges: dict[str, _Gauge], work: Callable[[int], object], calm_rounds: int = 1
) -> None:
    """Repeat `work` until nothing has grown for `calm_rounds`, or something is past its bound."""

    def levels() -> dict[str, int]:
        modfs.flush_caches()
        gc.collect()
        return {name: gauge.read() for name, gauge in gauges.items()}

    def risen(since: dict[str, int], field: str) -> dict[str, int]:
        growth = {name: level - since[name] for name, level in levels().items()}
        return {name: by for name, by in growth.items() if by > getattr(gauges[name], field)}

    work(0)
    start, calm = levels(), 0
    for number in count(1):
        before = levels()
        work(number)
        calm = 0 if risen(before, "noise") else calm + 1
        if calm == calm_rounds:
            return
        if leaks := once_settled(lambda: risen(start, "bound")):
            name, growth = leaks.popitem()
            raise AssertionError(f"{number} rounds of work kept {growth:,} {name}")


@pytest.fixture(autouse=True)
def _drop_the_instance(root: str) -> Iterator[None]:
    yield
    reconnect(root)


def test_descriptors_and_threads_come_back(root: str) -> None:
    """Work that is finished, aborted or refused keeps no descriptor and no thread."""
    data = memoryview(big())[: 200 * KIB]

    def work(number: int) -> None:
        _work(f"{root}/{number}", data)
        at_once(1, lambda _: _work(f"{root}/{number}-in-a-thread", data))

    _assert_bounded(_HANDLES, work, calm_rounds=3)


def test_large_transfers_keep_no_descriptor_or_thread(root: str) -> None:
    """A transfer in parts, finished or aborted, keeps no descriptor and no thread."""
    place, data = locate(f"{root}/file"), memoryview(big())[: 17 * MIB]

    def work(number: int) -> None:
        place.write_bytes(data)
        place.read_bytes()
        file = place.open_write()
        file.write(data)
        file.abort()

    _assert_bounded(_HANDLES, work)


def test_closed_filesystem_keeps_nothing(root: str) -> None:
    """An instance that `configure` has replaced gives up its descriptors and its threads."""

    def work(number: int) -> None:
        reconnect(root)
        modfs.write_bytes(f"{root}/file", b"content")
        modfs.read_bytes(f"{root}/file")

    _assert_bounded(_HANDLES, work, calm_rounds=3)


def test_memory_comes_back(root: str) -> None:
    """Once files are closed and deleted, and caches flushed, their bytes are not in memory."""
    content, size = memoryview(big()), 2 * MIB
    tracemalloc.start()
    try:
        _assert_bounded(_MEMORY, lambda n: _work(f"{root}/{n}", content[n : n + size]))
    finally:
        tracemalloc.stop()
