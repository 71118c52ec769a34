"""What a durable call syncs, and in which order."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest

import modfs
from modfs import Capability
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, files_below, plant
from modfs_conformance.checks.stores.disks._disk import failing, inode, link, with_links
from modfs_conformance.declare import needs, probed
from modfs_conformance.probes.system_calls import SYNCING, intercepted

pytestmark = probed("local_path")

_RENAME = 0, 0
_LONGEST_TICK = 0.011
_Log = list[tuple[int, int]]

safety = pytest.mark.modfs_safety


@contextmanager
def _recorded() -> Iterator[_Log]:
    """Yield a list that gains each inode that is synced, and `_RENAME` for each rename."""
    log: _Log = []
    with (
        intercepted(SYNCING, lambda descriptor: log.append(inode(descriptor))),
        intercepted(["os.rename", "os.replace"], lambda _: log.append(_RENAME)),
    ):
        yield log


def _unsynced(log: _Log, *paths: Path) -> list[str]:
    return [str(path) for path in paths if inode(path) not in log]


def _way_to(directory: Path) -> list[Path]:
    """Return a directory and those above it, as far as its mount goes and they may be read."""
    way = [directory]
    while way[-1] != way[-1].parent and inode(way[-1].parent)[0] == inode(directory)[0]:
        way.append(way[-1].parent)
    return [path for path in way if os.access(path, os.R_OK)]


def _write(directory: str) -> None:
    modfs.write_bytes(f"{directory}/file", NEW, durable=True)


def _append(directory: str) -> None:
    with modfs.open(f"{directory}/file", "ab", durable=True) as file:
        file.write(NEW)


def _copy(directory: str) -> None:
    modfs.write_bytes(f"{directory}/source", NEW)
    modfs.copy(f"{directory}/source", f"{directory}/file", durable=True)


def _rename(directory: str) -> None:
    modfs.write_bytes(f"{directory}/source", NEW)
    modfs.rename(f"{directory}/source", f"{directory}/file", durable=True)


_CALLS = [_write, _copy, _rename, pytest.param(_append, marks=needs(Capability.APPEND))]
each_call = pytest.mark.parametrize("call", _CALLS, ids=lambda call: call.__name__[1:])


@safety
@each_call
def test_whole_way_is_synced(root: str, disk: Path, call: Callable[[str], None]) -> None:
    """A durable call syncs its file and each directory up to the top, whoever made them."""
    (disk / "a/b").mkdir(parents=True)
    modfs.flush_caches()
    with _recorded() as log:
        call(f"{root}/a/b")
    assert _unsynced(log, disk / "a/b/file", *_way_to(disk.resolve() / "a/b")) == []


@safety
@pytest.mark.parametrize("made", ["", "a", "a/b", "a/b/c"])
def test_durable_directory_is_synced_whoever_made_it(root: str, disk: Path, made: str) -> None:
    """A durable `create_dirs` syncs the name of each directory, whether it made it or not."""
    (disk / "top" / made).mkdir(parents=True)
    with _recorded() as log:
        locate(f"{root}/top/a/b/c").create_dirs(durable=True)
    assert _unsynced(log, disk, disk / "top", disk / "top/a", disk / "top/a/b") == []


@safety
def test_content_is_synced_before_its_name(root: str, disk: Path) -> None:
    """A durable write syncs the file, then renames it, and then syncs the directory."""
    with _recorded() as log:
        _write(root)
    cut = log.index(_RENAME)
    assert _unsynced(log[:cut], disk / "file") + _unsynced(log[cut:], disk) == []


def test_sync_of_an_unfinished_file_reaches_the_disk(root: str, disk: Path) -> None:
    """In mode w, `sync` makes what was written durable, though it publishes nothing."""
    with modfs.open(f"{root}/file", "wb") as file, _recorded() as log:
        file.write(NEW)
        file.sync()
    assert _unsynced(log, disk / "file") == []


@safety
@with_links
@pytest.mark.parametrize(
    "way",
    ["links/deep/relative", "links/deep/absolute", "real/a/b/.", "real/a/b/c/..", "real//a//b"],
)
def test_way_is_synced_however_it_is_spelt(root: str, disk: Path, way: str) -> None:
    """Through a link or a detour, a durable write syncs the directories that really hold it."""
    (disk / "real/a/b/c").mkdir(parents=True)
    (disk / "links/deep").mkdir(parents=True)
    link(disk / "links/deep/relative", "../../real/a/b")
    link(disk / "links/deep/absolute", disk / "real/a/b")
    with _recorded() as log:
        _write(f"{root}/{way}")
    holders = [disk, disk / "real", disk / "real/a", disk / "real/a/b"]
    if way.startswith("links"):
        holders += [disk / "links", disk / "links/deep"]
    assert _unsynced(log, *holders) == []


@pytest.mark.parametrize("maker", ["modfs", "another"])
def test_durable_names_are_not_synced_again(root: str, disk: Path, maker: str) -> None:
    """A repeated durable write syncs its own directory, and none of those above it."""
    if maker == "another":
        (disk / "a/b/c").mkdir(parents=True)
    locate(f"{root}/a/b/c").create_dirs(durable=True)
    for _ in range(2):
        with _recorded() as log:
            _write(f"{root}/a/b/c")
        assert _unsynced(log, disk / "a/b", disk / "a") == [str(disk / "a/b"), str(disk / "a")]


@safety
@pytest.mark.parametrize("change", ["remade", "moved-back", "forgotten"])
def test_new_name_is_not_taken_for_a_durable_one(root: str, disk: Path, change: str) -> None:
    """A directory's name is synced again once it is made anew, or the caches are flushed."""
    (disk / "a/b").mkdir(parents=True)
    _write(f"{root}/a/b")
    time.sleep(_LONGEST_TICK)
    if change == "forgotten":
        modfs.flush_caches()
    else:
        (disk / "a/b").rename(disk / "old")
        (disk / "a/b").mkdir() if change == "remade" else (disk / "old").rename(disk / "a/b")
    with _recorded() as log:
        _write(f"{root}/a/b")
    assert _unsynced(log, disk / "a") == []


def test_unreadable_directory_is_left_out(root: str, disk: Path) -> None:
    """A durable call passes over a directory that it may not read, and over no other failure."""

    def write(name: str, number: int) -> None:
        (disk / name / "below").mkdir(parents=True)
        with failing(["os.open"], number, lambda path: path == str(disk / name)):
            _write(f"{root}/{name}/below")

    write("secret", errno.EACCES)
    with pytest.raises(modfs.Error):
        write("broken", errno.EIO)


@safety
@each_call
def test_failed_sync_of_a_directory_is_an_error(
    root: str, disk: Path, call: Callable[[str], None]
) -> None:
    """A durable call does not report success if the disk fails to sync its directory."""
    with (
        failing(SYNCING, errno.EIO, lambda it: inode(it) == inode(disk)),
        pytest.raises(modfs.Error),
    ):
        call(root)


@safety
@needs(Capability.ATOMIC_RENAME)
@with_links
@pytest.mark.parametrize("ending", ["", "/"], ids=["plain", "slash"])
def test_moved_tree_is_synced_in_order(root: str, disk: Path, ending: str) -> None:
    """A durable move syncs all of the tree, then the new name, and then the old one's end."""
    plant(root, "from/tree/file", "from/tree/sub/file", "from/tree/empty/", "to/deep/")
    link(disk / "from/tree/link", "nothing")
    with _recorded() as log:
        modfs.move(f"{root}/from/tree{ending}", f"{root}/to/deep/tree{ending}", durable=True)
    tree, cut = disk / "to/deep/tree", log.index(_RENAME)
    inside = [path for path in tree.rglob("*") if not path.is_symlink()]
    assert _unsynced(log[:cut], tree, *inside) == []
    assert log[-1] == inode(disk / "from")
    assert _unsynced(log[cut:], disk / "to", disk / "to/deep") == []


@safety
@needs(Capability.ATOMIC_RENAME)
def test_tree_that_cannot_be_synced_is_not_moved(root: str, disk: Path) -> None:
    """If a file of a tree cannot be synced, a durable move raises and the tree stays."""
    files = plant(root, "tree/sub/file")
    bad = inode(disk / "tree/sub/file")
    with (
        failing(SYNCING, errno.EIO, lambda descriptor: inode(descriptor) == bad),
        pytest.raises(modfs.Error),
    ):
        modfs.move(f"{root}/tree", f"{root}/moved", durable=True)
    assert files_below(root) == files


@needs(Capability.ATOMIC_RENAME)
def test_unreadable_file_of_a_moved_tree_is_synced_somehow(root: str, disk: Path) -> None:
    """If a file may not be opened, a durable move of its tree syncs the whole system or raises."""
    plant(root, "tree/secret")
    with (
        failing(["os.open"], errno.EACCES, lambda path: str(path).endswith("secret")),
        mock.patch("os.sync") as sync,
        suppress(modfs.Error),
    ):
        modfs.move(f"{root}/tree", f"{root}/moved", durable=True)
        assert sync.called, "the move succeeded, and a file of the tree was never synced"
