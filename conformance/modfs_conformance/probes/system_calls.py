"""Standing between a plugin and the operating system, in every thread of this process."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

SYNCING = "os.fsync", "os.fdatasync", "fcntl.fcntl"
MOVING_DATA = (
    *("builtins.open", "io.open", "os.open", "os.listdir", "os.scandir"),
    *("os.read", "os.pread", "os.preadv", "os.write", "os.pwrite", "os.writev"),
    *("os.copy_file_range", "os.rename", "os.replace", "os.link"),
    *("os.mkdir", "os.rmdir", "os.unlink", "os.remove"),
)
LOOKING = "os.stat", "os.lstat"
_F_FULLFSYNC = 51  # How macOS syncs. No other system has a command with this number.
_fstat = os.fstat


@contextmanager
def intercepted(names: Iterable[str], before: Callable[[Any], None]) -> Iterator[None]:
    """Call `before` with the path or descriptor that each of these functions is about to get.

    What it raises, the function raises. A call that native code makes is not seen.
    """
    with ExitStack() as stack:
        # A module that is imported during the block may keep what it finds here.
        hooks = [before]
        stack.callback(hooks.clear)
        for name in names:
            module, _, attribute = name.partition(".")
            if real := getattr(__import__(module), attribute, None):
                stack.enter_context(mock.patch(name, _preceded(real, hooks)))
        yield


def is_file(descriptor: int) -> bool:
    """Whether a descriptor is that of a regular file."""
    return stat.S_ISREG(_fstat(descriptor).st_mode)


def _preceded(real: Callable[..., Any], hooks: list[Callable[[Any], None]]) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **keywords: Any) -> Any:
        if args and (real.__name__ != "fcntl" or args[1] == _F_FULLFSYNC):
            for hook in hooks:
                hook(args[0].fileno() if hasattr(args[0], "fileno") else args[0])
        return real(*args, **keywords)

    return call
