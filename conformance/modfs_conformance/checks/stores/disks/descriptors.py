"""Descriptors: each is closed once, by its owner, whatever its number."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.abi import WriteMode
from modfs.errors import AlreadyExists
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, OLD, assert_same, big, clone, evict
from modfs_conformance.checks.stores.disks._disk import SPILLED, inode
from modfs_conformance.children import Child
from modfs_conformance.declare import needs, probed

pytestmark = [probed("local_path"), needs(Capability.FORK_SAFE)]


def _write(root: str) -> None:
    modfs.write_bytes(f"{root}/file", NEW, durable=True)
    with modfs.open(f"{root}/file", "rb") as file:
        assert file.read() == NEW


def _copy(root: str) -> None:
    modfs.copy(f"{root}/old", f"{root}/file")


def _abort(root: str) -> None:
    modfs.open(f"{root}/file", "wb").abort()


def _lose_a_race(root: str) -> None:
    with suppress(AlreadyExists), locate(f"{root}/file").open_write(WriteMode.CREATE):
        modfs.write_bytes(f"{root}/file", NEW)


def _replace_version(root: str) -> None:
    place = locate(f"{root}/old")
    place.open_write(if_version=place.stat().version).commit()
    place.delete_version(place.stat().version)


def _append(root: str) -> None:
    with modfs.open(f"{root}/old", "ab") as file:
        file.write(NEW)
    assert modfs.read_bytes(f"{root}/old") == OLD + NEW


def _append_much(root: str) -> None:
    data = big()[: 2 * SPILLED]
    for ending in "abort", "commit":
        file = locate(f"{root}/file").open_append()
        file.write(memoryview(data)[:SPILLED])
        file.write(memoryview(data)[SPILLED:])
        getattr(file, ending)()
    assert_same(modfs.read_bytes(f"{root}/file"), data)


def _read_directly(root: str) -> None:
    lowest = os.open(os.devnull, os.O_RDONLY)
    with closing(locate(f"{root}/old").open_read()) as file:
        os.close(lowest)  # That number is for the direct reader.
        direct = file.open_direct(0, len(OLD))
    if direct is not None:
        direct.close()


def _clone(root: str) -> None:
    clone(f"{root}/old", f"{root}/file")


_WORK = [
    *(_write, _copy, _abort, _read_directly),
    pytest.param(_clone, marks=needs(Capability.CLONE)),
    pytest.param(_lose_a_race, marks=needs(Capability.EXCLUSIVE_CREATE)),
    pytest.param(_replace_version, marks=needs(Capability.CONDITIONAL_WRITE)),
    pytest.param(_append, marks=needs(Capability.APPEND)),
    pytest.param(_append_much, marks=needs(Capability.APPEND)),
]


def _open_files() -> dict[int, tuple[int, int]]:
    files = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            files[descriptor] = inode(descriptor)
    return files


def _is_null(descriptor: int) -> bool:
    return _open_files().get(descriptor) == inode(Path(os.devnull))


@pytest.mark.parametrize("work", _WORK, ids=lambda work: work.__name__[1:].replace("_", "-"))
def test_descriptors_are_left_as_they_were(
    root: str, disk: Path, work: Callable[[str], None]
) -> None:
    """A call closes each descriptor that it opened and no other, even if it was given number 0."""

    def as_a_daemon() -> None:
        modfs.write_bytes(f"{root}/old", OLD)
        evict(disk / "old")
        os.close(0)
        before = _open_files()
        work(root)
        assert _open_files() == before
        # Numbers that the plugin has given back are no longer its own, even in a forked child.
        reused = [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
        if not (pid := os.fork()):
            os._exit(not all(_is_null(descriptor) for descriptor in reused))
        assert os.waitpid(pid, 0)[1] == 0, "a forked child lost descriptors that were its parent's"

    with Child(as_a_daemon, fork=True) as child:
        child.result()
