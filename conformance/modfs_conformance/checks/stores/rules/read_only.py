"""Checks that need no writing: each asks one question two ways, of whatever tree it is given."""

from __future__ import annotations

import itertools
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.abi import Entry
from modfs.errors import IsADirectory, NotADirectory, NotFound, OutOfRange, Unimplemented
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import (
    MIB,
    NEW,
    assert_checksum_fits,
    assert_same,
    is_flat,
    refused,
)
from modfs_conformance.declare import lacks, needs

# The tree may be huge, so the checks take a sample from the top of it.
_DIRECTORIES = 12
_ENTRIES = 16
_BYTES = 2 * MIB


def _listings(tree: str) -> Iterator[tuple[str, list[Entry]]]:
    pending = deque([tree])
    for _ in range(_DIRECTORIES):
        if not pending:
            return
        directory = pending.popleft()
        entries = sorted(locate(directory).list_dir(), key=lambda entry: entry.name)
        yield directory, entries
        pending += (f"{directory}/{e.name}" for e in entries if e.is_dir and not e.is_link)


def _files(tree: str) -> dict[str, int]:
    """Return the sizes of a sample of files, by URI."""
    uris = (
        f"{directory}/{entry.name}"
        for directory, entries in _listings(tree)
        for entry in entries
        if not entry.is_dir and not entry.is_link
    )
    sizes = {uri: modfs.stat(uri).size for uri in itertools.islice(uris, _ENTRIES)}
    assert sizes, f"the tree must have a file within its first {_DIRECTORIES} directories"
    return sizes


def _absent(tree: str) -> str:
    return f"{tree}/absent-{uuid.uuid4().hex}"


def test_what_is_listed_is_found(tree: str) -> None:
    """What a listing names, once each, `stat` finds, of the same kind and size."""
    assert modfs.is_dir(tree)
    assert modfs.listdir(tree), "the tree must not be empty"
    for directory, entries in _listings(tree):
        assert len({(entry.name, entry.is_dir) for entry in entries}) == len(entries), directory
        assert modfs.listdir(directory) == sorted({entry.name for entry in entries})
        files = {entry.name for entry in entries if not entry.is_dir}
        for entry in [entry for entry in entries if not entry.is_link][:_ENTRIES]:
            stat = modfs.stat(f"{directory}/{entry.name}")
            assert stat.is_dir == (entry.name not in files), entry.name
            if entry.stat and not entry.is_dir:
                assert entry.stat.size == stat.size, entry.name


def test_file_is_as_long_as_stat_says(tree: str) -> None:
    """A file gives as many bytes as `stat` says, by every way of reading it."""
    for uri, size in _files(tree).items():
        start = max(size - _BYTES, 0)
        data = modfs.read_bytes(uri, start)
        assert start + len(data) == size, uri
        with modfs.open(uri, "rb") as file:
            assert file.seek(0, os.SEEK_END) == size, uri
            file.seek(start)
            assert_same(file.read(), data, uri)
        if not start:
            assert_checksum_fits(modfs.stat(uri), data)


def test_ranges_agree_with_the_whole(tree: str) -> None:
    """A range holds the bytes that a longer read has there, and is short only at the end."""
    for uri, size in _files(tree).items():
        data = modfs.read_bytes(uri, 0, min(size, _BYTES))
        third = len(data) // 3
        assert_same(modfs.read_bytes(uri, third, third), data[third : 2 * third], uri)
        with closing(locate(uri).open_read()) as file:
            buffer = bytearray(len(data) - third)
            assert file.read_into(third, memoryview(buffer)) == len(buffer), uri
            assert_same(bytes(buffer), data[third:], uri)
            assert file.read_into(size + 1, memoryview(bytearray(1))) == 0, uri


def test_reading_past_the_end_is_out_of_range(tree: str) -> None:
    """A length that goes past the end is OutOfRange, with the bytes that were there."""
    for uri, size in _files(tree).items():
        start = max(size - 3, 0)
        with pytest.raises(OutOfRange) as raised:
            modfs.read_bytes(uri, start, 10)
        assert raised.value.data == modfs.read_bytes(uri, start, size - start), uri


@needs(Capability.MEMORY_MAP)
def test_map_agrees_with_reading(tree: str) -> None:
    """With MEMORY_MAP, a map is read-only and holds the bytes that a read gives."""
    for uri, size in _files(tree).items():
        if size:
            view = modfs.map(uri)
            assert (view.nbytes, view.readonly) == (size, True), uri
            assert_same(bytes(view[:_BYTES]), modfs.read_bytes(uri, 0, min(size, _BYTES)), uri)


def test_walk_and_glob_agree_with_listings(tree: str) -> None:
    """`walk` and `glob` see what `listdir` does."""
    listings = list(_listings(tree))
    for directory, entries in listings:
        names = sorted({entry.name for entry in entries})
        assert modfs.glob(f"{modfs.escape(directory)}/*") == [f"{directory}/{n}" for n in names]
    # A flat store walks by listing all that is below, so a large tree is not walked from its top.
    top, entries = listings[0 if len(listings) < _DIRECTORIES else -1]
    directories = [entry.name for entry in entries if entry.is_dir]
    files = [entry.name for entry in entries if not entry.is_dir]
    assert next(iter(modfs.walk(top))) == (top, directories, files)


def test_wrong_paths_have_their_outcomes(tree: str) -> None:
    """A missing path, a directory that is read and a file that is listed each raise their error."""
    absent, file = _absent(tree), next(iter(_files(tree)))
    for call in (modfs.stat, modfs.read_bytes, modfs.open, modfs.listdir):
        for uri in (absent, f"{absent}/child"):
            with refused(NotFound, uri):
                call(uri)
        with refused(NotFound if is_flat(tree) else NotADirectory):
            call(_absent(file))
    with refused(IsADirectory, tree):
        modfs.read_bytes(tree)
    parent, _, name = file.rpartition("/")
    if not any(entry.is_dir and entry.name == name for entry in locate(parent).list_dir()):
        with refused(NotADirectory, file):
            modfs.listdir(file)


def test_file_is_copied_to_a_local_disk(tree: str, scratch: Path) -> None:
    """A copy to another scheme holds the bytes that a read gives."""
    for uri, size in _files(tree).items():
        if size <= _BYTES:
            modfs.copy(uri, scratch / "copy")
            assert_same((scratch / "copy").read_bytes(), modfs.read_bytes(uri), uri)


_WRITES: dict[str, Callable[[str, str], object]] = {
    "write": lambda file, new: modfs.open(new, "wb"),
    "create": lambda file, new: modfs.open(new, "xb"),
    "append": lambda file, new: modfs.open(new, "ab"),
    "write_bytes": lambda file, new: modfs.write_bytes(new, NEW),
    "mkdir": lambda file, new: modfs.mkdir(new),
    "makedirs": lambda file, new: modfs.makedirs(new),
    "copy": lambda file, new: modfs.copy(file, new),
    "rename": lambda file, new: modfs.rename(file, new),
    # These aim at a name that is not there, so that even a wrong success destroys nothing.
    "remove": lambda file, new: modfs.remove(new),
    "rmdir": lambda file, new: modfs.rmdir(new),
    "rmtree": lambda file, new: modfs.rmtree(new),
}


@lacks(Capability.WRITE)
@pytest.mark.parametrize("call", _WRITES)
def test_undeclared_write_is_refused(tree: str, call: str) -> None:
    """Without WRITE, every call that would change the store is Unimplemented."""
    file, new = next(iter(_files(tree))), _absent(tree)
    with refused(Unimplemented):
        _WRITES[call](file, new)
    assert (modfs.exists(file), modfs.exists(new)) == (True, False)
