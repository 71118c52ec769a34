"""A rival that deletes a file between any two system calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import modfs
from modfs import Capability
from modfs.errors import Changed
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, OLD
from modfs_conformance.declare import needs, probed
from modfs_conformance.probes.system_calls import LOOKING, MOVING_DATA, intercepted

pytestmark = probed("local_path")


def _each_moment(rival: Callable[[], object]) -> Iterator[AbstractContextManager[None]]:
    """Yield blocks in which `rival` runs before the first system call, the second, and so on."""
    moment = made = 0

    def count(subject: object) -> None:
        nonlocal made
        made += 1
        if made == moment:
            rival()

    while made >= moment:
        moment, made = moment + 1, 0
        yield intercepted((*MOVING_DATA, *LOOKING, "os.access"), count)


def test_write_does_not_mind_that_the_old_file_goes(root: str, disk: Path) -> None:
    """A write succeeds whenever in its course the file that it replaces is deleted."""
    for moment in _each_moment(lambda: (disk / "file").unlink()):
        (disk / "file").write_bytes(OLD)
        with moment:
            modfs.write_bytes(f"{root}/file", NEW)
        assert modfs.read_bytes(f"{root}/file") == NEW


@needs(Capability.CONDITIONAL_WRITE)
def test_conditional_write_finds_a_deleted_file_changed(root: str, disk: Path) -> None:
    """Whenever in its course the file is deleted, a conditional write fails only with Changed."""
    place = locate(f"{root}/file")
    for moment in _each_moment(lambda: (disk / "file").unlink()):
        place.write_bytes(OLD)
        version = place.stat().version
        with suppress(Changed):
            with moment, place.open_write(if_version=version) as file:
                file.write(memoryview(NEW))
            assert place.read_bytes() == NEW


def test_staging_may_go_at_any_moment(root: str, disk: Path) -> None:
    """Neither `sweep` nor `abort` fails because another sweep took the staging first."""

    def rival() -> None:
        for path in disk.iterdir():
            path.unlink()

    for moment in _each_moment(rival):
        file = locate(f"{root}/file").open_write()
        with moment:
            swept = locate(root).sweep(float("-inf"))
            file.abort()
        assert not any(entry.is_dir for entry in swept)
        assert list(disk.iterdir()) == []
