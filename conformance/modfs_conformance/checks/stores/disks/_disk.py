"""Doing to a disk what modfs has no call for, and imitating mounts that this machine lacks."""

from __future__ import annotations

import errno
import fcntl
import functools
import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn, ParamSpec
from unittest import mock

from modfs_conformance.checks.stores._content import MIB
from modfs_conformance.probes.system_calls import intercepted

SPILLED = 9 * MIB
"""More than an appender is likely to hold in memory."""

_P = ParamSpec("_P")


class _NoLinks(Exception):
    pass


def link(path: Path, target: str | Path) -> None:
    """Make a symbolic link, in a check that is marked `with_links`."""
    try:
        path.symlink_to(target)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise _NoLinks from error
        raise


def with_links(check: Callable[_P, None]) -> Callable[_P, None]:
    """On a mount that has no links, the check's rule cannot be broken."""

    @functools.wraps(check)
    def run(*args: _P.args, **keywords: _P.kwargs) -> None:
        with suppress(_NoLinks):
            check(*args, **keywords)

    return run


@contextmanager
def imitating(name: str, imitation: Callable[..., Any]) -> Iterator[None]:
    """Replace a function such as `os.link`, if this system has it. The real one is passed first."""
    module, _, attribute = name.partition(".")
    real = getattr(importlib.import_module(module), attribute, None)
    with mock.patch(name, functools.partial(imitation, real)) if real else nullcontext():
        yield


def fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))


def failing(
    names: Iterable[str], number: int, when: Callable[[Any], bool] = lambda subject: True
) -> AbstractContextManager[None]:
    """Make these functions raise an errno, `when` that is true of their path or descriptor."""

    def check(subject: object) -> None:
        if when(subject):
            fail(number)

    return intercepted(names, check)


def is_writable(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def inode(subject: int | Path) -> tuple[int, int]:
    status = os.stat(subject)
    return status.st_dev, status.st_ino
