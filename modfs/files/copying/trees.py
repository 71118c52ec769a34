"""Copying and moving whole trees."""

from __future__ import annotations

import errno
from collections.abc import Collection
from contextlib import suppress
from posixpath import dirname

from modfs import uri as uris
from modfs.abi import Capability, Entry, FileStat
from modfs.errors import (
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
from modfs.files.copying.carrier import CopyCall
from modfs.files.copying.listings import PASSES, Destination, Tree
from modfs.files.copying.one import (
    check_unchanged,
    copy_file,
    guarded_link,
    is_same,
    link_at,
    rename_with,
)
from modfs.files.copying.order import CLAIMS_NAME, Role, role_of, runs_among, step_number
from modfs.files.copying.removal import delete_in_order
from modfs.files.copying.resumption import warn_if_resumed_elsewhere, warn_of_other_resumes
from modfs.files.copying.steps import read_step, resumed_from
from modfs.files.copying.tree_copy import TreeCopy, linked
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.threads import map_in_threads
from modfs.uri import URILike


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
    once the rest is done. A checkpoint is verified as it passes, and its index is copied only after
    all its shards.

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
        FailedPrecondition: An entry is a link to a directory or to nothing, or a checkpoint would
            be written through a link in `dst`.
        Changed: A checkpoint was replaced during the copy.
        DataLoss: A checkpoint in `src` is damaged. It has replaced nothing.
    """
    source, target = locate(src), locate(dst)
    tree = Tree.steady(source)
    existing = target.stat_if_any()
    if not _overlaps(source, target, existing, tree):
        prepare_write(target, Capability.WRITE, parents, durable)
        _copy(CopyCall(durable=durable, progress=progress), tree, target, existing)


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
        DataLoss: A checkpoint that had to be copied is damaged, so nothing was deleted.
    """
    source, target = locate(src), locate(dst)
    stat = source.stat()
    if is_same(source, stat, target):
        return
    source.require(Capability.WRITE)
    if stat.is_dir and contains(source, stat, target):
        raise _into_itself(source, target)
    if stat.is_dir:
        target.refuse_mangled_uri()
    prepare_write(target, Capability.WRITE, parents, durable=True)
    link = None if stat.is_dir else guarded_link(target)
    if not link and _renamed(source, stat, target, durable):
        return
    if stat.is_dir:
        _refuse_link(source)
        tree = Tree.steady(source)
        existing = target.stat_if_any()
        _overlaps(source, target, existing, tree)
        _move_by_copying(tree, target, existing, progress)
    else:
        with Meter(progress, stat.size) as meter:
            copy_file(source, target, stat.size, True, meter.advance, link)
        check_unchanged(source, stat)
        source.delete_file()


def copy_some(
    source: Location, names: Collection[str], target: Location, progress: Progress | None
) -> None:
    """Copy some of what is in one directory into another, as `copytree` would."""
    _copy(CopyCall(progress=progress), _select(source, names, target), target, target.stat_if_any())


def move_some(
    source: Location, names: Collection[str], target: Location, progress: Progress | None
) -> None:
    """Move some of what is in one directory into another, as `move` would."""
    source.require(Capability.WRITE)
    for entry in source.list_dir():
        if entry.is_dir and entry.is_link and entry.name in names:
            _refuse_link(source.child(entry.name))
    names = set(names) - _renamed_steps(_select(source, names, target), target)
    _move_by_copying(Tree.steady(source, names), target, target.stat_if_any(), progress)


def _select(source: Location, names: Collection[str], target: Location) -> Tree:
    target.require(Capability.WRITE)
    tree = Tree.steady(source, names)
    for directory in map(source.child, sorted(set(names).intersection(tree.directories))):
        if (stat := directory.stat_if_any()) and contains(directory, stat, target):
            raise _into_itself(directory, target)
    return tree


def _copy(call: CopyCall, tree: Tree, target: Location, existing: FileStat | None) -> TreeCopy:
    """Copy a tree, starting over if a run's writer gets ahead. A move cannot keep up with one."""
    if existing and not existing.is_dir:
        raise NotADirectory("a tree cannot replace a file", target.uri)
    if not (existing or target.has(Capability.IMPLICIT_DIRECTORIES)):
        target.create_dir()
    for passes_left in reversed(range(1 if call.moving else PASSES)):
        destination = Destination(target, existing)
        copy = TreeCopy(call, tree, destination)
        destination.list_down_to(copy.guarded_directories)
        for name in destination.obstacles:
            tree.trouble[name] = linked(target.child(name))
        copy.run()
        if not (passes_left and any(map(_is_in_a_run, tree.overtaken()))):
            break
        tree, existing = Tree.steady(tree.root, tree.only), target.stat_if_any()
    tree.raise_trouble()
    warn_of_other_resumes(tree.root, copy.held, destination)
    return copy


def _is_in_a_run(name: str) -> bool:
    return role_of(name) is Role.CLAIM or step_number(dirname(name)) is not None


def _move_by_copying(
    tree: Tree, target: Location, existing: FileStat | None, progress: Progress | None
) -> None:
    call, root = CopyCall(durable=True, moving=True, progress=progress), tree.root
    shared = _copy(call, tree, target, existing).carrier.shared
    files = {name: file for name, file in tree.files.items() if name not in shared}
    map_in_threads(lambda file: check_unchanged(*file), files.values(), root.fs.concurrency)
    seen = {name: Entry(name, is_dir=False, stat=file.stat) for name, file in files.items()}
    delete_in_order(root, seen | {name: Entry(name, is_dir=False) for name in tree.notices})
    emptied = [*map(root.child, reversed(tree.directories)), *([root] if tree.only is None else [])]
    for directory in emptied:
        if directory.path != "/":
            with suppress(NotFound, NotADirectory, DirectoryNotEmpty):
                directory.delete_dir()


def _renamed_steps(tree: Tree, target: Location) -> set[str]:
    """Rename a run's steps in rising order, if both ends then resume rightly at every moment."""
    source, steps = tree.root, runs_among(tree.directories).get("", {})
    if source.mount.key != target.mount.key or source.has(Capability.IMPLICIT_DIRECTORIES):
        return set()
    kept = runs_among(entry.name for entry in target.list_dir()).get("", {}).keys()
    if not (steps and kept.isdisjoint(steps)):
        return set()
    committed = [step for n, name in steps.items() if (step := read_step(source.child(name), n))]
    if committed and resumed_from(source, committed) != committed[-1].number:
        return set()
    if CLAIMS_NAME in tree.directories:
        copy_some(source, [CLAIMS_NAME], target, None)
    renamed: set[str] = set()
    for name in steps.values():
        origin = source.child(name)
        if not _renamed(origin, origin.stat(), target.child(name), durable=True):
            return renamed
        renamed.add(name)
    warn_if_resumed_elsewhere(source, target, committed, kept)
    return renamed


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
    if link_at(directory):
        raise FailedPrecondition("is a link to a directory; move its target", directory.uri)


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
