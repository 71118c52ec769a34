"""Other processes, with this one's plugins and options."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from multiprocessing import forkserver, get_context, util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from modfs.files.travel import Setup

_SECONDS_TO_EXIT = 1.0
_SECONDS_FOR_HANDLERS = 10.0
_IMPORTED_ONCE = [__name__, "modfs.checkpoint", "numpy.random", "numpy.testing", "pytest"]
_socket_directory: Path | None = None


class Child(AbstractContextManager["Child"]):
    """Calls a function in another process. Leaving the block kills it.

    That is an interpreter that has never used a plugin, and needs a module-level function. With
    `fork`, it is a copy of this process. With `exits`, it ends as a program does, by running its
    exit handlers and finalizers, which others skip.
    """

    def __init__(
        self, function: Callable[..., Any], *args: Any, fork: bool = False, exits: bool = False
    ) -> None:
        call = partial(function, *args)
        if not fork:  # It is unpickled only once the plugins are loaded.
            call = partial(_set_up_and_call, Setup.capture(), pickle.dumps(call))
        method = "fork" if fork else "spawn" if exits else _start_method(_socket_directory)
        context: Any = get_context(method)
        self._results, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(sender, call))
        self._seconds_to_exit = _SECONDS_FOR_HANDLERS if exits else _SECONDS_TO_EXIT * fork
        with warnings.catch_warnings(action="ignore"):  # Forking beside threads is the point.
            self._process.start()
        sender.close()

    def has_ended(self) -> bool:
        """Whether `result` would return or raise at once."""
        return bool(self._results.poll())

    def result(self) -> Any:
        """Wait, and return what the function did or raise what it raised.

        A child that died first is `ChildProcessError`.
        """
        try:
            succeeded, value = self._results.recv()
        except EOFError:
            self._process.join()
            raise ChildProcessError(f"the child died, status {self._process.exitcode}") from None
        self._process.join(self._seconds_to_exit)  # What it does to files as it exits counts too.
        if not succeeded:
            raise value
        return value

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        self._results.close()


def elsewhere(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, as called by another process."""
    with Child(function, *args) as child:
        return child.result()


def die() -> NoReturn:
    """End this process as `kill -9` does."""
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("SIGKILL did not end the process")


def fork_and_exit() -> None:
    """Fork a child that at once calls `sys.exit`, and wait for it. For a `Child` that `exits`."""
    with warnings.catch_warnings(action="ignore"):  # Forking beside threads is the point.
        pid = os.fork()
    if pid == 0:
        sys.exit()
    deadline = time.monotonic() + _SECONDS_FOR_HANDLERS
    while os.waitpid(pid, os.WNOHANG)[0] == 0:
        if time.monotonic() > deadline:  # A library waits for a thread that the child lacks.
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def start_quickly(directory: Path) -> None:
    """Have later children come from one fork server, which keeps its socket in `directory`.

    They then share its imports, which take longer than most checks, and its environment.
    """
    global _socket_directory
    _socket_directory = directory


@cache
def _start_method(socket_directory: Path | None) -> str:
    if socket_directory is None:
        return "spawn"
    usual, tempfile.tempdir = tempfile.tempdir, str(socket_directory)
    try:
        util.get_temp_dir()  # It is made once, and a killed process would leave it behind.
    finally:
        tempfile.tempdir = usual
    forkserver.set_forkserver_preload(_IMPORTED_ONCE)
    try:
        forkserver.ensure_running()
    except OSError:  # The path is too long for a socket.
        return "spawn"
    return "forkserver"


def _set_up_and_call(setup: Setup, call: bytes) -> Any:
    setup.apply()
    return pickle.loads(call)()


def _run(results: Connection, call: Callable[[], Any]) -> None:
    try:
        results.send((True, call()))
    except Exception as error:
        error.add_note(f"In the child process:\n{traceback.format_exc()}")
        results.send((False, error))
