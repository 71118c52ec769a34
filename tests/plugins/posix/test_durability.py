"""What a durable call syncs. A name survives a power loss once its directory has been synced."""

import errno
import os
import shutil

import pytest

import modfs
from modfs import errors
from modfs.files.location import locate


@pytest.fixture
def synced(tmp_path, monkeypatch):
    """The inodes that are synced from here on, in order."""
    modfs.makedirs(tmp_path, durable=True)
    log = []
    monkeypatch.setattr(os, "fsync", lambda fd: log.append(os.fstat(fd).st_ino))
    return log


def inodes(*paths):
    return [path.stat().st_ino for path in paths]


def append(uri):
    with modfs.open(uri, "ab", durable=True) as file:
        file.write(b"x")


def rename_onto(uri):
    modfs.write_bytes(f"{uri}.old", b"x")
    modfs.rename(f"{uri}.old", uri, durable=True)


DURABLE = {
    "makedirs": lambda uri: modfs.makedirs(uri, durable=True),
    "makedirs-there": lambda uri: (modfs.makedirs(uri), modfs.makedirs(uri, durable=True)),
    "bridged-makedirs": lambda uri: modfs.makedirs(f"fsspec+file://{uri}", durable=True),
    "write": lambda uri: modfs.write_bytes(uri, b"x", durable=True),
    "append": append,
    "rename": rename_onto,
    "save": lambda uri: modfs.checkpoint.Manager(uri).save(1, {"v": 1}),
}


@pytest.mark.parametrize("call", DURABLE)
def test_directories_that_the_user_made_are_synced_too(tmp_path, synced, call):
    (tmp_path / "a/b").mkdir(parents=True)
    DURABLE[call](f"{tmp_path}/a/b/new")
    assert set(inodes(tmp_path, tmp_path / "a", tmp_path / "a/b")) <= set(synced)


def test_both_a_link_and_the_way_to_its_target_are_synced(tmp_path, synced):
    for name in "real/a/b", "links":
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "links/link").symlink_to("../real/a/b")
    modfs.makedirs(tmp_path / "links/link/new", durable=True)
    holders = "", "links", "real", "real/a", "real/a/b"
    assert set(inodes(*(tmp_path / name for name in holders))) <= set(synced)


def test_a_path_that_is_durable_is_not_synced_again(tmp_path, synced):
    run = tmp_path / "a/b/run"
    modfs.makedirs(run / "1", durable=True)
    synced.clear()
    modfs.makedirs(run / "2", durable=True)
    modfs.makedirs(run / "2", durable=True)
    assert synced == inodes(run)


def test_a_path_that_was_made_anew_is_synced_again(tmp_path, synced):
    modfs.makedirs(tmp_path / "a/b", durable=True)
    before = (tmp_path / "a").stat().st_ctime_ns
    while (tmp_path / "a").stat().st_ctime_ns == before:  # Until the kernel's clock has ticked.
        shutil.rmtree(tmp_path / "a")
        (tmp_path / "a/b").mkdir(parents=True)
    synced.clear()
    modfs.makedirs(tmp_path / "a/b", durable=True)
    assert synced == inodes(tmp_path, tmp_path / "a")


def test_a_sync_that_failed_is_reported_and_not_remembered(tmp_path, synced, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "I/O error")

    (tmp_path / "a").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(modfs.Error, match=r"(?i)i/o error"):
            modfs.makedirs(tmp_path / "a", durable=True)
    modfs.makedirs(tmp_path / "a", durable=True)
    assert synced == inodes(tmp_path)


def test_durable_move_syncs_the_tree_then_the_new_name_then_the_old(tmp_path, synced):
    for name in "from/t/f", "from/t/d/g", "to/outside":
        modfs.write_bytes(tmp_path / name, b"x", parents=True)
    tree = tmp_path / "from/t"
    (tree / "link").symlink_to(tmp_path / "to/outside")
    os.mkfifo(tree / "pipe")
    inside = inodes(tree, tree / "f", tree / "d", tree / "d/g")
    modfs.move(tree, tmp_path / "to/t", durable=True)
    order = [inode for inode in synced if inode not in inodes(tmp_path)]
    assert sorted(order[:-2]) == sorted(inside)
    assert order[-2:] == inodes(tmp_path / "to", tmp_path / "from")


@pytest.mark.parametrize("scheme", ["file://", "fsspec+file://"])
def test_sync_dir_syncs_one_directory_and_takes_nothing_else(tmp_path, synced, scheme):
    (tmp_path / "f").touch()
    directory = locate(f"{scheme}{tmp_path}")
    directory.sync_dir()
    with pytest.raises(errors.NotFound):
        directory.child("missing").sync_dir()
    with pytest.raises(errors.NotADirectory):
        directory.child("f").sync_dir()
    assert synced == inodes(tmp_path)
