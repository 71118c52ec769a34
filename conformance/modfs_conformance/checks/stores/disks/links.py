"""Symbolic links: reads follow them, and deletions and walks do not."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.errors import AlreadyExists, Changed, IsADirectory, NotFound
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, OLD, files_below, has, plant, refused
from modfs_conformance.checks.stores.disks._disk import link, with_links
from modfs_conformance.declare import needs, probed

pytestmark = probed("local_path")

_TARGETS = {"outside/file": b"outside/file", "outside/dir/inner": b"outside/dir/inner"}
_LINKS = {"to-file": "file", "to-dir": "dir", "to-nothing": "nothing"}


def _plant(root: str, disk: Path) -> str:
    """Make a directory with a link of each kind, and return it."""
    plant(root, *_TARGETS, "top/")
    for name, target in _LINKS.items():
        link(disk / "top" / name, f"../outside/{target}")
    return f"{root}/top"


def _assert_targets_stay(root: str) -> None:
    seen = files_below(f"{root}/outside")
    assert {f"outside/{name}": data for name, data in seen.items()} == _TARGETS


@pytest.mark.parametrize("method", ["list_dir", "list_tree"])
@with_links
def test_listing_marks_links_and_enters_none(root: str, disk: Path, method: str) -> None:
    """A link is listed as one, with the kind of its target, and nothing is listed below it."""
    entries = getattr(locate(_plant(root, disk)), method)()
    assert sorted(entry[:3] for entry in entries) == [
        ("to-dir", True, True),
        ("to-file", False, True),
        ("to-nothing", False, True),
    ]


@with_links
def test_reads_follow_links(root: str, disk: Path) -> None:
    """Through a link, `stat` and a read find its target, and `..` leads to the target's parent."""
    top = _plant(root, disk)
    assert modfs.stat(f"{top}/to-file") == modfs.stat(f"{root}/outside/file")
    assert modfs.read_bytes(f"{top}/to-dir/inner") == b"outside/dir/inner"
    assert modfs.read_bytes(f"{top}/to-dir/../file") == b"outside/file"
    with refused(NotFound):
        modfs.stat(f"{top}/to-nothing")


@pytest.mark.parametrize("mode", ["wb", pytest.param("ab", marks=needs(Capability.APPEND))])
@pytest.mark.parametrize("name", ["to-file", "to-nothing"])
@with_links
def test_write_to_a_link_is_published_as_any_other(
    root: str, disk: Path, name: str, mode: str
) -> None:
    """A write to a link's name changes nothing if it is aborted, and is read back if it is not."""
    uri = f"{_plant(root, disk)}/{name}"
    with suppress(KeyError), modfs.open(uri, mode) as file:
        file.write(OLD * 10_000)
        raise KeyError
    _assert_targets_stay(root)
    with modfs.open(uri, mode) as file:
        file.write(NEW)
    kept = b"outside/file" if (name, mode) == ("to-file", "ab") else b""
    assert modfs.read_bytes(uri) == kept + NEW


@with_links
def test_link_has_the_outcomes_of_its_target(root: str, disk: Path) -> None:
    """A link to a directory cannot be written and will do for `makedirs`; one to a file exists."""
    top = _plant(root, disk)
    with refused(IsADirectory):
        modfs.write_bytes(f"{top}/to-dir", NEW)
    if has(root, Capability.EXCLUSIVE_CREATE):
        with refused(AlreadyExists):
            modfs.open(f"{top}/to-file", "xb").close()
    modfs.makedirs(f"{top}/to-dir")
    with pytest.raises(modfs.Error):
        modfs.makedirs(f"{top}/to-nothing")
    _assert_targets_stay(root)


@pytest.mark.modfs_safety
@pytest.mark.parametrize("call", ["remove", "rmtree"])
@with_links
def test_deleting_a_link_spares_its_target(root: str, disk: Path, call: str) -> None:
    """`remove` and `rmtree` of a link delete the link alone."""
    top = _plant(root, disk)
    for name in _LINKS:
        getattr(modfs, call)(f"{top}/{name}")
    assert modfs.listdir(top) == []
    _assert_targets_stay(root)


@pytest.mark.modfs_safety
@pytest.mark.parametrize("victim", ["top", "top/to-dir/"])
@with_links
def test_rmtree_enters_no_link(root: str, disk: Path, victim: str) -> None:
    """`rmtree` spares what a link leads to, whether it is in the tree or ends in a slash."""
    _plant(root, disk)
    modfs.rmtree(f"{root}/{victim}")
    assert not os.path.lexists(disk / victim)
    _assert_targets_stay(root)


@with_links
def test_renamed_link_still_gives_its_content(root: str, disk: Path) -> None:
    """The source of a rename is a read, so a relative link does not dangle in its new place."""
    top = _plant(root, disk)
    modfs.rename(f"{top}/to-file", f"{root}/renamed")
    assert modfs.read_bytes(f"{root}/renamed") == b"outside/file"
    assert modfs.listdir(top) == ["to-dir", "to-nothing"]
    _assert_targets_stay(root)


@pytest.mark.parametrize("ending", ["", "/"], ids=["plain", "slash"])
@with_links
def test_moved_link_to_a_directory_never_dangles(root: str, disk: Path, ending: str) -> None:
    """A move of a link to a directory is refused, or the new name has the directory's files."""
    top = _plant(root, disk)
    try:
        modfs.move(f"{top}/to-dir{ending}", f"{root}/moved")
    except modfs.Error:
        assert modfs.listdir(f"{top}/to-dir") == ["inner"]
    else:
        assert modfs.listdir(f"{root}/moved") == ["inner"]


@needs(Capability.CONDITIONAL_WRITE)
@pytest.mark.modfs_safety
@with_links
def test_condition_takes_the_link_and_not_its_target(root: str, disk: Path) -> None:
    """A conditional change replaces or deletes a link to that version, and its target stays."""
    top = _plant(root, disk)
    link(disk / "top/second", "../outside/file")
    (disk / "outside/file").chmod(0o444)
    version = modfs.stat(f"{root}/outside/file").version
    with locate(f"{top}/to-file").open_write(if_version=version) as file:
        file.write(memoryview(NEW))
    locate(f"{top}/second").delete_version(version)
    assert (disk / "top/to-file").read_bytes() == NEW
    assert modfs.listdir(top) == sorted(_LINKS)
    _assert_targets_stay(root)


@needs(Capability.CONDITIONAL_WRITE)
@with_links
def test_link_to_nothing_matches_no_version(root: str, disk: Path) -> None:
    """A conditional write or delete of a link to nothing is Changed, and the link stays."""
    place = locate(f"{_plant(root, disk)}/to-nothing")
    version = modfs.stat(f"{root}/outside/file").version
    with refused(Changed):
        place.delete_version(version)
    with refused(Changed), place.open_write(if_version=version):
        pass
    assert (disk / "top/to-nothing").is_symlink()
