import errno
import fcntl
import os
import sys

import pytest

from modfs.errors import Unimplemented
from modfs.files.location import locate


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(b"content")
    return tmp_path / "source"


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_clone_of_a_link_is_a_name_for_its_target(source, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "ioctl", failing(errno.EOPNOTSUPP))
    (tmp_path / "link").symlink_to("source")
    locate(tmp_path / "clone").clone_from(locate(tmp_path / "link"))
    assert (tmp_path / "clone").lstat().st_ino == source.stat().st_ino


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has FICLONE")
def test_reflink_is_preferred_to_a_hard_link(source, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "ioctl", lambda fd, _, other: os.write(fd, os.pread(other, 99, 0)))
    locate(tmp_path / "clone").clone_from(locate(source))
    assert ((tmp_path / "clone").read_bytes(), source.stat().st_nlink) == (b"content", 1)


@pytest.mark.parametrize("number", [errno.EPERM, errno.EXDEV, errno.EMLINK])
def test_mount_that_cannot_link_says_so_and_keeps_nothing(source, tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "ioctl", failing(errno.EOPNOTSUPP))
    monkeypatch.setattr(os, "link", failing(number))
    with pytest.raises(Unimplemented, match="cannot be linked"):
        locate(tmp_path / "clone").clone_from(locate(source))
    assert os.listdir(tmp_path) == ["source"]


def test_pipe_is_never_replaced_by_a_clone(source, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Unimplemented, match="pipe"):
        locate(tmp_path / "pipe").clone_from(locate(source))
    assert (tmp_path / "pipe").is_fifo()
