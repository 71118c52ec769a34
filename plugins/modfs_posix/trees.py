"""Deleting and syncing whole trees, of any depth.

The walk goes by descriptors. So it meets no limit on the length of a path, and does not follow a
link that is swapped in meanwhile.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from modfs_posix import system

_OPEN_LEVELS = 16
"""Directories further up than this are closed, and found again through `..`."""
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_Visit = Callable[[int | None, str, bool], None]
"""Takes the descriptor of a directory, a name in it, and whether that is a directory too."""


class Failure(NamedTuple):
    path: str
    is_dir: bool
    error: OSError


def remove_tree(path: str) -> list[Failure]:
    """Delete all that can be, and return what is left."""

    def remove(directory: int | None, name: str, is_dir: bool) -> None:
        (os.rmdir if is_dir else os.unlink)(name, dir_fd=directory)

    if stat.S_ISDIR(os.lstat(path).st_mode):
        return _Walk(remove).run(path)
    os.unlink(path)
    return []


def sync_tree(path: str) -> None:
    """Make every file and directory of a tree durable."""

    def sync(directory: int | None, name: str, is_dir: bool) -> None:
        if is_dir or stat.S_ISREG(os.lstat(name, dir_fd=directory).st_mode):
            system.sync_path(name, directory)

    failures = _Walk(sync).run(path)
    for failure in failures:
        if not isinstance(failure.error, PermissionError):
            raise failure.error
    if failures:
        os.sync()  # The only way to reach what we may move, and may not open.


@dataclass
class _Level:
    name: str
    fd: int | None = None
    entries: list[tuple[str, bool]] = field(default_factory=list)
    when_closed: os.stat_result | None = None
    unreadable: OSError | None = None


class _Walk:
    """Visits each directory after all that is in it, and goes on after a failure."""

    def __init__(self, visit: _Visit) -> None:
        self._visit = visit
        self._levels: list[_Level] = []
        self._failures: list[Failure] = []

    def run(self, path: str) -> list[Failure]:
        try:
            self._enter(None, path)
            while self._levels:
                level = self._levels[-1]
                if not level.entries:
                    self._leave()
                    continue
                name, is_dir = level.entries.pop()
                if is_dir:
                    self._enter(level.fd, name)
                else:
                    self._try(level.fd, name, is_dir=False)
        finally:
            for level in self._levels:
                _close(level)
        return self._failures

    def _enter(self, directory: int | None, name: str) -> None:
        self._levels.append(level := _Level(name))
        try:
            level.fd = os.open(name, _DIRECTORY, dir_fd=directory)
            with os.scandir(level.fd) as found:
                level.entries = [(e.name, e.is_dir(follow_symlinks=False)) for e in found]
        except OSError as error:
            level.unreadable = error
        far = self._levels[-_OPEN_LEVELS - 1] if len(self._levels) > _OPEN_LEVELS else None
        if far and far.fd is not None:
            far.when_closed = os.fstat(far.fd)
            _close(far)

    def _leave(self) -> None:
        level = self._levels[-1]
        parent = self._levels[-2] if len(self._levels) > 1 else None
        if parent and parent.fd is None and parent.when_closed:
            parent.fd = os.open("..", _DIRECTORY, dir_fd=level.fd)
            if not os.path.samestat(os.fstat(parent.fd), parent.when_closed):
                raise OSError(errno.ESTALE, "a directory was moved out of the tree meanwhile")
        _close(self._levels.pop())
        self._try(parent.fd if parent else None, level.name, True, level.unreadable)

    def _try(
        self, directory: int | None, name: str, is_dir: bool, cause: OSError | None = None
    ) -> None:
        try:
            self._visit(directory, name, is_dir)
        except FileNotFoundError:
            pass
        except OSError as error:
            path = os.path.join(*(level.name for level in self._levels), name)
            self._failures.append(Failure(path, is_dir, cause or error))


def _close(level: _Level) -> None:
    fd, level.fd = level.fd, None
    if fd is not None:
        os.close(fd)
