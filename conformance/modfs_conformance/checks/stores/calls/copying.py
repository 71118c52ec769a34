"""Copying, renaming and moving, within a store and between it and the local disk."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.abi import (
    COPY_BUFFER_SIZE,
    Entry,
    FileStat,
    FileSystem,
    RandomAccessFile,
    WriteMode,
    WriteOptions,
)
from modfs.errors import (
    AlreadyExists,
    Changed,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    IsADirectory,
    NotADirectory,
    Unavailable,
)
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import MIB, noise
from modfs_conformance.checks.stores._trees import LONG, digest, files_in, write_files
from modfs_conformance.declare import needs

OLD, NEW = b"the old and longer content", b"new"
TREE = {"a": b"1", "empty": b"", "run[1]/b": b"2", "run1/b": b"3", "run1/deep/c d": b"4"}

each_direction = pytest.mark.parametrize("direction", ["within", "upload", "download"])
each_file_call = pytest.mark.parametrize("call", ["copy", "rename", "move"])
each_tree_call = pytest.mark.parametrize("call", ["copytree", "move"])


class Cancelled(Exception):
    """Raised from a progress callback."""


def _ends(direction: str, root: str, scratch: Path) -> tuple[str, str]:
    """Make a directory for sources and one for destinations."""
    here = f"{scratch if direction == 'upload' else root}/from"
    there = f"{scratch if direction == 'download' else root}/to"
    modfs.mkdir(here)
    modfs.mkdir(there)
    return here, there


@each_direction
def test_copy_carries_every_byte(root: str, scratch: Path, direction: str) -> None:
    """A copy of any size equals its source, and the source stays."""
    here, there = _ends(direction, root, scratch)
    sizes = 0, COPY_BUFFER_SIZE - 1, COPY_BUFFER_SIZE, COPY_BUFFER_SIZE + 1, LONG
    files = {str(size): noise(size) for size in sizes}
    write_files(here, files)
    for name in files:
        modfs.copy(f"{here}/{name}", f"{there}/{name}")
    expected = {name: digest(data) for name, data in files.items()}
    assert files_in(there) == expected
    assert files_in(here) == expected


@each_direction
def test_copy_leaves_no_old_tail(root: str, scratch: Path, direction: str) -> None:
    """A short file copied over a long one replaces all of it."""
    here, there = _ends(direction, root, scratch)
    write_files(here, {"short": NEW, "empty": b""})
    write_files(there, {"short": OLD, "empty": OLD})
    for name in ("short", "empty"):
        modfs.copy(f"{here}/{name}", f"{there}/{name}", durable=True)
    assert files_in(there) == {"short": NEW, "empty": b""}


def test_copy_is_independent_of_its_source(root: str) -> None:
    """Changing or removing a source does nothing to its copy."""
    modfs.write_bytes(f"{root}/source", OLD)
    modfs.copy(f"{root}/source", f"{root}/copy")
    mode = "ab" if Capability.APPEND in modfs.capabilities(root) else "wb"
    with modfs.open(f"{root}/source", mode) as file:
        file.write(NEW)
    modfs.remove(f"{root}/source")
    assert files_in(root) == {"copy": OLD}


@each_direction
def test_progress_adds_up_to_the_size(root: str, scratch: Path, direction: str) -> None:
    """A copy's progress never goes back, and ends at the size of the file."""
    here, there = _ends(direction, root, scratch)
    modfs.write_bytes(f"{here}/file", noise(LONG))
    reports: list[tuple[int, int]] = []
    modfs.copy(f"{here}/file", f"{there}/file", progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1] == (LONG, LONG)


def _copy_within(root: str, options: WriteOptions, progress: Callable[[int], None]) -> None:
    source, target = locate(f"{root}/source"), locate(f"{root}/copy")
    target.change(target.fs.copy_from, source.fs, source.path, target.path, options, progress)


@pytest.mark.modfs_safety
@pytest.mark.parametrize("size", [1, 1000, LONG])
def test_size_hint_of_a_copy_may_be_wrong(root: str, size: int) -> None:
    """Whatever `size_hint` says, `copy_from` copies the whole file and reports each byte once."""
    modfs.write_bytes(f"{root}/source", data := noise(size))
    for hint in size, size - 1, size + 1, size // 2, None:
        counts: list[int] = []
        _copy_within(root, WriteOptions(WriteMode.REPLACE, size_hint=hint), counts.append)
        assert (digest(modfs.read_bytes(f"{root}/copy")), sum(counts)) == (digest(data), size)
        modfs.remove(f"{root}/copy")


def test_cancelled_copy_of_a_small_file_leaves_no_litter(root: str) -> None:
    """A small copy that is cancelled is whole or is not there, and leaves nothing to sweep."""

    def cancel(count: int) -> None:
        raise Cancelled

    modfs.write_bytes(f"{root}/source", NEW)
    with pytest.raises(Internal, match="Cancelled"):
        _copy_within(root, WriteOptions(WriteMode.REPLACE, size_hint=len(NEW)), cancel)
    assert files_in(root) in ({"source": NEW}, {"source": NEW, "copy": NEW})
    assert locate(root).sweep(float("-inf"), dry_run=True) == []


@needs(Capability.EXCLUSIVE_CREATE)
@pytest.mark.parametrize("moment", ["before", "meanwhile"])
def test_copy_in_mode_x_never_replaces(root: str, moment: str) -> None:
    """`copy_from` in mode CREATE replaces no file, even one that appears while it copies."""

    def rival(count: int = 0) -> None:
        modfs.write_bytes(f"{root}/copy", OLD)

    modfs.write_bytes(f"{root}/source", NEW)
    if moment == "before":
        rival()
    with suppress(AlreadyExists):  # Progress may be told only once the copy is there.
        _copy_within(root, WriteOptions(WriteMode.CREATE, size_hint=len(NEW)), rival)
        assert moment != "before", "expected AlreadyExists, seen success"
    assert files_in(root) == {"source": NEW, "copy": OLD}


def test_copy_keeps_neither_mode_nor_mtime(root: str, scratch: Path) -> None:
    """A copy is a new file, with neither the permissions nor the age of its source."""
    source = scratch / "source"
    source.write_bytes(OLD)
    source.chmod(0o500)
    os.utime(source, (86400, 86400))
    modfs.copy(source, f"{root}/copy")
    assert modfs.stat(f"{root}/copy").mtime_ns != source.stat().st_mtime_ns
    modfs.copy(f"{root}/copy", scratch / "back")
    assert (scratch / "back").stat().st_mode & 0o111 == 0


@each_file_call
def test_only_the_named_file_is_taken(root: str, call: str) -> None:
    """The names in a copy, a rename or a move are neither patterns nor prefixes."""
    neighbours = {"run1/a.txt": b"1", "run[1]/a.txt.bak": b"2", "run1/b.txt": b"3"}
    write_files(root, {"run[1]/a.txt": NEW, **neighbours})
    getattr(modfs, call)(f"{root}/run[1]/a.txt", f"{root}/run[1]/b.txt")
    source = {"run[1]/a.txt": NEW} if call == "copy" else {}
    assert files_in(root) == {"run[1]/b.txt": NEW, **source, **neighbours}


@each_file_call
def test_onto_the_same_file_nothing_changes(root: str, scratch: Path, call: str) -> None:
    """Copying, renaming or moving a file onto itself, by any spelling or link, changes nothing."""
    uri = f"{root}/directory/file"
    write_files(root, {"directory/file": OLD})
    steps = "/directory", "directory/.", "directory/../directory"
    spellings = [uri, *(f"{root}/{step}/file" for step in steps)]
    location = locate(uri)
    scheme, authority = location.mount.key
    spellings.append(f"{scheme.upper()}://{authority}{location.path}")
    if scheme == "file":
        (scratch / "link").symlink_to(location.path)
        spellings += [location.path, str(scratch / "link")]
    for spelling in spellings:
        getattr(modfs, call)(uri, spelling)
        getattr(modfs, call)(spelling, uri)
        assert files_in(root) == {"directory/file": OLD}, spelling


@each_file_call
def test_parents_are_made_on_request(root: str, call: str) -> None:
    """With `parents=True`, the directories above a destination are made."""
    modfs.write_bytes(f"{root}/source", NEW)
    getattr(modfs, call)(f"{root}/source", f"{root}/a/b/file", parents=True, durable=True)
    assert files_in(f"{root}/a") == {"b/file": NEW}


@each_direction
def test_cancelled_copy_leaves_old_or_new(root: str, scratch: Path, direction: str) -> None:
    """An interrupted copy leaves its source, and its destination either as it was or whole."""
    here, there = _ends(direction, root, scratch)
    data = noise(LONG)
    write_files(here, {"file": data})
    write_files(there, {"file": OLD})

    def cancel(done: int, total: int) -> None:
        if done:
            raise Cancelled

    with pytest.raises(Cancelled):
        modfs.copy(f"{here}/file", f"{there}/file", progress=cancel)
    assert files_in(here) == {"file": digest(data)}
    assert files_in(there) in ({"file": OLD}, {"file": digest(data)})


class _ShortReader(RandomAccessFile):
    """A file that ends, or fails, long before the size that it announced."""

    def __init__(self, size: int, failure: Error | None = None) -> None:
        self.stat = FileStat(size, 0, is_dir=False)
        self.largest_read = 0
        self._failure = failure

    def read_into(self, offset: int, buffer: memoryview) -> int:
        self.largest_read = max(self.largest_read, len(buffer))
        count = max(min(len(buffer), LONG - offset), 0)
        if count < len(buffer) and self._failure:
            raise self._failure
        buffer[:count] = bytes(count)
        return count


class _OneFile(FileSystem):
    def __init__(self, reader: RandomAccessFile) -> None:
        super().__init__("source", "", None)
        self._reader = reader

    def stat(self, path: str) -> FileStat:
        return self._reader.stat

    def list_dir(self, path: str) -> list[Entry]:
        raise NotADirectory("not a directory")

    def open_read(self, path: str) -> RandomAccessFile:
        return self._reader


def _copy_from(reader: RandomAccessFile, uri: str) -> int:
    """Copy from a filesystem that no plugin knows, and return the progress that was reported."""
    source, target = _OneFile(reader), locate(uri)
    counts: list[int] = []
    options = WriteOptions(WriteMode.REPLACE, size_hint=reader.stat.size)
    target.change(target.fs.copy_from, source, "/file", target.path, options, counts.append)
    return sum(counts)


def test_foreign_source_is_copied_once(root: str) -> None:
    """`copy_from` takes a file of any filesystem, and reports each of its bytes once."""
    assert _copy_from(_ShortReader(LONG), f"{root}/file") == LONG
    assert files_in(root) == {"file": digest(bytes(LONG))}


def test_failed_copy_keeps_destination(root: str) -> None:
    """When the source of `copy_from` fails half way, the error comes out and nothing changes."""
    modfs.write_bytes(f"{root}/old", OLD)
    for name in ("old", "new"):
        with pytest.raises(Unavailable):
            _copy_from(_ShortReader(2 * LONG, Unavailable("it went away")), f"{root}/{name}")
    assert files_in(root) == {"old": OLD}


def test_shrinking_source_is_changed(root: str) -> None:
    """When the source of `copy_from` ends early, that is `Changed` and nothing is published."""
    modfs.write_bytes(f"{root}/file", OLD)
    with pytest.raises(Changed):
        _copy_from(_ShortReader(2 * LONG), f"{root}/file")
    assert files_in(root) == {"file": OLD}


def test_copy_reads_in_pieces(root: str) -> None:
    """`copy_from` takes a large source a piece at a time, never all at once."""
    source = _ShortReader(256 * MIB, Unavailable("that is enough"))
    with pytest.raises(Unavailable):
        _copy_from(source, f"{root}/file")
    assert source.largest_read <= 64 * MIB


def test_rename_replaces_the_destination(root: str) -> None:
    """After a rename the old name is gone, and the new one holds the source's bytes alone."""
    write_files(root, {"from/file": NEW, "to/file": OLD})
    modfs.rename(f"{root}/from/file", f"{root}/to/file")
    assert files_in(root) == {"to/file": NEW}
    assert not modfs.exists(f"{root}/from/file")


def test_rename_across_filesystems_points_to_move(root: str) -> None:
    """Renaming to another filesystem is `InvalidArgument`, names `move`, and changes nothing."""
    other = f"memory://{os.urandom(8).hex()}/file"
    modfs.write_bytes(f"{root}/file", OLD)
    with pytest.raises(InvalidArgument, match="move"):
        modfs.rename(f"{root}/file", other)
    assert files_in(root) == {"file": OLD}
    assert not modfs.exists(other)


@each_direction
def test_move_takes_a_file(root: str, scratch: Path, direction: str) -> None:
    """A moved file replaces its destination, and its source is gone."""
    here, there = _ends(direction, root, scratch)
    write_files(here, {"file": NEW})
    write_files(there, {"file": OLD})
    modfs.move(f"{here}/file", f"{there}/file")
    assert (files_in(here), files_in(there)) == ({}, {"file": NEW})


def test_failed_move_keeps_its_source(root: str, scratch: Path) -> None:
    """A move deletes no source until all of it has been copied."""
    write_files(f"{root}/tree", TREE)
    (scratch / "tree/a").mkdir(parents=True)  # In the way of a file.
    with pytest.raises(IsADirectory):
        modfs.move(f"{root}/tree", scratch / "tree")
    assert files_in(f"{root}/tree") == TREE


def test_move_spares_a_source_that_changed(root: str) -> None:
    """A source that is replaced during a move is `Changed`, and is not deleted."""
    modfs.write_bytes(f"{root}/file", OLD)

    def replace(done: int, total: int) -> None:
        if not done:
            modfs.write_bytes(f"{root}/file", NEW)

    with pytest.raises(Changed):
        modfs.move(f"{root}/file", f"memory://{os.urandom(8).hex()}/file", progress=replace)
    assert files_in(root) == {"file": NEW}


@each_tree_call
@each_direction
def test_tree_arrives_whole(root: str, scratch: Path, direction: str, call: str) -> None:
    """A tree arrives with every file and empty directory, and without its neighbours."""
    here, there = _ends(direction, root, scratch)
    neighbours = {"step10/a": OLD, "step1.txt": OLD}
    source = {f"step1/{name}": data for name, data in TREE.items()}
    write_files(here, source | neighbours)
    modfs.mkdir(f"{here}/step1/data")
    getattr(modfs, call)(f"{here}/step1", f"{there}/tree")
    assert files_in(f"{there}/tree") == TREE
    assert modfs.listdir(f"{there}/tree/data") == []
    assert files_in(here) == (neighbours if call == "move" else source | neighbours)
    assert modfs.exists(f"{here}/step1") == (call == "copytree")


@each_tree_call
def test_tree_merges_into_a_directory(root: str, call: str) -> None:
    """A tree replaces the files of the same names in its destination, and leaves the others."""
    write_files(root, {"from/sub/both": NEW, "to/sub/both": OLD, "to/sub/own": OLD})
    getattr(modfs, call)(f"{root}/from", f"{root}/to")
    assert files_in(f"{root}/to") == {"sub/both": NEW, "sub/own": OLD}


@each_tree_call
def test_tree_does_not_go_into_itself(root: str, call: str) -> None:
    """A tree sent into itself is `InvalidArgument`; sent onto itself, it stays as it is."""
    files = {"tree/a": OLD, "tree/sub/b": NEW}
    write_files(root, files)
    for inside in ("tree/new", "tree/sub", "tree/./sub/new"):
        with pytest.raises(InvalidArgument):
            getattr(modfs, call)(f"{root}/tree", f"{root}/{inside}")
    getattr(modfs, call)(f"{root}/tree", f"{root}/./tree")
    assert files_in(root) == files
    getattr(modfs, call)(f"{root}/tree", f"{root}/tree2")
    assert files_in(f"{root}/tree2") == {"a": OLD, "sub/b": NEW}


@each_direction
def test_index_is_copied_last(root: str, scratch: Path, direction: str) -> None:
    """An interrupted tree copy has not published `*.index.json` ahead of its neighbours."""
    here, there = _ends(direction, root, scratch)
    write_files(here, {"a.index.json": NEW, "shard": noise(LONG), "z.index.json": NEW})
    write_files(there, {"a.index.json": OLD})

    def cancel(done: int, total: int) -> None:
        if done > 2 * len(NEW):
            raise Cancelled

    with pytest.raises(Cancelled):
        modfs.copytree(here, there, progress=cancel)
    indexes = {name: data for name, data in files_in(there).items() if name != "shard"}
    assert indexes == {"a.index.json": OLD}


def test_tree_copy_follows_only_links_to_files(root: str, scratch: Path) -> None:
    """A link to a file is copied as that file; any other is an error, and holds back the index."""
    write_files(str(scratch), {"outside/file": OLD, "tree/plain": NEW, "tree/a.index.json": NEW})
    (scratch / "tree/to-file").symlink_to(scratch / "outside/file")
    (scratch / "tree/to-directory").symlink_to(scratch / "outside")
    (scratch / "tree/to-nothing").symlink_to(scratch / "missing")
    with pytest.raises(FailedPrecondition, match="link"):
        modfs.copytree(scratch / "tree", f"{root}/tree")
    assert files_in(f"{root}/tree") == {"plain": NEW, "to-file": OLD}
