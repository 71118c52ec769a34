"""Versions that never recur, and changes that hold to one.

A conditional call locks the very file that has the version, checks that the name still leads to it,
and only then renames or unlinks. Rivals expect the same version, so they lock the same file. There
is no lock file to leave behind, and the kernel drops the lock with its holder.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from modfs.errors import Changed, FailedPrecondition, Unavailable, Unimplemented
from modfs_posix.system import file_stat, os_error

LOCK_PATIENCE = 30.0
"""Seconds. A holder needs two system calls, so one that takes this long is stopped or stuck."""
_COARSEST_CLOCK = 2.0  # FAT's, in seconds.
_LONGEST_PAUSE = 0.05
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL

# A child shares the locks of the descriptors that it inherits, and would keep them if their holder
# were killed. So it closes them, and no fork comes between opening one and noting it here.
_lockable: set[int] = set()
_no_fork = threading.RLock()


def _close_inherited() -> None:
    while _lockable:
        os.close(_lockable.pop())
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_inherited
)


def stamp(fd: int) -> None:
    """Give a file that has just been written a version of its own.

    The kernel dates files by a clock that ticks every few milliseconds: time enough for a freed
    inode to come back with the same date and size. So the time since the tick is added to the date,
    scaled down to under 0.1 ms, which keeps the order of files from different ticks.
    """
    try:
        now = os.fstat(fd)
        within_tick = (time.time_ns() - now.st_mtime_ns) // 256 % 100_000
        os.utime(fd, ns=(now.st_atime_ns, now.st_mtime_ns + within_tick))
    except OSError:
        pass  # Some mounts keep their own dates, and only its owner may date a file.


def stamp_apart(fd: int, old: os.stat_result) -> None:
    """Give a file another date than the one that it replaces, even on a mount that rounds dates."""
    with suppress(OSError):
        for _ in _pauses(_COARSEST_CLOCK):
            os.utime(fd)
            stamp(fd)
            if os.fstat(fd).st_mtime_ns != old.st_mtime_ns:
                return


def expect(path: str, version: Hashable) -> os.stat_result:
    """Describe the file that `path` leads to, which must have that version."""
    try:
        return _matching(os.stat(path), version)
    except FileNotFoundError:
        if os.path.islink(path):
            raise Changed("the file that the link led to is gone") from None
        raise


@contextmanager
def required() -> Iterator[None]:
    """Report a file that is missing as one that has changed, as a write must."""
    try:
        yield
    except FileNotFoundError as error:
        raise Changed("the file was deleted after its version was read") from error


@contextmanager
def held(path: str, version: Hashable) -> Iterator[None]:
    """Run a block while `path` has that version, and no other conditional call can change it."""
    expect(path, version)
    with ExitStack() as stack:
        try:
            _lock(path, os.O_RDONLY, version, stack)
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise Changed("another host has replaced or deleted the file") from error
            raise
        expect(path, version)
        yield


def _lock(path: str, access: int, version: Hashable, stack: ExitStack) -> None:
    """Lock the file until `stack` ends."""
    try:
        fd = stack.enter_context(_opened(path, access))
        _matching(os.fstat(fd), version)
        _wait_for_lock(fd, path, version)
        if access == os.O_WRONLY:
            # NFS may answer a stat from what it remembers of the name, but asks again at an open.
            stack.enter_context(_opened(path, access))
    except OSError as error:
        # NFS locks only what is open for writing. Elsewhere that would wake those who watch the
        # file, and copy it up in an overlay, so reading is tried first.
        is_wrong_access = error.errno in (errno.EBADF, errno.EACCES, errno.EPERM, errno.EROFS)
        if is_wrong_access and access == os.O_RDONLY:
            return _lock(path, os.O_WRONLY, version, stack)
        if is_wrong_access or error.errno in _NO_LOCKS:
            reason = f"the file cannot be locked ({error.strerror}), so no condition can be kept"
            raise Unimplemented(reason) from error
        raise


def _wait_for_lock(fd: int, path: str, version: Hashable) -> None:
    for _ in _pauses(LOCK_PATIENCE):
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            expect(path, version)
    raise Unavailable(
        f"the file has been locked for {LOCK_PATIENCE:g} s, and was left as it is: a writer is "
        "stopped or stuck in its commit, or another program holds an flock on it; resume or end "
        "that process, which `lslocks` names"
    )


@contextmanager
def _opened(path: str, access: int) -> Iterator[int]:
    with _no_fork:
        fd = os.open(path, access | os.O_NONBLOCK)
        _lockable.add(fd)
    try:
        yield fd
    finally:
        if fd in _lockable:
            with suppress(OSError):  # Closing is not enough if C code has forked meanwhile.
                fcntl.flock(fd, fcntl.LOCK_UN)
            _lockable.remove(fd)
            with suppress(OSError):  # Nothing was written, and the change may have been made.
                os.close(fd)


def _matching(found: os.stat_result, version: Hashable) -> os.stat_result:
    if stat.S_ISDIR(found.st_mode):
        raise os_error(errno.EISDIR)
    if file_stat(found).version != version:
        raise Changed("the file was changed after its version was read")
    if not stat.S_ISREG(found.st_mode):
        raise FailedPrecondition("is a device or a pipe, which cannot be changed conditionally")
    return found


def _pauses(seconds: float) -> Iterator[None]:
    """Yield at once, and then after growing pauses that add up to `seconds`."""
    pause = 0.0001
    yield
    while seconds > 0:
        time.sleep(pause)
        seconds -= pause
        pause = min(pause * 2, _LONGEST_PAUSE)
        yield
