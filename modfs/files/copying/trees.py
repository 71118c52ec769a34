"""Copying and moving whole trees."""

from __future__ import annotations

import errno
import posixpath
from contextlib import suppress
from typing import NamedTuple

from modfs import uri as uris
from modfs.abi import Capability, Entry, FileStat
from modfs.errors import (
    Changed,
    DirectoryNotEmpty,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotADirectory,
    NotFound,
    PermissionDenied,
    Unimplemented,
)
from modfs.files.content import prepare_write
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.one import copy_file, is_same, rename_with
from modfs.files.copying.order import COMMITTING, COPY_ORDER, DELETION_ORDER, in_order, is_index
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.threads import map_in_threads
from modfs.uri import URILike

# These concern one entry, so the rest of the tree is still worth copying.
_LOCAL_TROUBLE = FailedPrecondition, InvalidArgument, NotFound, PermissionDenied


def copytree(
    src: URILike,
    dst: URILike,
    *,
    parents: bool = False,
    durable: bool = False,
    progress: Progress | None = None,
) -> None:
    """Copy what is in one directory into another, between any two schemes.

    Links to files are followed. Any other link, and any entry that cannot be copied, is an error
    once the rest is done. A checkpoint's index is copied after its shards, and never without them.

    Args:
        src: The directory to copy.
        dst: The directory to fill. It is made if it is missing, and files that `src` lacks stay.
        parents: Whether to make the missing directories above `dst`.
        durable: Whether the copies must survive a power loss once this returns.
        progress: Called with the bytes done and the bytes in all, from any thread. An exception
            from it cancels the call.

    Raises:
        NotFound: `src` is missing, or the parent of `dst` is.
        NotADirectory: `src` or `dst` is a file.
        InvalidArgument: `dst` lies inside `src`.
        FailedPrecondition: An entry is a link to a directory or to nothing.
        Changed: A checkpoint was replaced during the copy.
    """
    source, target = locate(src), locate(dst)
    tree = Tree(source)
    existing = target.stat_if_any()
    if not _overlaps(source, target, existing, tree):
        prepare_write(target, Capability.WRITE, parents, durable)
        tree.copy_to(target, existing, durable, progress)


def move(
    src: URILike,
    dst: URILike,
    *,
    parents: bool = False,
    durable: bool = False,
    progress: Progress | None = None,
) -> None:
    """Move a file or a tree to a new name, between any two schemes.

    This renames where it can. Otherwise it copies, and deletes a source only once all the copies
    are durable, and only if the source has not changed since.

    Args:
        src: The file or directory to move.
        dst: Its new name, not a directory to put it in. A tree merges into a directory there.
        parents: Whether to make the missing directories above `dst`.
        durable: Whether a rename too must survive a power loss once this returns.
        progress: Called with the bytes copied and the bytes in all, as for `copytree`.

    Raises:
        NotFound: `src` is missing, or the parent of `dst` is.
        InvalidArgument: `dst` lies inside `src`.
        FailedPrecondition: A file would replace a directory or the reverse, or a link in a tree
            cannot be copied.
        Changed: A source changed after it was copied, so none was deleted.
    """
    source, target = locate(src), locate(dst)
    stat = source.stat()
    if is_same(source, stat, target):
        return
    source.require(Capability.WRITE)
    if stat.is_dir and contains(source, stat, target):
        raise _into_itself(source, target)
    prepare_write(target, Capability.WRITE, parents, durable=True)
    if _renamed(source, stat, target, durable):
        return
    if stat.is_dir:
        _refuse_link(source)
        tree = Tree(source)
        existing = target.stat_if_any()
        _overlaps(source, target, existing, tree)
        tree.delete(tree.copy_to(target, existing, durable=True, progress=progress))
    else:
        with Meter(progress, stat.size) as meter:
            copy_file(source, target, stat.size, True, meter.advance)
        check_unchanged(source, stat)
        source.delete_file()


def _renamed(source: Location, stat: FileStat, target: Location, durable: bool) -> bool:
    if source.mount.key != target.mount.key or (stat.is_dir and target.stat_if_any()):
        return False
    try:
        method = target.fs.rename_dir if stat.is_dir else target.fs.rename
        rename_with(method, source, target, durable)
    except Error as error:
        if isinstance(error, Unimplemented) or error.errno == errno.EXDEV:
            return False
        raise
    return True


def _refuse_link(directory: Location) -> None:
    if directory.has(Capability.IMPLICIT_DIRECTORIES):
        return
    if any(e.is_link and e.name == directory.name for e in directory.parent.list_dir()):
        raise FailedPrecondition("is a link to a directory; move its target", directory.uri)


def check_unchanged(source: Location, before: FileStat) -> None:
    now = source.stat()
    if (now.version, now.size) != (before.version, before.size):
        raise Changed("the file changed while it was being copied", source.uri)


def _into_itself(source: Location, target: Location) -> Error:
    return InvalidArgument(f"a tree cannot go into itself, at {target.uri}", source.uri)


def _overlaps(source: Location, target: Location, existing: FileStat | None, tree: Tree) -> bool:
    """Whether the two are one directory. Raises if copying would write inside the source."""
    stat = source.stat()
    if existing and is_same(source, stat, target):
        return True
    if contains(source, stat, target):
        raise _into_itself(source, target)
    # Copying a/b to a puts a/b/b onto a/b.
    if existing and contains(target, existing, source):
        for name in tree.directories:
            if is_same(source, stat, target.child(name)):
                raise _into_itself(source, target.child(name))
    return False


def contains(outer: Location, stat: FileStat, inner: Location) -> bool:
    """Whether `inner`, which need not exist, is in the directory `outer`, by any spelling."""
    if outer.has(Capability.IMPLICIT_DIRECTORIES) or stat.identity is None:
        if outer.mount.key == inner.mount.key:
            return uris.clean(inner.path).startswith(uris.join(uris.clean(outer.path), ""))
        if stat.identity is None:
            return False
    elif inner.has(Capability.IMPLICIT_DIRECTORIES):
        return False  # A flat store is not one with real directories, and each look is a request.
    # Climb by name to what exists, and from there by "..", which the store resolves through links.
    with suppress(PermissionDenied):
        while (here := inner.stat_if_any()) is None or not here.is_dir:
            if inner.path == "/":
                return False
            inner = inner.parent
        seen = set()
        while here is not None and here.identity not in seen:
            seen.add(here.identity)
            inner = inner.child("..")
            here = inner.stat_if_any()
        return stat.identity in seen
    return False


class _File(NamedTuple):
    name: str
    location: Location
    stat: FileStat


class Tree:
    """What a directory holds, by relative name, and what is wrong with any of it."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.directories: list[str] = []
        self.files: list[_File] = []
        self.trouble: dict[str, Error] = {}
        for entry in sorted(root.list_tree(), key=lambda entry: entry.name):
            try:
                self._add(entry)
            except _LOCAL_TROUBLE as error:
                self.trouble[entry.name] = error

    def _add(self, entry: Entry) -> None:
        uri = uris.join(self.root.uri, entry.name)
        if not uris.are_names(entry.name.split("/")):
            raise InvalidArgument("no URI can address this name, so it was not copied", uri)
        if entry.is_dir and entry.is_link:
            raise FailedPrecondition("is a link to a directory, which is not followed", uri)
        if entry.is_dir:
            self.directories.append(entry.name)
            return
        location = self.root.child(entry.name)
        stat = entry.stat or (location.stat_if_any() if entry.is_link else location.stat())
        if stat is None:
            raise FailedPrecondition("is a link to nothing", uri)
        self.files.append(_File(entry.name, location, stat))

    def copy_to(
        self, target: Location, existing: FileStat | None, durable: bool, progress: Progress | None
    ) -> list[_File]:
        """Copy everything, and return the files that now have a copy apart from themselves.

        `existing` describes what is at `target` already.
        """
        self._make_directories(target, existing, durable)
        threads = max(self.root.fs.concurrency, target.fs.concurrency)
        copied: list[_File] = []
        held = self._hold_indexes(threads)

        def copy(file: _File) -> None:
            try:
                to = target.child(file.name)
                if existing and is_same(file.location, file.stat, to):
                    meter.advance(file.stat.size)
                    return
                if file.name in held:
                    to.write_bytes(held[file.name], durable=durable)
                    meter.advance(file.stat.size)
                else:
                    copy_file(file.location, to, file.stat.size, durable, meter.advance)
                copied.append(file)
            except _LOCAL_TROUBLE as error:
                self.trouble[file.name] = error

        with Meter(progress, sum(file.stat.size for file in self.files)) as meter:
            files = {file.name: file for file in self.files}
            for role, batch in in_order(files, COPY_ORDER).items():
                spoilt = set(map(posixpath.dirname, self.trouble)) if role in COMMITTING else ()
                sound = [files[name] for name in batch if posixpath.dirname(name) not in spoilt]
                map_in_threads(copy, sound, threads)
        if self.trouble:
            first = self.trouble[min(self.trouble)]
            if len(self.trouble) > 1:
                first.message += f" (and {len(self.trouble) - 1} more could not be copied)"
            raise first
        return copied

    def _hold_indexes(self, threads: int) -> dict[str, bytes]:
        """Read the indexes first: a later one could name shards that were not copied."""
        listed = {file.name for file in self.files}
        held = {}

        def hold(name: str) -> None:
            try:
                index = HeldIndex(self.root, name)
                for shard in index.shards - listed - self.trouble.keys():
                    if self.root.child(shard).stat_if_any() or index.is_replaced():
                        raise Changed("was replaced during the copy", self.root.child(name).uri)
                held[name] = index.data
            except _LOCAL_TROUBLE as error:
                self.trouble[name] = error

        map_in_threads(hold, filter(is_index, listed), threads)
        return held

    def _make_directories(self, target: Location, stat: FileStat | None, durable: bool) -> None:
        if stat is not None and not stat.is_dir:
            raise NotADirectory("a tree cannot replace a file", target.uri)
        if target.has(Capability.IMPLICIT_DIRECTORIES):
            names = [*self.directories, *(file.name for file in self.files)]
            needed = sorted({"", *self.directories} - set(map(posixpath.dirname, names)))
        else:
            if stat is None:
                target.create_dir()
            needed = ["", *self.directories]
        for name in needed:
            try:
                (target.child(name) if name else target).create_dirs(durable=durable)
            except _LOCAL_TROUBLE as error:
                self.trouble[name] = error

    def delete(self, files: list[_File]) -> None:
        """Delete files that were copied, then each directory that is left empty."""
        threads = self.root.fs.concurrency
        map_in_threads(lambda file: check_unchanged(file.location, file.stat), files, threads)
        for batch in in_order((file.name for file in files), DELETION_ORDER).values():
            map_in_threads(Location.delete_file, map(self.root.child, batch), threads)
        for directory in [*map(self.root.child, reversed(self.directories)), self.root]:
            if directory.path != "/":
                with suppress(NotFound, NotADirectory, DirectoryNotEmpty):
                    directory.delete_dir()
