"""The table of outcomes: each call, in each situation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

import modfs
from modfs import Capability
from modfs.errors import (
    AlreadyExists,
    DirectoryNotEmpty,
    Error,
    IsADirectory,
    NotADirectory,
    NotFound,
    Unimplemented,
)

OLD, NEW = b"old content", b"new"
OK = None

# Paths in the tree that `_plant` makes.
SITUATIONS = {
    "path-missing": "missing",
    "parent-missing": "missing/child",
    "parent-is-a-file": "file/child",
    "empty-directory": "empty",
    "full-directory": "full",
    "file": "file",
}

Outcome = type[Error] | None


class Either(NamedTuple):
    """An outcome that depends on `IMPLICIT_DIRECTORIES`."""

    real: Outcome
    implicit: Outcome


def _writer(mode: str) -> Callable[[str], None]:
    def write(uri: str) -> None:
        with modfs.open(uri, mode) as file:
            file.write(NEW)

    return write


_NO_PARENT = Either(NotFound, OK)
_FILE_PARENT = Either(NotADirectory, OK)
_BELOW_FILE = Either(NotADirectory, NotFound)
_ON_DIRECTORY = Either(IsADirectory, OK)
_READ = NotFound, NotFound, _BELOW_FILE, IsADirectory, IsADirectory, OK
_WRITE = OK, _NO_PARENT, _FILE_PARENT, _ON_DIRECTORY, _ON_DIRECTORY
_ANY = NotFound, NotFound, _BELOW_FILE, OK, OK, OK
_W = Capability.WRITE

# For each call: how to make it, what it needs, and its outcome in each of the situations.
TABLE: dict[str, tuple[Callable[[str], Any], Capability, tuple[Outcome | Either, ...]]] = {
    "read": (modfs.read_bytes, Capability(0), _READ),
    "map": (modfs.map, Capability.MEMORY_MAP, _READ),
    "write": (_writer("wb"), _W, (*_WRITE, OK)),
    "create": (_writer("xb"), Capability.EXCLUSIVE_CREATE, (*_WRITE, AlreadyExists)),
    "append": (_writer("ab"), Capability.APPEND, (*_WRITE, OK)),
    "stat": (modfs.stat, Capability(0), _ANY),
    "listdir": (modfs.listdir, Capability(0), (*_ANY[:5], NotADirectory)),
    "mkdir": (modfs.mkdir, _W, (*_WRITE[:3], AlreadyExists, AlreadyExists, AlreadyExists)),
    "makedirs": (modfs.makedirs, _W, (OK, OK, _FILE_PARENT, OK, OK, NotADirectory)),
    "remove": (modfs.remove, _W, _READ),
    "rmdir": (modfs.rmdir, _W, (*_ANY[:4], DirectoryNotEmpty, NotADirectory)),
    "rmtree": (modfs.rmtree, _W, _ANY),
}


def _plant(root: str) -> None:
    modfs.mkdir(f"{root}/empty")
    modfs.mkdir(f"{root}/full")
    modfs.write_bytes(f"{root}/file", OLD)
    modfs.write_bytes(f"{root}/full/inner", OLD)


def _files(root: str) -> dict[str, bytes]:
    uris = [f"{directory}/{name}" for directory, _, names in modfs.walk(root) for name in names]
    return {uri.removeprefix(f"{root}/"): modfs.read_bytes(uri) for uri in uris}


class Outcomes:
    """Needs a fixture `root`: the URI of an empty directory."""

    @pytest.mark.parametrize("situation", SITUATIONS)
    @pytest.mark.parametrize("call", TABLE)
    def test_outcome(self, root: str, call: str, situation: str) -> None:
        function, needs, outcomes = TABLE[call]
        capabilities = modfs.capabilities(root)
        expected = outcomes[list(SITUATIONS).index(situation)]
        if isinstance(expected, Either):
            flat = Capability.IMPLICIT_DIRECTORIES in capabilities
            expected = expected.implicit if flat else expected.real
        if needs not in capabilities:
            expected = Unimplemented
        _plant(root)
        files = _files(root)
        name = SITUATIONS[situation]
        uri = f"{root}/{name}"

        if expected is not None:
            with pytest.raises(Error) as raised:
                function(uri)
            assert (type(raised.value), raised.value.uri) == (expected, uri)
        elif call in ("write", "create", "append"):
            function(uri)
            files[name] = (files.get(name, b"") if call == "append" else b"") + NEW
        elif call in ("mkdir", "makedirs"):
            function(uri)
            assert modfs.is_dir(uri)
        elif call in ("remove", "rmdir", "rmtree"):
            function(uri)
            assert not modfs.exists(uri)
            files = {key: data for key, data in files.items() if key.split("/")[0] != name}
        elif call == "stat":
            assert function(uri).is_dir == (name != "file")
        elif call == "listdir":
            assert function(uri) == (["inner"] if name == "full" else [])
        else:
            assert bytes(function(uri)) == OLD
        assert _files(root) == files
