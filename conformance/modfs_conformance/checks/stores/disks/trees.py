"""Deleting trees that are very deep, or that change meanwhile."""

from __future__ import annotations

import errno
import os
import resource
import string
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

import modfs
from modfs.errors import InvalidArgument, PermissionDenied
from modfs_conformance.checks.stores._content import files_below, plant, refused
from modfs_conformance.checks.stores.disks._disk import failing, link, with_links
from modfs_conformance.declare import probed
from modfs_conformance.probes.system_calls import intercepted

pytestmark = probed("local_path")

_SPARE_DESCRIPTORS = 64


def _dig(top: Path, name: str, depth: int) -> None:
    """Make directories one inside the other, with a file in each, however long the path gets."""
    here = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.close(os.open("file", os.O_WRONLY | os.O_CREAT, dir_fd=here))
        os.mkdir(name, dir_fd=here)
        above, here = here, os.open(name, os.O_RDONLY, dir_fd=here)
        os.close(above)
    os.close(here)


def _descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/dev/fd")]


@contextmanager
def _few_descriptors() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(max(_descriptors()) + _SPARE_DESCRIPTORS, before[0])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_rmtree_takes_a_tree_of_any_depth(root: str, disk: Path) -> None:
    """`rmtree` deletes a tree that is too deep for a path, or for a descriptor on each level."""
    plant(root, "top/")
    _dig(disk / "top", "d" * 40, 130)
    _dig(disk / "top", "e", 40)
    with refused(InvalidArgument):
        modfs.stat(f"{root}/top" + f"/{'d' * 40}" * 130)
    with _few_descriptors():
        modfs.rmtree(f"{root}/top")
    assert modfs.listdir(root) == []


def test_path_that_is_too_long_is_refused(root: str) -> None:
    """`makedirs` of a path or a name that is longer than the system allows is InvalidArgument."""
    for path in "d" * 300, "/".join(["d" * 100] * 50):
        with refused(InvalidArgument):
            modfs.makedirs(f"{root}/{path}")


def test_unreadable_directory_is_reported(root: str) -> None:
    """A directory that may not be read makes `rmtree` PermissionDenied, once the rest is gone."""
    files = plant(root, "top/secret/file")
    plant(root, "top/a", "top/z", "top/other/file")
    calls = "os.open", "os.scandir", "os.listdir"
    with (
        failing(calls, errno.EACCES, lambda path: str(path).endswith("secret")),
        refused(PermissionDenied),
    ):
        modfs.rmtree(f"{root}/top")
    assert files_below(root) == files


@pytest.mark.modfs_safety
def test_only_a_final_slash_is_trimmed(root: str, disk: Path) -> None:
    """Whatever a directory's name ends with, it is made, moved and deleted under that name."""
    for last in string.ascii_letters + string.digits + "-_~":
        modfs.makedirs(f"{root}/a{last}/")
        modfs.move(f"{root}/a{last}/", f"{root}/b{last}/", durable=False)
        assert os.listdir(disk) == [f"b{last}"]
        modfs.rmtree(f"{root}/b{last}/")
        assert os.listdir(disk) == []


@pytest.mark.modfs_safety
@with_links
def test_rmtree_enters_no_link_that_is_swapped_in(root: str, disk: Path) -> None:
    """A directory that becomes a link while `rmtree` is at work is not entered either."""
    plant(root, "top/swapped/", "outside/file")
    link(disk / "link", disk / "outside")

    def swap(subject: object) -> None:
        if str(subject).endswith("swapped") and (disk / "link").is_symlink():
            (disk / "top/swapped").rmdir()
            (disk / "link").rename(disk / "top/swapped")

    with intercepted(["os.open"], swap):
        _try_rmtree(f"{root}/top")
    assert modfs.listdir(f"{root}/outside") == ["file"]


@pytest.mark.modfs_safety
def test_rmtree_does_not_follow_a_directory_out(root: str, disk: Path) -> None:
    """If a part of a deep tree is moved away meanwhile, `rmtree` spares its new neighbours."""
    neighbours = {f"{number}.txt" for number in range(20)}
    plant(root, *(f"{place}/{name}" for place in ("top", "outside") for name in neighbours))
    plant(root, "top/" + "d/" * 40 + "last")

    def move(subject: object) -> None:
        if str(subject).endswith("last") and (disk / "top/d").exists():
            (disk / "top/d").rename(disk / "outside/d")

    held = len(_descriptors())
    with intercepted(["os.unlink"], move):
        _try_rmtree(f"{root}/top")
    assert set(files_below(f"{root}/outside")) >= neighbours
    assert len(_descriptors()) <= held, "rmtree kept descriptors"


def _try_rmtree(uri: str) -> None:
    try:
        modfs.rmtree(uri)
    except modfs.Error:
        return
    assert not modfs.exists(uri), "rmtree succeeded, and the tree is still there"
