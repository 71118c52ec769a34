"""Stopping a command cleanly, in every thread, on Ctrl-C, SIGTERM or a lost terminal."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import click

_REASONS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", signal.SIGHUP: "hung up"}
_GRACE_SECONDS = 5
_received: list[signal.Signals] = []


def check() -> None:
    """Raise in this thread if the command was told to stop, which only the main thread hears."""
    if _received:
        raise KeyboardInterrupt


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Unwind the block on a signal, so that unfinished files are discarded, and then fail."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watchdog = threading.Timer(_GRACE_SECONDS, _give_up)
    watchdog.daemon = True

    def stop(number: int, frame: object) -> None:
        if not _received:  # A second signal would cut the cleaning short.
            _received.append(signal.Signals(number))
            watchdog.start()
            raise KeyboardInterrupt

    heeded = [number for number in _REASONS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    except KeyboardInterrupt:
        number = _received[0] if _received else signal.SIGINT
        failure = click.ClickException(_REASONS[number])
        failure.exit_code = 128 + number  # type: ignore[misc]
        raise failure from None
    finally:
        watchdog.cancel()
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _give_up() -> None:
    """Leave without a thread that waits on a silent store. What it wrote is not published."""
    for number in _received:
        show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""
        try:
            os.write(2, f"{show_cursor}modfs: {_REASONS[number]}\n".encode())
        finally:
            os._exit(128 + number)
