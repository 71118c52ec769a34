"""Conditional writes and deletions on a disk: links, locks, and mounts that lack something."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import modfs
from modfs import errors
from modfs.files.location import locate
from modfs_posix import versions


@pytest.fixture
def file(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    return tmp_path / "f"


def replace(path, version=None, data=b"new"):
    with locate(path).open_write(if_version=version or modfs.stat(path).version) as writer:
        writer.write(memoryview(data))


def delete(path, version=None):
    locate(path).delete_version(version or modfs.stat(path).version)


both_changes = pytest.mark.parametrize("change", [replace, delete])


@both_changes
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_changed_and_its_target_is_not(file, tmp_path, change, link):
    link(file, tmp_path / "link")
    if link is os.symlink:
        file.chmod(0o444)
    change(tmp_path / "link")
    assert (file.read_bytes(), file.stat().st_nlink) == (b"old", 1)
    assert not (tmp_path / "link").is_symlink()


@both_changes
def test_a_link_that_has_lost_its_target_stays(file, tmp_path, change):
    (tmp_path / "link").symlink_to("f")
    version = modfs.stat(file).version
    file.unlink()
    with pytest.raises(errors.Changed):
        change(tmp_path / "link", version)
    assert os.listdir(tmp_path) == ["link"]


@both_changes
def test_a_pipe_is_refused(tmp_path, change):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(errors.FailedPrecondition, match="pipe"):
        change(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_the_mode_is_kept_and_a_read_only_file_is_refused(file):
    file.chmod(0o640)
    replace(file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    file.chmod(0o440)
    with pytest.raises(errors.PermissionDenied, match="read-only"):
        replace(file)


def test_a_file_that_goes_while_it_is_checked_is_not_called_read_only(file, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *args, **keywords: bool(file.unlink()))
    with pytest.raises(errors.Changed):
        replace(file)


def append(path):
    with modfs.open(path, "ab") as writer:
        writer.write(b"old")


WRITES = {
    "write": lambda file, path: modfs.write_bytes(path, b"old"),
    "copy": modfs.copy,
    "append": lambda file, path: append(path),
}


@pytest.mark.parametrize("write", WRITES)
def test_files_from_one_tick_of_the_clock_have_different_dates(file, tmp_path, monkeypatch, write):
    tick, plain_write = 1_700_000_000 * 10**9, os.write

    def write_within_the_tick(fd, data):
        count = plain_write(fd, data)
        os.utime(fd, ns=(tick, tick))
        return count

    monkeypatch.setattr(os, "write", write_within_the_tick)
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    dates, clock = [], iter(range(tick, tick + 10**7, 10**4))
    monkeypatch.setattr(versions.time, "time_ns", lambda: next(clock))
    for _ in range(5):
        WRITES[write](file, tmp_path / "g")
        dates.append((tmp_path / "g").stat().st_mtime_ns)
        (tmp_path / "g").unlink()
    assert dates == sorted(set(dates))
    assert tick <= dates[0] < dates[-1] < tick + 100_000


def test_a_mount_that_rounds_dates_is_waited_for(file, monkeypatch):
    utime, seconds = os.utime, iter([5] * 6 + [6] * 2)
    utime(file, (5, 5))
    monkeypatch.setattr(os, "utime", lambda fd, ns=None: utime(fd, (5, next(seconds))))
    replace(file)
    assert file.stat().st_mtime == 6


@both_changes
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_mount_that_cannot_lock_says_so(file, monkeypatch, change, number):
    def flock(fd, operation):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(errors.Unimplemented, match="cannot be locked"):
        change(file)
    assert (os.listdir(file.parent), file.read_bytes()) == (["f"], b"old")
    for value in 1, 2:
        modfs.checkpoint.save(file.parent / "saved", {"v": value})
    assert modfs.checkpoint.load(file.parent / "saved") == {"v": 2}


def test_a_mount_that_locks_only_what_is_open_for_writing_is_given_that(file, monkeypatch):
    plain_flock, locked = fcntl.flock, []

    def flock(fd, operation):  # As NFS does.
        if operation & fcntl.LOCK_EX:
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise OSError(errno.EBADF, "Bad file descriptor")
            locked.append(os.fstat(fd).st_ino)
        plain_flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    inode = file.stat().st_ino
    replace(file)
    assert (locked, file.read_bytes()) == ([inode], b"new")


HOLDER = """
import os, signal, sys, threading, modfs
from modfs.files.location import locate

def fork():
    if os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)

def stall(path):
    if sys.argv[2] == "fork":
        threading.Thread(target=fork).start()
        signal.pause()
    print("holding", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)

os.unlink = stall
locate(sys.argv[1]).delete_version(modfs.stat(sys.argv[1]).version)
"""


@contextmanager
def holder(file, how):
    """Yield a process that has stalled inside its conditional delete."""
    command = [sys.executable, "-W", "ignore", "-c", HOLDER, str(file), how]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("how", ["stop", "fork"])
def test_a_stalled_holder_is_not_waited_for_and_a_dead_one_blocks_nobody(file, monkeypatch, how):
    monkeypatch.setattr(versions, "LOCK_PATIENCE", 0.05)
    with holder(file, how) as process:
        for change in replace, delete:
            with pytest.raises(errors.Unavailable, match="stopped or stuck"):
                change(file)
        assert (os.listdir(file.parent), file.read_bytes()) == (["f"], b"old")
        process.send_signal(signal.SIGKILL)
        process.wait()
        replace(file)  # The forked child lives on until its input is closed.
    assert (os.listdir(file.parent), file.read_bytes()) == (["f"], b"new")


def test_a_waiter_stops_once_the_file_has_changed(file):
    version = modfs.stat(file).version
    with file.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        rival = threading.Timer(0.02, modfs.write_bytes, (file, b"rival"))
        rival.start()
        with pytest.raises(errors.Changed):
            replace(file, version)
        rival.join()
    assert file.read_bytes() == b"rival"
