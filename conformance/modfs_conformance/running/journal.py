"""A record of the calls that a check makes. It is a file, so that it outlives a crash."""

from __future__ import annotations

import functools
import inspect
import io
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import modfs
from modfs.abi import COPY_BUFFER_SIZE
from modfs.files.streams import TextWriter, Writer
from modfs_conformance.running.explain import brief

_WRITER_METHODS = "write", "tell", "flush", "sync", "abort", "close", "__exit__"
_READER_METHODS = "read", "read1", "readinto", "readline", "seek", "tell"
_CALLS_SHOWN = 15
_write = os.write  # Some checks make `os.write` fail.


class _Reader(io.BufferedReader):
    """Unlike its base, this can have its methods replaced."""


class Journal:
    """Each call adds a line as it starts and another as it ends, under one key."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._numbers = itertools.count()
        self._thread = threading.local()
        self.recording = False

    def install(self) -> None:
        """Record modfs's public functions and file objects, for the rest of this process."""
        from modfs import checkpoint

        modfs.open = _with_recordable_readers(modfs.open)
        for module in modfs, checkpoint:
            for name in module.__all__:
                if inspect.isfunction(function := getattr(module, name)):
                    label = f"{module.__name__.removeprefix('modfs.')}.{name}"
                    recorded = self._recorded(function, functools.partial(_spell, label))
                    recorded.__module__ = module.__name__  # Where pickle is to find it.
                    setattr(module, name, recorded)
        files = {Writer: _WRITER_METHODS, TextWriter: _WRITER_METHODS, _Reader: _READER_METHODS}
        for cls, methods in files.items():
            for name in methods:
                spell = functools.partial(_spell_method, name)
                setattr(cls, name, self._recorded(getattr(cls, name), spell))

    def _recorded(
        self, function: Callable[..., Any], spell: Callable[..., str]
    ) -> Callable[..., Any]:
        @functools.wraps(function)
        def record(*args: Any, **keywords: Any) -> Any:
            if not self.recording or getattr(self._thread, "in_call", False):
                return function(*args, **keywords)
            key = f"{os.getpid()}.{next(self._numbers)}"
            self._write(key, spell(*args, **keywords))
            self._thread.in_call = True
            try:
                result = function(*args, **keywords)
            except BaseException as error:
                self._write(key, f" raised {type(error).__name__}")
                raise
            finally:
                self._thread.in_call = False
            silent = result is None or isinstance(result, io.IOBase)
            self._write(key, "" if silent else f" -> {brief(result)}")
            return result

        return record

    def _write(self, key: str, text: str) -> None:
        _write(self._descriptor, f"{key}\t{text}\n".encode(errors="backslashreplace"))


def last_calls(path: Path) -> list[str]:
    """Return the end of a journal, one call to a line."""
    calls: dict[str, list[str]] = {}
    for line in path.read_text("utf-8", "replace").split("\n"):
        key, tab, text = line.partition("\t")
        if tab:
            calls.setdefault(key, []).append(text)
    lines = [start + (end[0] if end else " did not return") for start, *end in calls.values()]
    if len(lines) > _CALLS_SHOWN + 1:
        return [f"({len(lines) - _CALLS_SHOWN} earlier calls)", *lines[-_CALLS_SHOWN:]]
    return lines


def _with_recordable_readers(opener: Callable[..., Any]) -> Any:
    @functools.wraps(opener)
    def open_recordably(*args: Any, **keywords: Any) -> Any:
        file = opener(*args, **keywords)
        return _Reader(file.detach(), COPY_BUFFER_SIZE) if type(file) is io.BufferedReader else file

    return open_recordably


def _spell(name: str, /, *args: Any, **keywords: Any) -> str:
    spelt = [*map(brief, args), *(f"{key}={brief(value)}" for key, value in keywords.items())]
    return f"{name}({', '.join(spelt)})"


def _spell_method(name: str, file: Any, /, *args: Any, **keywords: Any) -> str:
    subject = f"<{file.mode} {os.path.basename(file.name)!r}>"
    if name == "__exit__":
        return f"{subject} leaves its block" + (f" with {args[0].__name__}" if args[0] else "")
    return _spell(f"{subject}.{name}", *args, **keywords)
