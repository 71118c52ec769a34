"""Depth is limited by the store, and never by Python's stack."""

import os
import sys
import uuid

import pytest

import modfs
from modfs import errors
from modfs.abi import FileSystem
from modfs.files.location import locate
from modfs_posix import PosixFileSystem, trees

DEEP = "/d" * (sys.getrecursionlimit() + 50)


class WithDefaults(PosixFileSystem):
    create_dirs = FileSystem.create_dirs
    delete_tree = FileSystem.delete_tree


def dig(top, depth):
    """Make a tree that no path reaches the bottom of, with a file beside each directory."""
    top.mkdir()
    fd = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=fd)
        os.close(os.open("f", os.O_CREAT, dir_fd=fd))
        above, fd = fd, os.open("d", os.O_RDONLY, dir_fd=fd)
        os.close(above)
    os.close(fd)


@pytest.mark.parametrize("scheme", ["file://", "fsspec+file://", "memory://", "fsspec+memory://"])
def test_deep_tree_is_made_and_deleted(tmp_path, scheme):
    top = f"{scheme}{tmp_path if 'file' in scheme else uuid.uuid4().hex}/top"
    assert not modfs.exists(top + DEEP)
    modfs.write_bytes(f"{top}{DEEP}/f", b"x", parents=True)
    assert modfs.read_bytes(f"{top}{DEEP}/f") == b"x"
    modfs.rmtree(top)
    assert not modfs.exists(top)


def test_the_defaults_make_and_delete_a_deep_tree(tmp_path):
    fs = WithDefaults("file", "", None)
    fs.create_dirs(f"{tmp_path}{DEEP}", False)
    assert os.path.isdir(f"{tmp_path}{DEEP}")
    fs.delete_tree(f"{tmp_path}/d")
    assert os.listdir(tmp_path) == []


def test_an_override_of_create_dirs_sees_each_missing_parent(tmp_path):
    made = []

    class Noting(WithDefaults):
        def create_dirs(self, path, durable):
            super().create_dirs(path, durable)
            made.append(path)

    Noting("file", "", None).create_dirs(f"{tmp_path}/a/b/c", True)
    assert made == [f"{tmp_path}/{name}" for name in ("a", "a/b", "a/b/c")]


def test_a_path_past_the_limit_is_refused_and_nothing_is_made(tmp_path):
    with pytest.raises(errors.InvalidArgument, match="too long"):
        modfs.makedirs(f"{tmp_path}{'/d' * 3000}")
    assert os.listdir(tmp_path) == []


def test_a_tree_past_the_limit_is_synced_and_deleted_with_few_descriptors(tmp_path, monkeypatch):
    dig(tmp_path / "top", 2100)
    descriptors = []
    monkeypatch.setattr(os, "fsync", descriptors.append)
    locate(tmp_path).fs.rename_dir(f"{tmp_path}/top", f"{tmp_path}/moved", True)
    assert len(descriptors) > 4200
    assert len(set(descriptors)) < 32
    modfs.rmtree(tmp_path / "moved")
    assert os.listdir(tmp_path) == []


def test_deletion_does_not_climb_out_of_a_directory_that_was_moved_away(tmp_path, monkeypatch):
    dig(tmp_path / "top", 2 * trees._OPEN_LEVELS)
    modfs.write_bytes(tmp_path / "elsewhere/f", b"kept", parents=True)
    rmdir = os.rmdir

    def move_away(*args, **keywords):
        monkeypatch.setattr(os, "rmdir", rmdir)
        os.rename(tmp_path / "top/d", tmp_path / "elsewhere/d")
        rmdir(*args, **keywords)

    monkeypatch.setattr(os, "rmdir", move_away)
    with pytest.raises(errors.Changed):
        modfs.rmtree(tmp_path / "top")
    assert modfs.listdir(tmp_path / "elsewhere") == ["d", "f"]
