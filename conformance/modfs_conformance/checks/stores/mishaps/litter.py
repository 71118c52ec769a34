"""What writers leave where no listing shows it, and whether `sweep` finds it."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.abi import WriteMode
from modfs.errors import AlreadyExists
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import (
    KIB,
    MIB,
    NEW,
    OLD,
    assert_same,
    big,
    files_below,
    has,
    numbered,
    plant,
    reconnect,
)
from modfs_conformance.checks.stores.mishaps._local_files import files_made, is_temporary
from modfs_conformance.checks.stores.mishaps._settling import once_settled
from modfs_conformance.children import die, elsewhere
from modfs_conformance.declare import needs, patience, probed
from modfs_conformance.probes.interface import Probes

pytestmark = patience(5)

_SIZES = 300 * KIB, 17 * MIB
_AT_ONCE = float("-inf")
_DAY = 24 * 3600


def _abort_writers(root: str) -> None:
    """Write, and end in each way that publishes nothing."""
    place = locate(f"{root}/file")
    for size in _SIZES:
        data = memoryview(big())[:size]
        for start in [place.open_write] + [place.open_append] * has(root, Capability.APPEND):
            file = start()
            file.write(data)
            file.abort()
        if has(root, Capability.EXCLUSIVE_CREATE):
            taken = locate(f"{root}/{size}")
            with suppress(AlreadyExists), taken.open_write(WriteMode.CREATE) as file:
                file.write(data)
                taken.write_bytes(b"")


def _die_writing(root: str, record: Path) -> None:
    modfs.write_bytes(f"{root}/file", OLD)  # Whatever the plugin makes on starting is made now.
    with files_made() as made:
        files = [locate(f"{root}/{name}").open_write() for name in ("file", "new")]
        for file, size in zip(files, _SIZES, strict=True):
            file.write(memoryview(numbered(0, size)))
            file.flush()
    record.write_bytes(pickle.dumps(made))
    die()


def _kill_writers(root: str, scratch: Path) -> tuple[list[Path], list[Path]]:
    """Return the local files that they made, and the temporary ones, which this deletes."""
    with pytest.raises(ChildProcessError):
        elsewhere(_die_writing, root, scratch / "made")
    made: list[Path] = pickle.loads((scratch / "made").read_bytes())
    temporary = [path for path in _holding_data(made) if is_temporary(path, made)]
    for path in temporary:
        path.unlink()
    reconnect(root)  # A plugin may clean up as it starts.
    return made, temporary


def _holding_data(paths: list[Path]) -> list[Path]:
    sizes = {}
    for path in paths:
        with suppress(OSError):
            sizes[path] = path.stat().st_size if path.is_file() else 0
    return [path for path, size in sizes.items() if size >= 64 * KIB]


def test_aborted_writer_leaves_no_local_file(root: str) -> None:
    """A writer that is aborted or refused deletes its staging, wherever on this machine that is."""
    plant(root, "file")
    with files_made() as made:
        _abort_writers(root)
    assert once_settled(lambda: _holding_data(made)) == []


def test_committed_writer_leaves_no_temporary_file(root: str) -> None:
    """Once a file is committed, read and deleted, the temporary directory has no copy of it."""
    plant(root, "file")
    with files_made() as made:
        for size in _SIZES:
            modfs.write_bytes(f"{root}/file", memoryview(big())[:size])
            modfs.read_bytes(f"{root}/file")
        modfs.remove(f"{root}/file")
    modfs.flush_caches()
    temporary = [path for path in made if is_temporary(path, made)]
    assert once_settled(lambda: _holding_data(temporary)) == []


@needs(Capability.CROSS_PROCESS)
def test_sweep_finds_what_a_killed_writer_left(
    root: str, scratch: Path, caveat: Callable[[str], None]
) -> None:
    """After `sweep`, nothing of a killed writer is left, and its directory can be removed."""
    top = f"{root}/directory"
    plant(root, "directory/file")
    made, temporary = _kill_writers(top, scratch)
    if temporary:
        caveat("a killed writer leaves its data in the temporary directory, out of sweep's reach")
    place = locate(top)
    found = sorted(entry.name for entry in place.sweep(_AT_ONCE, dry_run=True))
    assert {"file", "new"}.isdisjoint(found), "staging has the name of the file it was to become"
    assert sorted(entry.name for entry in place.sweep(_AT_ONCE)) == found, "a dry run differs"
    assert place.sweep(_AT_ONCE, dry_run=True) == []
    assert _holding_data(made) == [], "sweep left these local files of a killed writer"
    if has(root, Capability.ATOMIC_REPLACE):
        assert files_below(top) == {"file": OLD}
        modfs.remove(f"{top}/file")
        with suppress(FileNotFoundError):  # A flat store's directory goes with its last file.
            modfs.rmdir(top)
        assert modfs.listdir(root) == []


@pytest.mark.modfs_safety
@pytest.mark.parametrize("size", _SIZES, ids=["small", "large"])
def test_sweep_spares_files_and_live_writers(root: str, size: int) -> None:
    """`sweep` takes no published file, no staging below its age, and none of another directory."""
    files = plant(root, ".hidden", "a.tmp", "below/file")
    data = big()[:size]
    with modfs.open(f"{root}/below/new", "wb") as file:
        file.write(data)
        assert locate(f"{root}/below").sweep(_DAY) == []
        locate(f"{root}/below").sweep(_AT_ONCE, dry_run=True)
        locate(root).sweep(_AT_ONCE)
    assert_same(modfs.read_bytes(f"{root}/below/new"), data)
    modfs.remove(f"{root}/below/new")
    assert files_below(root) == files


@pytest.mark.modfs_safety
@needs(Capability.ATOMIC_REPLACE)
@pytest.mark.parametrize("size", [_SIZES[0], 16 * MIB], ids=["small", "large"])
def test_swept_writer_commits_all_or_nothing(root: str, size: int) -> None:
    """If `sweep` takes the staging of a writer that lives, its commit fails or is whole."""
    modfs.write_bytes(f"{root}/file", expected := OLD)
    data = big()[:size]
    with suppress(modfs.Error):
        with locate(f"{root}/file").open_write() as file:
            file.write(memoryview(data))
            file.flush()
            locate(root).sweep(_AT_ONCE)
        expected = data
    assert_same(modfs.read_bytes(f"{root}/file"), expected)


def _assert_usage_returns(root: str, probes: Probes, work: Callable[[], object]) -> None:
    plant(root, "file")
    before = probes.usage(root)
    modfs.write_bytes(f"{root}/file", memoryview(big())[: 4 * MIB])
    assert probes.usage(root) - before > 2 * MIB, "the usage probe does not see a file of 4 MiB"
    modfs.write_bytes(f"{root}/file", NEW)
    work()
    if once_settled(lambda: probes.usage(root) - before > _SIZES[0] // 2):
        kept = probes.usage(root) - before
        raise AssertionError(f"the back end holds {kept:,} bytes that belong to no file")


@probed("usage")
def test_space_comes_back(root: str, probes: Probes) -> None:
    """Files that are aborted, replaced or deleted take no space in the back end."""

    def work() -> None:
        _abort_writers(root)
        for name in "a", "b", "directory/c":
            modfs.write_bytes(f"{root}/{name}", memoryview(big())[: 2 * MIB], parents=True)
        modfs.rename(f"{root}/a", f"{root}/b")
        modfs.remove(f"{root}/b")
        modfs.rmtree(f"{root}/directory")

    _assert_usage_returns(root, probes, work)


@probed("usage")
@needs(Capability.CROSS_PROCESS | Capability.ATOMIC_REPLACE)
def test_space_of_a_killed_writer_comes_back(root: str, scratch: Path, probes: Probes) -> None:
    """After `sweep`, a killed writer takes no space in the back end."""

    def work() -> None:
        _kill_writers(root, scratch)
        held = probes.usage(root)
        found = locate(root).sweep(_AT_ONCE)
        assert found or held - probes.usage(root) < MIB, "sweep did not list what it deleted"

    _assert_usage_returns(root, probes, work)
