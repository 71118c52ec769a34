"""Other processes, with this one's plugins and options."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Self

from modfs.files.travel import Setup


class Child:
    """Calls a module-level function in a fresh interpreter. Leaving the block kills it."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._results, sender = context.Pipe(duplex=False)
        call = pickle.dumps((function, args))  # Unpickled only once the plugins are loaded.
        self._process = context.Process(target=_run, args=(sender, Setup.capture(), call))
        self._process.start()
        sender.close()

    def result(self) -> Any:
        """Wait, and return what the function did or raise what it raised.

        A child that died first is `ChildProcessError`.
        """
        try:
            succeeded, value = self._results.recv()
        except EOFError:
            self._process.join()
            raise ChildProcessError(f"the child died, status {self._process.exitcode}") from None
        if not succeeded:
            raise value
        return value

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._results.close()


def elsewhere(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, as called by another process."""
    with Child(function, *args) as child:
        return child.result()


def die() -> NoReturn:
    """End this process as `kill -9` does."""
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("SIGKILL did not end the process")


def _run(results: Connection, setup: Setup, call: bytes) -> None:
    try:
        setup.apply()
        function, args = pickle.loads(call)
        results.send((True, function(*args)))
    except Exception as error:
        error.add_note(f"In the child process:\n{traceback.format_exc()}")
        results.send((False, error))
