"""Probes for a plugin whose paths are those of this machine."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from modfs import uri as uris
from modfs_conformance.probes.interface import Probes
from modfs_conformance.probes.system_calls import LOOKING, MOVING_DATA, SYNCING, intercepted


class DiskProbes(Probes):
    """For a plugin that keeps `scheme:///a/b` at `/a/b`, and makes its system calls through `os`.

    They imitate a bad disk from inside the process, and touch only the check's own directory.
    """

    in_worker = True
    untested = ("a real power cut: one was modelled, on a disk that is trusted to honour fsync",)

    def outage(self, directory: str) -> AbstractContextManager[object]:
        """Fail with EIO every call on a path in the directory, or on a file that is open there.

        Args:
            directory: Where the check works.
        """
        top = _local(directory)
        inside = {_identity(path.lstat()) for path in top.rglob("*")}

        def fail(subject: object) -> None:
            if isinstance(subject, int):
                is_hit = _identity(os.fstat(subject)) in inside
            else:
                is_hit = str(subject).startswith(str(top))
            if is_hit:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        return intercepted((*MOVING_DATA, *LOOKING, *SYNCING), fail)

    @contextmanager
    def power_cut(self, directory: str) -> Iterator[None]:
        """Keep only what POSIX promises: a synced file's bytes, and a synced directory's names.

        Args:
            directory: Where the check works. It is rebuilt as the block ends.
        """
        with ExitStack() as held:
            platter = _Platter(_local(directory), held)
            with intercepted(SYNCING, platter.sync):
                yield
            platter.restore()

    def usage(self, directory: str) -> int:
        """Return the size of all the files in the directory, hidden or not.

        Args:
            directory: Where the check works.
        """
        return sum(path.stat().st_size for path in _local(directory).rglob("*") if path.is_file())


class PosixProbes(DiskProbes):
    """For `file://`, and for plugins that write through it."""

    def local_path(self, directory: str) -> str:
        return str(_local(directory))


_Inode = tuple[int, int]


class _Platter:
    """What is durable of a directory that starts empty."""

    def __init__(self, top: Path, held: ExitStack) -> None:
        self._top = top
        self._held = held
        self._contents: dict[_Inode, bytes] = {}
        self._names: dict[_Inode, dict[str, tuple[_Inode, bool]]] = {}

    def sync(self, descriptor: int) -> None:
        synced = _identity(os.fstat(descriptor))
        for path in self._top, *self._top.rglob("*"):
            try:
                if _identity(path.lstat()) != synced:
                    continue
                if path.is_dir():
                    self._names[synced] = self._listing(path)
                else:
                    self._contents[self._hold(path)] = path.read_bytes()
            except FileNotFoundError:
                continue  # Another thread has renamed its own file.

    def restore(self) -> None:
        for path in self._top.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        pending = [(self._top, _identity(self._top.lstat()))]
        while pending:
            directory, inode = pending.pop()
            for name, (child, is_dir) in self._names.pop(inode, {}).items():
                if is_dir:
                    (directory / name).mkdir()
                    pending.append((directory / name, child))
                else:
                    (directory / name).write_bytes(self._contents.get(child, b""))

    def _listing(self, directory: Path) -> dict[str, tuple[_Inode, bool]]:
        while True:
            try:
                return {
                    path.name: (self._hold(path), path.is_dir()) for path in directory.iterdir()
                }
            except FileNotFoundError:
                if not directory.exists():
                    raise

    def _hold(self, path: Path) -> _Inode:
        """Keep a file open, so that no later one is given its inode."""
        descriptor = os.open(path, os.O_RDONLY)
        self._held.callback(os.close, descriptor)
        return _identity(os.fstat(descriptor))


def _local(directory: str) -> Path:
    path = Path(uris.parse(directory)[2])
    if not path.is_dir():
        raise NotADirectoryError(f"DiskProbes does not fit this store: there is no {path} here")
    return path


def _identity(status: os.stat_result) -> _Inode:
    return status.st_dev, status.st_ino
