"""Putting a failure into words: what was expected, what was seen, and where."""

from __future__ import annotations

import itertools
import operator
import os
import reprlib
import textwrap
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import modfs

_BYTES_SHOWN = 40
_LINE_LIMIT = 400
_OURS = str(Path(__file__).parents[1]) + os.sep
_CORE = str(Path(modfs.__file__).parent) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxlist = self.maxtuple = self.maxset = self.maxdict = 8
        self.maxstring = 300
        self.maxother = 200

    def repr_bytes(self, data: bytes | bytearray, level: int) -> str:
        if len(data) <= _BYTES_SHOWN:
            return repr(bytes(data))
        return f"<{len(data):,} bytes: {bytes(data[:8])!r}...>"

    repr_bytearray = repr_bytes

    def repr_ndarray(self, array: Any, level: int) -> str:
        return f"<{array.dtype} array of shape {array.shape}>"

    def repr_type(self, cls: type, level: int) -> str:
        return cls.__name__


def brief(value: object) -> str:
    """Return a repr of one short line, however large the value."""
    return _Brief().repr(value).replace("\n", " ")


def inequality(seen: Any, expected: Any) -> list[str]:
    """Explain `assert seen == expected`, in the form that pytest's hook returns."""
    lines = ["seen == expected", f"expected: {brief(expected)}", f"seen:     {brief(seen)}"]
    if type(seen) is not type(expected):
        return lines
    if isinstance(seen, bytes):
        at = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, seen, expected)))
        lines.append(f"they differ from byte {at:,} on")
    elif isinstance(seen, list | set | dict):
        ours, theirs = (x.items() if isinstance(x, dict) else x for x in (seen, expected))
        for word, these, those in ("missing:", theirs, ours), ("extra:", ours, theirs):
            present = set(map(repr, those))
            if odd := [item for item in these if repr(item) not in present]:
                lines.append(f"{word:9} {brief(odd)}" + (f" ({len(odd)})" if len(odd) > 8 else ""))
    return lines


def failure(error: BaseException) -> str:
    """Describe an exception: what it says, the line of the check, and the plugin's own frames."""
    said = "".join(traceback.format_exception_only(error)).rstrip()
    if isinstance(error, AssertionError):
        said = said.removeprefix("AssertionError: ").replace("assert seen == expected\n", "")
        said = textwrap.dedent(said)
    said = said.removeprefix("modfs.errors.").removeprefix("Failed: ")
    if isinstance(error, BaseExceptionGroup):
        said += "".join(f"\n{failure(member)}" for member in error.exceptions)

    frames = traceback.extract_tb(error.__traceback__)
    in_check = [frame for frame in frames if frame.filename.startswith(f"{_OURS}checks")]
    origin = error
    while isinstance(origin, modfs.Error) and origin.__cause__ and origin.__cause__.__traceback__:
        origin = origin.__cause__
        frames += traceback.extract_tb(origin.__traceback__)
    return (
        section("What happened", said.splitlines())
        + section("In the check", _places(in_check[-3:]))
        + section("In the plugin", _places(_below_the_core(frames)[-4:]))
    )


def section(title: str, lines: Iterable[str]) -> str:
    """Return indented lines under a title, or nothing if there are none."""
    body = "".join(f"  {_clipped(line)}\n" for line in lines)
    return body and f"{title}:\n{body}"


def _clipped(line: str) -> str:
    return line if len(line) <= _LINE_LIMIT else f"{line[:_LINE_LIMIT]}..."


def _below_the_core(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Keep the frames of the plugin that modfs called, without those of its libraries."""
    core = [at for at, frame in enumerate(frames) if frame.filename.startswith(_CORE)]
    below = frames[core[0] :] if core else []
    called = [
        frame
        for frame in below
        if not frame.filename.startswith((_CORE, _OURS, "<"))
        and os.path.dirname(frame.filename) != _STANDARD_LIBRARY
    ]
    home = os.path.dirname(called[0].filename) if called else ""
    return [frame for frame in called if os.path.dirname(frame.filename) == home]


def _places(frames: list[traceback.FrameSummary]) -> list[str]:
    return [f"{f.filename.removeprefix(_OURS)}:{f.lineno}: {f.line}" for f in frames]
