"""The lock that a conditional change holds on a file."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from modfs import Capability
from modfs.errors import Changed, Unavailable, Unimplemented
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, OLD, files_below, refused
from modfs_conformance.checks.stores._racing import at_once
from modfs_conformance.checks.stores.disks._disk import fail, failing, imitating, is_writable
from modfs_conformance.children import Child, die
from modfs_conformance.declare import needs, probed
from modfs_conformance.probes.system_calls import intercepted

pytestmark = [probed("local_path"), needs(Capability.CONDITIONAL_WRITE)]

_PATIENCE = 30
_RESULTS = {"write": {"file": NEW}, "delete": {}}

each_change = pytest.mark.parametrize("kind", _RESULTS)


def _prepared(root: str, kind: str) -> Callable[[], None]:
    """Write a file, and return a change that holds to its version."""
    place = locate(f"{root}/file")
    place.write_bytes(OLD)
    version = place.stat().version

    def write() -> None:
        with place.open_write(if_version=version) as file:
            file.write(memoryview(NEW))

    return write if kind == "write" else lambda: place.delete_version(version)


def _is_locked(path: Path) -> bool:
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def _rival(path: Path, meanwhile: Callable[[float, Callable[[], None]], object]) -> Iterator[None]:
    """Hold a file's lock. Each sleep of a waiter returns at once, and calls `meanwhile`.

    That gets the seconds slept so far, and a function that releases the lock.
    """
    slept = 0.0

    def sleep(real: object, seconds: float) -> None:
        nonlocal slept
        slept += seconds
        meanwhile(slept, file.close)

    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with imitating("time.sleep", sleep), imitating("time.monotonic", lambda now: now() + slept):
            yield


@each_change
@pytest.mark.modfs_safety
def test_change_is_made_under_the_lock(root: str, disk: Path, kind: str) -> None:
    """A conditional call holds an exclusive `flock` on the file as it renames or unlinks."""
    change, seen = _prepared(root, kind), []
    calls = "os.rename", "os.replace", "os.unlink", "os.remove"
    with intercepted(calls, lambda _: seen.append(_is_locked(disk / "file"))):
        change()
    assert seen[:1] == [True]


@each_change
def test_lock_is_waited_for(root: str, disk: Path, kind: str) -> None:
    """A conditional call waits for a lock that is released within 30 seconds, and then succeeds."""

    def release_in_time(slept: float, release: Callable[[], None]) -> None:
        if slept > _PATIENCE - 2:
            release()

    change = _prepared(root, kind)
    with _rival(disk / "file", release_in_time):
        change()
    assert files_below(root) == _RESULTS[kind]


@each_change
def test_lock_is_never_broken(root: str, disk: Path, kind: str) -> None:
    """If the lock stays taken for 30 seconds, the call is Unavailable and changes nothing."""
    change, waits = _prepared(root, kind), [0.0]

    def note(slept: float, release: Callable[[], None]) -> None:
        waits.append(slept)
        if slept > 2 * _PATIENCE:
            release()

    with _rival(disk / "file", note), refused(Unavailable):
        change()
    assert waits[-1] == pytest.approx(_PATIENCE, abs=0.9)
    assert files_below(root) == {"file": OLD}


@each_change
@pytest.mark.modfs_safety
@pytest.mark.parametrize("moment", ["open", "flock", "sleep"])
def test_rival_that_held_the_lock_wins(root: str, disk: Path, kind: str, moment: str) -> None:
    """A call is Changed if a rival replaces the file at any moment before the call has the lock."""
    change, winner = _prepared(root, kind), disk / "winner"
    winner.write_bytes(b"the winner")

    def win(*_: object) -> None:
        with suppress(FileNotFoundError):
            winner.rename(disk / "file")

    def win_if_opened(path: object) -> None:
        if path == str(disk / "file"):
            win()

    moments = {
        "open": intercepted(["os.open"], win_if_opened),
        "flock": intercepted(["fcntl.flock"], win),
        "sleep": _rival(disk / "file", win),
    }
    with moments[moment], refused(Changed):
        change()
    assert files_below(root) == {"file": b"the winner"}


@each_change
@pytest.mark.parametrize("number", ["ENOLCK", "ENOSYS", "EINVAL", "EBADF"])
def test_mount_without_locks_is_unimplemented(root: str, kind: str, number: str) -> None:
    """Where the mount cannot lock, a conditional call is Unimplemented and changes nothing."""
    change = _prepared(root, kind)
    with failing(["fcntl.flock"], getattr(errno, number)), refused(Unimplemented):
        change()
    assert files_below(root) == {"file": OLD}


@each_change
@pytest.mark.modfs_safety
def test_failed_lock_is_no_lock(root: str, kind: str) -> None:
    """If locking fails, the call raises and changes nothing; on a stale file, that is Changed."""
    change = _prepared(root, kind)
    with failing(["fcntl.flock"], errno.ESTALE), refused(Changed):
        change()
    with failing(["fcntl.flock"], errno.ETIMEDOUT), refused(Unavailable):
        change()
    assert files_below(root) == {"file": OLD}


@each_change
def test_condition_holds_on_nfs(root: str, disk: Path, kind: str) -> None:
    """A conditional call works where only a file that is open for writing can be locked."""
    change, locked = _prepared(root, kind), []

    def flock(real: Callable[[int, int], None], descriptor: int, operation: int) -> None:
        if operation & fcntl.LOCK_EX:
            locked.append(descriptor if is_writable(descriptor) else fail(errno.EBADF))
        real(descriptor, operation)

    with imitating("fcntl.flock", flock):
        change()
    assert locked, "the file was changed without its lock"
    assert files_below(root) == _RESULTS[kind]


def test_lock_ends_with_the_call(root: str, disk: Path) -> None:
    """The lock is free after a miss, though native code has forked and shares its descriptor."""
    change = _prepared(root, "delete")
    shared: list[int] = []

    def flock(real: Callable[[int, int], None], descriptor: int, operation: int) -> None:
        real(descriptor, operation)
        if not shared:
            shared.append(os.dup(descriptor))
            os.utime(disk / "file", (0, 0))

    try:
        with imitating("fcntl.flock", flock), refused(Changed):
            change()
        assert not _is_locked(disk / "file")
    finally:
        for descriptor in shared:
            os.close(descriptor)


@needs(Capability.FORK_SAFE)
def test_any_thread_can_lock_after_a_fork(root: str) -> None:
    """After a fork, a conditional call works on a new thread, in the parent and in the child."""

    def change_on_a_thread() -> None:
        at_once(1, lambda _: _prepared(root, "write")())

    change_on_a_thread()
    with Child(change_on_a_thread, fork=True) as child:
        child.result()
    change_on_a_thread()
    assert files_below(root) == {"file": NEW}


@needs(Capability.FORK_SAFE)
def test_lock_ends_with_its_holder(root: str, disk: Path) -> None:
    """A killed holder's lock is free at once, though a child that it forked meanwhile lives."""
    change = _prepared(root, "delete")
    (is_ready, say_ready), (is_done, say_done) = os.pipe(), os.pipe()

    def fork_and_die(subject: object) -> None:
        if os.fork():
            die()
        os.close(say_done)
        os.write(say_ready, b".")
        os.read(is_done, 1)
        os._exit(0)

    def hold() -> None:
        with intercepted(["os.unlink", "os.remove"], fork_and_die):
            change()

    try:
        with Child(hold, fork=True):
            os.read(is_ready, 1)
        assert not _is_locked(disk / "file")
    finally:
        for descriptor in is_ready, say_ready, is_done, say_done:
            os.close(descriptor)
