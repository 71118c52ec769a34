"""Random sequences of calls, each compared with a model of the contract."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import modfs
from modfs.errors import Error
from modfs_conformance.checks.stores.rules._model import Model, Unspecified

SEARCH_SECONDS, SHRINK_SECONDS = 5, 10

# Few enough that calls meet, with one name that is a prefix of another.
_paths = strategies.sampled_from(["a", "ab", "a/a", "a/b", "ab/a", "a/a/a"])
_contents = strategies.sampled_from([b"1", b"", b"2", b"345", b"67890"])
_LIFE = [("write_bytes", b"12"), ("write", "ab", b"3"), ("write", "xb", b"4"), ("remove",)]


def _write(uri: str, mode: str, data: bytes) -> None:
    with modfs.open(uri, mode) as file:
        file.write(data)


def _abort(uri: str, data: bytes) -> None:
    with modfs.open(uri, "wb") as file:
        file.write(data)
        file.flush()
        file.abort()


def _size(uri: str) -> int | None:
    stat = modfs.stat(uri)
    return None if stat.is_dir else stat.size


# The model's methods that are not one modfs function: how each is done, and how it is printed.
_COMPOUND: dict[str, tuple[Callable[..., object], str]] = {
    "write": (_write, "with modfs.open({}, {}) as file: file.write({})"),
    "abort": (_abort, "with modfs.open({}, 'wb') as f: f.write({}); f.flush(); f.abort()"),
    "size": (_size, "None if (stat := modfs.stat({})).is_dir else stat.size"),
}


class _Mismatch(Exception):
    """The store and the model disagree."""


class _OutOfTime(BaseException):
    """Ends the search. Hypothesis would take an `Exception` for a finding."""


def _outcome(function: Callable[..., object], *arguments: object) -> str:
    try:
        return repr(function(*arguments))
    except Error as error:
        return type(error).__name__


class _Search:
    """What lasts from one sequence to the next: the time left, and the shortest failure."""

    def __init__(self, root: str) -> None:
        self.directories = (f"{root}/{number}" for number in itertools.count())
        self.deadline = time.monotonic() + SEARCH_SECONDS
        self.shortest: list[str] = []

    def record(self, failure: list[str]) -> None:
        if not self.shortest:
            self.deadline = time.monotonic() + SHRINK_SECONDS
        if not self.shortest or len(failure) <= len(self.shortest):
            self.shortest = failure


class _Machine(RuleBasedStateMachine):
    def __init__(self, search: _Search) -> None:
        super().__init__()
        if time.monotonic() > search.deadline:
            raise _OutOfTime
        self._search = search
        self._top = next(search.directories)
        self._model = Model(modfs.capabilities(self._top))
        self._lines: list[str] = []
        modfs.mkdir(self._top)

    @initialize(directory=strategies.booleans(), paths=strategies.lists(_paths, max_size=3))
    def plant(self, directory: bool, paths: list[str]) -> None:
        """Start with something, or most calls would only find that nothing is there."""
        if directory:
            self._change("mkdir", ["a"])
        for path in paths:
            self._change("write_bytes", [path], path.encode())

    @rule(call=strategies.sampled_from(["write_bytes", "abort"]), path=_paths, data=_contents)
    def replace(self, call: str, path: str, data: bytes) -> None:
        self._change(call, [path], data)

    @rule(path=_paths, mode=strategies.sampled_from(["wb", "xb", "ab"]), data=_contents)
    def write(self, path: str, mode: str, data: bytes) -> None:
        self._change("write", [path], mode, data)

    @rule(call=strategies.sampled_from(["mkdir", "makedirs"]), path=_paths)
    def make_directory(self, call: str, path: str) -> None:
        self._change(call, [path])

    @rule(call=strategies.sampled_from(["remove", "rmdir", "rmtree"]), path=_paths)
    def delete(self, call: str, path: str) -> None:
        self._change(call, [path])

    @rule(call=strategies.sampled_from(["copy", "rename"]), source=_paths, path=_paths)
    def transfer(self, call: str, source: str, path: str) -> None:
        self._change(call, [source, path])

    @rule(path=_paths, calls=strategies.lists(strategies.sampled_from(_LIFE), max_size=10))
    def dwell(self, path: str, calls: list[tuple[Any, ...]]) -> None:
        """Stay on one name: what a store wrongly remembers shows when a name is used again."""
        for call, *rest in calls:
            self._change(call, [path], *rest)

    @rule(call=strategies.sampled_from(["size", "exists", "listdir", "read_bytes"]), path=_paths)
    def look(self, call: str, path: str) -> None:
        self._call(call, [path])

    @rule(path=_paths, offset=strategies.integers(0, 4), length=strategies.integers(1, 4))
    def read_range(self, path: str, offset: int, length: int) -> None:
        self._call("read_bytes", [path], offset, length)

    def _change(self, call: str, paths: list[str], *rest: object) -> None:
        """Make a call, then compare all that the store holds."""
        with suppress(Unspecified):
            self._call(call, paths, *rest)
            for directory in sorted(self._model.directories):
                self._call("listdir", [directory], keep=False)
            for path in self._model.files:
                self._call("read_bytes", [path], keep=False)

    def _call(self, call: str, paths: list[str], *rest: Any, keep: bool = True) -> None:
        expected = _outcome(getattr(self._model, call), *paths, *rest)
        suffixes = [f"/{path}" if path else "" for path in paths]
        spelt = [f"root + {suffix!r}" if suffix else "root" for suffix in suffixes]
        spelt += map(repr, rest)
        if call in _COMPOUND:
            function, line = _COMPOUND[call][0], _COMPOUND[call][1].format(*spelt)
        else:
            function, line = getattr(modfs, call), f"modfs.{call}({', '.join(spelt)})"
        seen = _outcome(function, *(self._top + suffix for suffix in suffixes), *rest)
        if seen != expected:
            self._search.record([*self._lines, f"{line}  # expected {expected}, seen {seen}"])
            raise _Mismatch
        if keep:
            self._lines.append(line if seen == "None" else f"{line}  # {seen}")


def test_random_calls_match_the_model(root: str, scratch: Path, seed: int) -> None:
    """Any sequence of calls gives the results, the errors and the files that the contract says."""
    search = _Search(root)
    settings = hypothesis.settings(
        max_examples=100,
        stateful_step_count=20,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )

    @hypothesis.seed(seed)
    class Machine(_Machine):
        def __init__(self) -> None:
            super().__init__(search)

    set_hypothesis_home_dir(scratch)  # Its caches would land in the user's directory.
    try:
        run_state_machine_as_test(Machine, settings=settings)
    except (_Mismatch, _OutOfTime):
        pass
    except Flaky:  # To Hypothesis, running out of time looks so too.
        if not search.shortest and time.monotonic() <= search.deadline:
            raise
    finally:
        set_hypothesis_home_dir(None)
    if search.shortest:
        heading = f"The shortest failing sequence found with seed {seed}, from an empty `root`:"
        raise AssertionError("\n    ".join([heading, *search.shortest]))
