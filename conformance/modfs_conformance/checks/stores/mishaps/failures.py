"""Failures inside the plugin. A call raises or is true, and a fault never looks like absence."""

from __future__ import annotations

import errno
import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import pytest

import modfs
from modfs import Capability
from modfs.abi import WriteMode
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import (
    KIB,
    MIB,
    assert_same,
    big,
    has,
    plant,
    reconnect,
)
from modfs_conformance.checks.stores.mishaps._local_files import files_made, is_temporary
from modfs_conformance.checks.stores.mishaps._trials import (
    NEW,
    OLD,
    TRIALS,
    Bench,
    bench_at,
    trials_for,
)
from modfs_conformance.declare import needs, patience, probed
from modfs_conformance.probes.interface import Probes
from modfs_conformance.probes.system_calls import MOVING_DATA, SYNCING, intercepted, is_file

pytestmark = [pytest.mark.modfs_safety, patience(5)]

_LOOKING = "stat", "is_dir", "listdir", "read_bytes"
_MOMENT = 0.3
_MOST_SYSTEM_CALLS = 25


@pytest.fixture
def bench(root: str) -> Iterator[Bench]:
    with bench_at(root) as bench:
        yield bench


@contextmanager
def _limited(kind: int, limit: int) -> Iterator[None]:
    before = resource.getrlimit(kind)
    # Or a module that is imported meanwhile is cached cut short, and can never be imported again.
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(kind, (limit, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(kind, before)


@contextmanager
def _descriptors_left(count: int) -> Iterator[None]:
    free = [os.open(os.devnull, os.O_RDONLY) for _ in range(count + 1)]  # The lowest ones.
    for descriptor in free:
        os.close(descriptor)
    with _limited(resource.RLIMIT_NOFILE, max(free)):
        yield


def test_running_out_of_descriptors_is_an_error(root: str, bench: Bench) -> None:
    """With one descriptor to spare, or none, a call raises or is true, and misses nothing."""
    for name in trials_for(root):
        # The plugin's imports come first, or one that failed could spoil the checks that follow.
        bench.run([name], nullcontext(), 0)
        for count in 0, 1:
            bench.run([name], _descriptors_left(count), _MOMENT)


def test_connecting_without_descriptors_is_an_error(
    root: str, bench: Bench, caveat: Callable[[str], None]
) -> None:
    """A plugin that cannot connect for want of descriptors does not say that files are missing."""
    plant(root, "file")
    reconnect(root)
    if not (has(root, Capability.CROSS_PROCESS) or modfs.exists(f"{root}/file")):
        caveat("its files belong to one instance, and are lost when an option is changed")
        return
    for count in range(3):
        bench.run(_LOOKING, _descriptors_left(count), _MOMENT, cold=True)


def test_full_disk_is_an_error(root: str, bench: Bench) -> None:
    """When the local disk takes only part of a file, the write raises and the old content stays."""
    for name in trials_for(root):
        if any(TRIALS[name].changes.values()):
            # Room for half of what is written, and for all but its last bytes.
            size = max(len(data or b"") for data in TRIALS[name].changes.values())
            for room in size // 2 + 1, size - 10:
                bench.run([name], _limited(resource.RLIMIT_FSIZE, room), _MOMENT)


def test_failed_system_call_is_an_error(root: str, bench: Bench) -> None:
    """Whichever of a plugin's calls on local files fails, its own call raises or is true."""

    def failing(at: int, calls: list[object]) -> AbstractContextManager[None]:
        def count(subject: object) -> None:
            if not isinstance(subject, int) or (subject > 2 and is_file(subject)):
                calls.append(subject)
                if len(calls) == at:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))

        return intercepted(MOVING_DATA, count)

    for name in trials_for(root):
        for at in range(1, _MOST_SYSTEM_CALLS + 1):
            calls: list[object] = []
            bench.run([name], failing(at, calls), 10)
            if len(calls) < at:
                break


@pytest.mark.parametrize("call", ["write", pytest.param("append", marks=needs(Capability.APPEND))])
def test_failed_sync_is_an_error(root: str, call: str) -> None:
    """If the disk refuses to sync a file, a durable write does not report success."""
    place = locate(f"{root}/file")
    refusals: list[int] = []

    def refuse(descriptor: int) -> None:
        if is_file(descriptor) and len(refusals) < 3:
            refusals.append(descriptor)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with bench_at(root), suppress(modfs.Error), intercepted(SYNCING, refuse):
        with (place.open_write if call == "write" else place.open_append)(durable=True) as file:
            file.write(memoryview(NEW))
        assert not refusals, "fsync failed, so the bytes may be lost, and the commit succeeded"


@probed("outage")
@pytest.mark.parametrize("connection", ["open", "new"])
def test_outage_is_an_error(root: str, bench: Bench, probes: Probes, connection: str) -> None:
    """While the back end is down, a call raises or waits and is true, and finds nothing missing."""

    @contextmanager
    def outage() -> Iterator[None]:  # So that the probe starts only when the files are there.
        with probes.outage(root):
            yield

    if connection == "open":
        bench.run(trials_for(root), outage(), 2 * _MOMENT)
    else:
        bench.run(_LOOKING, outage(), _MOMENT, cold=True)


def _delete_directory(top: str, made: list[Path]) -> None:
    modfs.rmtree(top)


def _remake_directory(top: str, made: list[Path]) -> None:
    modfs.rmtree(top)
    modfs.makedirs(top)


def _make_directory_a_file(top: str, made: list[Path]) -> None:
    modfs.rmtree(top)
    modfs.write_bytes(top, b"")


def _make_file_a_directory(top: str, made: list[Path]) -> None:
    modfs.write_bytes(f"{top}/file/inner", b"", parents=True)


def _move_directory(top: str, made: list[Path]) -> None:
    modfs.move(top, f"{top}-moved")


def _sweep(top: str, made: list[Path]) -> None:
    locate(top).sweep(float("-inf"))


def _clean_temporary_directory(top: str, made: list[Path]) -> None:
    for path in made:
        if path.is_file() and is_temporary(path, made):
            path.unlink()


_REMOVALS: dict[str, Callable[[str, list[Path]], None]] = {
    function.__name__[1:].replace("_", "-"): function
    for function in (
        _delete_directory,
        _remake_directory,
        _make_directory_a_file,
        _make_file_a_directory,
        _move_directory,
        _sweep,
        _clean_temporary_directory,
    )
}


@pytest.mark.parametrize("removal", _REMOVALS)
def test_commit_raises_or_is_true(root: str, removal: str) -> None:
    """Whatever is pulled away from under a writer, a commit that returns has published it all."""
    modes = [WriteMode.REPLACE] + [WriteMode.CREATE] * has(root, Capability.EXCLUSIVE_CREATE)
    # The sizes before and after the removal: staging may start late, or be opened again.
    writes = [(mode, *sizes) for mode in modes for sizes in [(200 * KIB, 0), (200 * KIB, 9)]]
    if removal in ("delete-directory", "sweep", "clean-temporary-directory"):
        writes.append((WriteMode.REPLACE, 17 * MIB, MIB))
    for number, (mode, first, rest) in enumerate(writes):
        top, data = f"{root}/{number}", big()[: first + rest]
        modfs.write_bytes(f"{top}/other", b"", parents=True)
        try:
            with files_made() as made, locate(f"{top}/file").open_write(mode) as file:
                file.write(memoryview(data)[:first])
                with suppress(modfs.Error):  # A store may refuse, while a file is being written.
                    _REMOVALS[removal](top, list(made))
                if rest:
                    file.write(memoryview(data)[first:])
        except modfs.Error:
            continue
        # A writer that holds its directory open follows it, as if it had committed first.
        places = [f"{top}/file"] + [f"{top}-moved/file"] * (removal == "move-directory")
        uri = next(filter(modfs.exists, places), None)
        assert uri, "the commit succeeded, and there is no file"
        assert_same(modfs.read_bytes(uri), data, "the file that was committed")


@pytest.mark.parametrize("change", ["removed", "emptied"])
def test_reader_of_a_lost_file_invents_nothing(root: str, change: str) -> None:
    """A reader whose file is gone gives its bytes or raises, and never zeros or a false end."""
    uri, buffer = f"{root}/file", bytearray(len(OLD))
    modfs.write_bytes(uri, OLD)
    with closing(locate(uri).open_read()) as file:
        modfs.remove(uri) if change == "removed" else modfs.write_bytes(uri, b"")
        modfs.write_bytes(f"{root}/other", NEW)  # It may be given the space that was freed.
        with suppress(modfs.Error):
            count = file.read_into(0, memoryview(buffer))
            is_pinned = has(root, Capability.PINNED_READ)
            assert_same(buffer[:count], OLD if is_pinned else OLD[:count], "what the reader gave")
