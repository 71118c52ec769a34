"""Making the whole way to a directory durable. Whoever made a part of it may not have synced it."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Hashable, Iterator

from modfs_posix import system

_REMEMBERED = 4096
# Names that are known to be durable: the state of the directory that holds each, and of what it
# names. Making or moving a name changes both, so while either is as it was, the name is too.
_durable: dict[str, tuple[Hashable, Hashable]] = {}


def sync_way_to(directory: str) -> None:
    """Sync, from the top down, each directory on the way whose name for the next may be new."""
    for path, states in reversed(list(_names_on_way_to(directory))):
        known = _durable.get(path, (None, None))
        if known[0] != states[0] and known[1] != states[1]:
            try:
                system.sync_path(os.path.dirname(path) or ".")
            except OSError as error:  # What is above need not be ours to read, or to change.
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise
        _remember(path, states)


def sync_name(path: str) -> None:
    """Make the name of a directory that we have just made durable."""
    states = _state(os.stat(os.path.dirname(path))), _state(os.lstat(path))
    system.sync_path(os.path.dirname(path))
    _remember(path, states)


def forget() -> None:
    _durable.clear()


def _names_on_way_to(directory: str) -> Iterator[tuple[str, tuple[Hashable, Hashable]]]:
    """Yield each name up to the top of its mount, and those that a link among them leads by."""
    pending, seen = [directory], set()
    while pending:
        path = pending.pop().rstrip("/")
        if not path or path in seen:
            continue
        seen.add(path)
        parent, name = os.path.split(path)
        if name in (".", ".."):
            pending.append(parent)
            continue
        try:
            holder, named = os.stat(parent or "."), os.lstat(path)
        except (FileNotFoundError, PermissionError):
            continue  # A link in /proc works, wherever its text may lead.
        if holder.st_dev == named.st_dev:
            yield path, (_state(holder), _state(named))
            pending.append(parent)
        if stat.S_ISLNK(named.st_mode):
            pending.append(os.path.join(parent, os.readlink(path)))


def _state(found: os.stat_result) -> Hashable:
    return found.st_dev, found.st_ino, found.st_ctime_ns


def _remember(path: str, states: tuple[Hashable, Hashable]) -> None:
    if len(_durable) >= _REMEMBERED and path not in _durable:
        forget()
    _durable[path] = states
