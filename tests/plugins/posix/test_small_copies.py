"""A small file that goes to a new name takes a shorter way, with the same guarantees."""

import errno
import os

import pytest

import modfs
from modfs.errors import InvalidArgument, NotFound, ResourceExhausted


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(b"content")
    return tmp_path / "source"


def test_the_copy_follows_the_umask(source, tmp_path):
    old = os.umask(0o027)
    try:
        modfs.copy(source, tmp_path / "copy")
    finally:
        os.umask(old)
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("reason", [RuntimeError, KeyboardInterrupt, BrokenPipeError])
def test_a_cancelled_copy_publishes_nothing_and_leaves_nothing(source, tmp_path, reason):
    def cancel(done, total):
        if done:
            raise reason

    with pytest.raises(reason):
        modfs.copy(source, tmp_path / "copy", progress=cancel)
    assert os.listdir(tmp_path) == ["source"]


def test_a_full_disk_is_named_and_leaves_nothing(source, tmp_path, monkeypatch):
    def full(fd, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        with pytest.raises(ResourceExhausted, match="/copy"):
            modfs.copy(source, tmp_path / "copy")
    assert os.listdir(tmp_path) == ["source"]


def test_short_writes_are_continued(source, tmp_path, monkeypatch):
    write = os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda fd, data: write(fd, data[:2]))
        modfs.copy(source, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"content"


@pytest.mark.parametrize("newer", [b"less", b"content and more"])
def test_a_source_that_changed_since_its_stat_is_copied_whole(source, tmp_path, newer):
    def change(done, total):
        if not done:
            source.write_bytes(newer)

    modfs.copy(source, tmp_path / "copy", progress=change)
    assert (tmp_path / "copy").read_bytes() == newer


def test_a_link_to_nothing_is_written_through(source, tmp_path):
    (tmp_path / "link").symlink_to("target")
    modfs.copy(source, tmp_path / "link")
    assert (tmp_path / "target").read_bytes() == b"content"


@pytest.mark.parametrize(
    ("name", "error"), [(f".modfs-{'0' * 16}.tmp", InvalidArgument), ("missing/copy", NotFound)]
)
def test_a_name_that_cannot_be_written_is_refused(source, tmp_path, name, error):
    with pytest.raises(error):
        modfs.copy(source, tmp_path / name)
    assert os.listdir(tmp_path) == ["source"]
