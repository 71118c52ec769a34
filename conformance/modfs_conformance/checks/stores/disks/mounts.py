"""Mounts and kernels that answer otherwise than this machine's, by imitation."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import pytest

import modfs
from modfs import Capability
from modfs.abi import WriteMode
from modfs.errors import (
    AlreadyExists,
    DirectoryNotEmpty,
    InvalidArgument,
    IsADirectory,
    PermissionDenied,
    ResourceExhausted,
    Unimplemented,
)
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import (
    NEW,
    OLD,
    append_bytes,
    assert_same,
    files_below,
    has,
    noise,
    plant,
    refused,
    replace_version,
)
from modfs_conformance.checks.stores._trees import LONG
from modfs_conformance.checks.stores.disks._disk import (
    SPILLED,
    fail,
    failing,
    imitating,
    is_writable,
    link,
    with_links,
)
from modfs_conformance.declare import needs, probed
from modfs_conformance.probes.system_calls import (
    LOOKING,
    MOVING_DATA,
    SYNCING,
    intercepted,
    is_file,
)

pytestmark = probed("local_path")

_MOST_SYSTEM_CALLS = 40
_TICK_NS = 10_000_000
_MOST_ADDED_NS = 100_000


def _write_conditionally(uri: str, data: bytes) -> None:
    modfs.write_bytes(uri, OLD)
    replace_version(uri, data)


def _copy(uri: str, data: bytes) -> None:
    modfs.write_bytes(f"{uri}.source", data)
    modfs.copy(f"{uri}.source", uri)


_WRITES: dict[str, Callable[[str, bytes], object]] = {
    "write": lambda uri, data: modfs.write_bytes(uri, data),
    "copy": _copy,
    "append": append_bytes,
    "conditional": _write_conditionally,
}
_EACH_WRITE = ["write", "copy", pytest.param("append", marks=needs(Capability.APPEND))]
each_write = pytest.mark.parametrize("write", _EACH_WRITE)


@each_write
@pytest.mark.modfs_safety
@pytest.mark.parametrize("size", [5000, LONG])
def test_short_system_calls_lose_nothing(root: str, write: str, size: int) -> None:
    """A file is whole though the kernel moves only a part of what each call asks for."""
    uri, data, most = f"{root}/file", noise(size), size // 5 + 1
    with ExitStack() as stack:
        shortened: dict[str, Callable[..., int]] = {
            "write": lambda real, fd, data: real(fd, data[:most]),
            "preadv": lambda real, fd, buffers, at: real(fd, [buffers[0][:most]], at),
            "copy_file_range": lambda real, source, fd, count: real(source, fd, min(count, most)),
        }
        for name in shortened:
            stack.enter_context(imitating(f"os.{name}", shortened[name]))
        _WRITES[write](uri, data)
        with modfs.open(uri, "rb") as file:
            assert_same(file.read(), data)


@pytest.mark.parametrize("ending", ["refuses", "stops"])
def test_copy_goes_on_where_the_kernel_leaves_off(root: str, ending: str) -> None:
    """A copy is whole, and its progress right, though the kernel copies only the start of it."""
    data, calls, reports = noise(LONG), [], []

    def copy(real: Callable[..., int], source: int, descriptor: int, count: int) -> int:
        calls.append(count)
        if len(calls) == 1:
            return real(source, descriptor, 1000)
        return 0 if ending == "stops" else fail(errno.EXDEV)

    modfs.write_bytes(f"{root}/file", data)
    with imitating("os.copy_file_range", copy):
        modfs.copy(f"{root}/file", f"{root}/copy", progress=lambda done, _: reports.append(done))
    assert_same(modfs.read_bytes(f"{root}/copy"), data)
    assert reports[-1] == LONG


@with_links
def test_file_that_claims_no_size_is_read_to_its_end(root: str, disk: Path) -> None:
    """A read is short only at the end, even of a file whose size is given as 0, as in /proc."""
    link(disk / "file", "/proc/version")
    try:
        locate(uri := f"{root}/file").open_read().close()
    except modfs.Error:
        return  # There is no /proc, or the plugin declines such files.
    data = (disk / "file").read_bytes()
    assert modfs.read_bytes(uri) == data
    assert modfs.read_bytes(uri, 3, 9) == data[3:12]
    assert locate(uri).read_bytes(3, 2**40) == data[3:]
    modfs.copy(uri, f"{root}/copy")
    assert modfs.read_bytes(f"{root}/copy") == data


def test_stale_file_is_read_again(root: str) -> None:
    """Where replacing a file ends its reads, as on NFS, `read_bytes` starts again."""
    modfs.write_bytes(f"{root}/file", NEW)
    reads = []

    def go_stale(subject: object) -> None:
        reads.append(subject)
        if len(reads) == 1:
            fail(errno.ESTALE)

    with intercepted(["builtins.open", "os.read", "os.pread", "os.preadv"], go_stale):
        assert modfs.read_bytes(f"{root}/file") == NEW


@contextmanager
def _full_at_close() -> Iterator[None]:
    """Report a full disk as each file that was written is closed, as network mounts do."""

    def close(real: Callable[[int], None], descriptor: int) -> None:
        was_written = is_file(descriptor) and is_writable(descriptor)
        real(descriptor)
        if was_written:
            fail(errno.ENOSPC)

    with imitating("os.close", close):
        yield


def test_error_at_close_does_not_stop_an_abort(root: str, disk: Path) -> None:
    """An abort leaves no litter, though closing the file fails."""
    with _full_at_close():
        _sync_and_abort(f"{root}/file")
    assert list(disk.iterdir()) == []


@each_write
@pytest.mark.modfs_safety
def test_error_at_close_fails_the_write(root: str, write: str) -> None:
    """A write does not report success if the disk turns out to be full as the file is closed."""
    modfs.write_bytes(f"{root}/source", NEW)
    with _full_at_close(), refused(ResourceExhausted):
        if write == "copy":
            modfs.copy(f"{root}/source", f"{root}/file")
        else:
            _WRITES[write](f"{root}/file", NEW)
    assert write == "append" or not modfs.exists(f"{root}/file")


def test_system_error_keeps_its_class(root: str, disk: Path) -> None:
    """Whichever system call finds the disk full, any error that follows is ResourceExhausted."""
    calls: dict[str, Callable[[str], object]] = {
        "write": lambda top: modfs.write_bytes(f"{top}/file", NEW, durable=True),
        "sync": lambda top: _sync_and_abort(f"{top}/file"),
        "copy": lambda top: modfs.copy(f"{top}/file", f"{top}/copy"),
        "read": lambda top: modfs.read_bytes(f"{top}/file"),
        "open": lambda top: modfs.open(f"{top}/file", "rb").read(),
        "makedirs": lambda top: locate(f"{top}/a/b").create_dirs(durable=True),
        "rename": lambda top: modfs.rename(f"{top}/file", f"{top}/new", durable=True),
        "move": lambda top: modfs.move(top, f"{top}-moved"),
        "sweep": lambda top: locate(top).sweep(0),
        "sync_dir": lambda top: locate(top).sync_dir(),
    }
    if has(root, Capability.APPEND):
        calls["append"] = lambda top: _sync_and_abort(f"{top}/new", "ab")
        calls["append-much"] = lambda top: _spill_and_abort(f"{top}/file")
    if has(root, Capability.MEMORY_MAP):
        calls["map"] = lambda top: modfs.map(f"{top}/file")
    for name, call in calls.items():
        at, is_reached = 0, True
        while is_reached and at < _MOST_SYSTEM_CALLS:
            top = f"{root}/{name}/{(at := at + 1)}/top"
            modfs.write_bytes(f"{top}/file", OLD, parents=True)
            with suppress(ResourceExhausted), _full_from(at, str(disk)) as seen:
                call(top)
            is_reached = len(seen) >= at


def _spill_and_abort(uri: str) -> None:
    file = locate(uri).open_append()
    try:
        file.write(memoryview(bytes(SPILLED)))
    finally:
        file.abort()


def _sync_and_abort(uri: str, mode: Literal["wb", "ab"] = "wb") -> None:
    file = modfs.open(uri, mode)
    try:
        file.write(NEW)
        file.sync()
    finally:
        file.abort()


@contextmanager
def _full_from(at: int, top: str) -> Iterator[list[object]]:
    """Fail one call with ENOSPC, counting those on descriptors and on paths below `top`."""
    seen: list[object] = []

    def count(subject: object) -> None:
        if isinstance(subject, int) or str(subject).startswith(top):
            seen.append(subject)
            if len(seen) == at:
                fail(errno.ENOSPC)

    with intercepted((*MOVING_DATA, *LOOKING, *SYNCING, "mmap.mmap"), count):
        yield seen


def test_outcomes_hold_on_other_kernels(root: str) -> None:
    """The outcomes are the same where `unlink` and `rmdir` give the other errors of POSIX."""
    plant(root, "dir/file")
    with failing(["os.unlink", "os.remove"], errno.EPERM):
        with refused(PermissionDenied):
            modfs.remove(f"{root}/dir/file")
        with refused(IsADirectory):
            modfs.remove(f"{root}/dir")
    with failing(["os.rmdir"], errno.EEXIST), refused(DirectoryNotEmpty):
        modfs.rmdir(f"{root}/dir")


@needs(Capability.EXCLUSIVE_CREATE)
@pytest.mark.modfs_safety
def test_mode_x_is_exclusive_without_hard_links(root: str) -> None:
    """On a mount without hard links, mode x still has one winner, or is Unimplemented."""
    place = locate(f"{root}/file")
    with failing(["os.link"], errno.EPERM), suppress(Unimplemented):
        loser = place.open_write(WriteMode.CREATE)
        try:
            with place.open_write(WriteMode.CREATE) as winner:
                winner.write(memoryview(NEW))
            with refused(AlreadyExists):
                loser.commit()
        finally:
            loser.abort()
        assert files_below(root) == {"file": NEW}


@needs(Capability.ATOMIC_RENAME)
def test_only_move_crosses_mounts(root: str, disk: Path) -> None:
    """Between two mounts, `rename` is InvalidArgument, and `move` takes files and directories."""
    plant(root, "here/file", "here/dir/file", "there/")

    def rename(real: Callable[[str, str], None], old: str, new: str) -> None:
        is_there = [str(path).startswith(f"{disk}/there/") for path in (old, new)]
        real(old, new) if is_there[0] == is_there[1] else fail(errno.EXDEV)

    with imitating("os.rename", rename):
        with refused(InvalidArgument):
            modfs.rename(f"{root}/here/file", f"{root}/there/file")
        for name in "file", "dir":
            modfs.move(f"{root}/here/{name}", f"{root}/there/{name}")
    assert files_below(root) == {"there/file": b"here/file", "there/dir/file": b"here/dir/file"}


@contextmanager
def _dated_by_ticks(tick_ns: int, *, rounds: bool) -> Iterator[None]:
    """Date each change by a slow clock. With `rounds`, a date that is given is rounded too."""
    utime = os.utime

    def set_date(descriptor: int, date_ns: int) -> None:
        utime(descriptor, ns=(date_ns, date_ns - date_ns % tick_ns))

    def on_open(real: Callable[..., int], path: Any, flags: int, *args: Any, **more: Any) -> int:
        descriptor = real(path, flags, *args, **more)
        if flags & os.O_CREAT:
            set_date(descriptor, time.time_ns())
        return descriptor

    def on_write(real: Callable[[int, Any], int], descriptor: int, data: Any) -> int:
        count = real(descriptor, data)
        if os.path.isfile(descriptor):
            set_date(descriptor, time.time_ns())
        return count

    def on_copy(real: Callable[..., int], source: int, descriptor: int, *args: Any) -> int:
        count = real(source, descriptor, *args)
        set_date(descriptor, time.time_ns())
        return count

    def on_utime(real: object, descriptor: int, *, ns: tuple[int, int] | None = None) -> None:
        if ns and not rounds:
            utime(descriptor, ns=ns)
        else:
            set_date(descriptor, ns[1] if ns else time.time_ns())

    with (
        imitating("os.open", on_open),
        imitating("os.write", on_write),
        imitating("os.utime", on_utime),
        imitating("os.copy_file_range", on_copy),
    ):
        yield


@needs(Capability.CONDITIONAL_WRITE)
@pytest.mark.parametrize("write", [*_EACH_WRITE, "conditional"])
@pytest.mark.parametrize("data", [b"", NEW], ids=["empty", "full"])
def test_version_is_new_within_one_tick(root: str, disk: Path, write: str, data: bytes) -> None:
    """A file that is made again within a tick of the clock gets a new version, by under 0.1 ms."""
    (disk / "sample").touch()
    os.utime(disk / "sample", ns=(0, _TICK_NS * 10**11 + 1))
    if not (disk / "sample").stat().st_mtime_ns % 10:
        return  # This mount rounds dates, and there a version may repeat.
    uri, stats = f"{root}/file", []
    with _dated_by_ticks(_TICK_NS, rounds=False):
        for _ in range(12):
            _WRITES[write](uri, data)
            stats.append(modfs.stat(uri))
            modfs.remove(uri)
    assert len({stat.version for stat in stats}) == len(stats)
    assert 0 < max(stat.mtime_ns % _TICK_NS for stat in stats) <= _MOST_ADDED_NS


@needs(Capability.CONDITIONAL_WRITE)
def test_conditional_write_waits_for_a_new_date(root: str) -> None:
    """On a mount that rounds dates, each conditional write still gives a version of its own."""
    uri, stats = f"{root}/file", []
    with _dated_by_ticks(4 * _TICK_NS, rounds=True):
        modfs.write_bytes(uri, NEW)
        for _ in range(4):
            replace_version(uri, NEW)
            stats.append(modfs.stat(uri))
    assert len({stat.mtime_ns for stat in stats}) == len(stats)


@needs(Capability.CONDITIONAL_WRITE)
def test_wait_for_a_new_date_is_bounded(root: str) -> None:
    """If a mount's dates stand still, a conditional write goes ahead after 2 seconds."""
    sleeps: list[float] = []
    with _dated_by_ticks(10**18, rounds=True):
        modfs.write_bytes(f"{root}/file", OLD)
        with imitating("time.sleep", lambda _, seconds: sleeps.append(seconds)):
            replace_version(f"{root}/file", NEW)
    assert sum(sleeps) < 2.5
    assert files_below(root) == {"file": NEW}
