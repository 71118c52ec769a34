"""The defaults that a plugin inherits."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.abi import FileSystem
from modfs.errors import Changed, NotFound
from modfs.files.location import locate
from modfs_posix import PosixFileSystem
from modfs_posix.files import Reader


@pytest.fixture
def sqlite_root(tmp_path):
    modfs.load_plugin(str(Path(__file__).parents[1] / "examples" / "modfs_sqlite.py"))
    modfs.configure("sqlite://race", directory=tmp_path)
    return "sqlite://race/root"


@pytest.fixture
def after_opening(monkeypatch):
    """Run an action between the opening of one file and its reading, and log each time."""

    def arrange(uri, action, times=1):
        location, done = locate(uri), []
        open_read = location.fs.open_read

        def open_then_act(path):
            file = open_read(path)
            if path == location.path and len(done) < times:
                done.append(path)
                action()
            return file

        monkeypatch.setattr(location.fs, "open_read", open_then_act)
        return done

    return arrange


def test_a_file_that_is_replaced_while_it_is_read_is_read_again(sqlite_root, after_opening):
    uri = f"{sqlite_root}/f"
    modfs.write_bytes(uri, b"old")
    after_opening(uri, lambda: modfs.write_bytes(uri, b"the new one"))
    assert modfs.read_bytes(uri) == b"the new one"


def test_a_file_that_is_deleted_while_it_is_read_is_not_found(sqlite_root, after_opening):
    uri = f"{sqlite_root}/f"
    modfs.write_bytes(uri, b"old")
    after_opening(uri, lambda: modfs.remove(uri))
    with pytest.raises(NotFound):
        modfs.read_bytes(uri)


def test_a_file_that_never_stops_changing_is_given_up(sqlite_root, after_opening):
    uri = f"{sqlite_root}/f"
    modfs.write_bytes(uri, b"old")
    replaced = after_opening(uri, lambda: modfs.write_bytes(uri, b"new"), times=1000)
    with pytest.raises(Changed) as raised:
        modfs.read_bytes(uri)
    assert (len(replaced), raised.value.uri) == (100, uri)


def test_a_step_loads_though_its_record_is_replaced_meanwhile(sqlite_root, after_opening):
    with checkpoint.Manager(sqlite_root) as manager:
        manager.save(1, {"w": np.ones(3)}, metric=0.5)
    (record,) = [
        u
        for u in modfs.glob(f"{sqlite_root}/step-*/*")
        if "safetensors" not in u and u.endswith(".json")
    ]
    content = modfs.read_bytes(record)
    replaced = after_opening(record, lambda: modfs.write_bytes(record, content))
    with checkpoint.Manager(sqlite_root) as manager:
        step, state = manager.load_latest()
    assert (step, state["w"].sum(), len(replaced)) == (1, 3, 1)


def test_a_file_caught_half_rewritten_is_not_returned_short(tmp_path, monkeypatch):
    file = tmp_path / "f"
    file.write_bytes(b"the old content")
    read_into = Reader.read_into

    def read_during_rewrite(reader, offset, buffer):
        monkeypatch.setattr(Reader, "read_into", read_into)
        file.write_bytes(b"the n")
        count = read_into(reader, offset, buffer)
        file.write_bytes(b"the new one")
        return count

    monkeypatch.setattr(Reader, "read_into", read_during_rewrite)
    assert FileSystem.read_bytes(locate(file).fs, str(file), 0, None) == b"the new one"


def test_a_store_that_overstates_a_size_still_gives_the_file(tmp_path):
    class Overstating(PosixFileSystem):
        def open_read(self, path):
            file = super().open_read(path)
            file.stat = file.stat._replace(size=4096)
            return file

    (tmp_path / "f").write_bytes(b"short")
    fs = Overstating("file", "", None)
    assert FileSystem.read_bytes(fs, str(tmp_path / "f"), 0, None) == b"short"


def test_a_stale_handle_on_a_network_mount_is_opened_again(tmp_path, monkeypatch):
    (tmp_path / "f").write_bytes(b"new")
    fstat, failures = os.fstat, [OSError(errno.ESTALE, "Stale file handle")]

    def stale_once(fd):
        if failures:
            raise failures.pop()
        return fstat(fd)

    monkeypatch.setattr(os, "fstat", stale_once)
    assert modfs.read_bytes(tmp_path / "f") == b"new"
    assert not failures
