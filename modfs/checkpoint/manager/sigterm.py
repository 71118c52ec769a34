"""Turning SIGTERM into a flag, for as long as anyone watches it."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

from modfs.errors import FailedPrecondition

_watches: list[SigtermWatch] = []
_previous: Any = signal.SIG_DFL


class SigtermWatch:
    """While it is open, SIGTERM sets `received` and does nothing else."""

    def __init__(self) -> None:
        global _previous
        if threading.current_thread() is not threading.main_thread():
            raise FailedPrecondition("only the main thread can start to watch SIGTERM")
        self.received = False
        _watches.append(self)
        if (handler := signal.signal(signal.SIGTERM, _set_flags)) is not _set_flags:
            _previous = signal.SIG_DFL if handler is None else handler

    def close(self) -> None:
        if self in _watches:
            _watches.remove(self)
            if not _watches and threading.current_thread() is threading.main_thread():
                _restore()


def _set_flags(number: int, frame: FrameType | None) -> None:
    if not _watches:  # The last was closed by a thread that could not take this handler away.
        _restore()
        signal.raise_signal(number)
    for watch in _watches:
        watch.received = True


def _restore() -> None:
    if signal.getsignal(signal.SIGTERM) is _set_flags:
        signal.signal(signal.SIGTERM, _previous)


def _stop_watching() -> None:
    """A forked worker never asks for the flag, and its parent must be able to terminate it."""
    _watches.clear()
    _restore()


os.register_at_fork(after_in_child=_stop_watching)
