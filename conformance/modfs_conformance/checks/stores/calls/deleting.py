"""Deleting what was named, all of it, and nothing else."""

from __future__ import annotations

import pytest

import modfs
from modfs.errors import DirectoryNotEmpty, NotFound
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, files_below, plant, refused

safety = pytest.mark.modfs_safety


@safety
@pytest.mark.parametrize(
    ("call", "victim"),
    [("rmtree", "step1/a"), ("rmtree", "step1"), ("remove", "step1"), ("rmdir", "step1/")],
    ids=["rmtree-directory", "rmtree-file", "remove", "rmdir"],
)
def test_neighbours_with_a_common_prefix_are_spared(root: str, call: str, victim: str) -> None:
    """Deleting `step1` leaves `step10`, `step1.txt` and every other neighbour untouched."""
    neighbours = plant(root, "step10/a", "step1.txt", "step1-old/a", "step", "STEP1/a", "x/step1/a")
    plant(root, victim)
    getattr(modfs, call)(f"{root}/step1")
    assert files_below(root) == neighbours
    assert not modfs.exists(f"{root}/step1")


@safety
def test_rmtree_takes_everything_below(root: str) -> None:
    """`rmtree` deletes files, hidden files and empty directories, at every depth."""
    below = ["top/.hidden", "top/a/b/c/d/file", "top/a/file", "top/a/empty/", "top/empty/"]
    plant(root, "top/", *below)
    modfs.rmtree(f"{root}/top")
    assert modfs.listdir(root) == []
    assert [name for name in ["top", *below] if modfs.exists(f"{root}/{name}")] == []
    modfs.mkdir(f"{root}/top")
    assert modfs.listdir(f"{root}/top") == []


def test_removed_file_is_gone_for_every_call(root: str) -> None:
    """After `remove`, every call finds the file missing, and its name can be used afresh."""
    plant(root, "file")
    uri = f"{root}/file"
    assert modfs.read_bytes(uri) == b"file"
    assert modfs.exists(uri)
    modfs.remove(uri)
    for call in (modfs.stat, modfs.read_bytes, modfs.open, modfs.remove):
        with refused(NotFound, uri):
            call(uri)
    modfs.write_bytes(uri, NEW)
    assert files_below(root) == {"file": NEW}


@pytest.mark.parametrize("child", [".hidden", "empty/", "deep/down/file"])
def test_rmdir_refuses_a_directory_with_anything_in_it(root: str, child: str) -> None:
    """A hidden file, an empty directory or a distant file each make `rmdir` refuse."""
    plant(root, "dir/", f"dir/{child}")
    with refused(DirectoryNotEmpty, f"{root}/dir"):
        modfs.rmdir(f"{root}/dir")
    assert modfs.exists(f"{root}/dir/{child}")


def test_made_directory_outlasts_its_files(root: str) -> None:
    """A directory that `mkdir` made stays when its last file or directory is deleted."""
    modfs.mkdir(f"{root}/dir")
    for child, delete in (("file", modfs.remove), ("a/", modfs.rmdir), ("a/b", modfs.rmtree)):
        plant(root, f"dir/{child}")
        delete(f"{root}/dir/{child.partition('/')[0]}")
        assert modfs.listdir(f"{root}/dir") == []


def test_name_can_change_its_kind(root: str) -> None:
    """A deleted directory's name can become a file, and a deleted file's a directory."""
    plant(root, "name/file")
    modfs.rmtree(f"{root}/name")
    plant(root, "name")
    assert list(modfs.walk(root)) == [(root, [], ["name"])]
    modfs.remove(f"{root}/name")
    modfs.mkdir(f"{root}/name")
    assert modfs.is_dir(f"{root}/name")


def test_deleting_a_copy_spares_the_original(root: str) -> None:
    """Files with equal content are deleted one by one."""
    files = plant(root, "original")
    modfs.copy(f"{root}/original", f"{root}/copy")
    modfs.remove(f"{root}/copy")
    assert files_below(root) == files


def test_syncing_a_directory_changes_nothing(root: str) -> None:
    """`sync_dir` succeeds after a deletion, and leaves the directory as it is."""
    plant(root, "kept", "removed")
    modfs.remove(f"{root}/removed")
    locate(root).sync_dir()
    assert files_below(root) == {"kept": b"kept"}
