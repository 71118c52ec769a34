"""Making one tree match another, so that a checkpoint in it loads at every moment.

A pass copies what differs, and deletes last. If the source changes under a pass, another starts
from a new listing.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from modfs import uri as uris
from modfs.abi import Capability
from modfs.errors import (
    Changed,
    DirectoryNotEmpty,
    FailedPrecondition,
    InvalidArgument,
    NotADirectory,
    NotFound,
)
from modfs.files.copying.carrier import CopyCall
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.listings import OVERTAKEN, PASSES, Destination, Tree
from modfs.files.copying.one import is_same
from modfs.files.copying.order import DELETION_ORDER, in_order, is_index
from modfs.files.copying.removal import delete_in_order
from modfs.files.copying.resumption import warn_of_other_resumes
from modfs.files.copying.tree_copy import STAND_IN, TreeCopy
from modfs.files.copying.trees import contains
from modfs.files.location import Location, locate
from modfs.files.progress import Progress
from modfs.threads import map_in_threads


@dataclass(frozen=True, kw_only=True)
class SyncResult:
    """What `sync` did, or with `dry_run` would do. Names are relative to the two directories.

    Attributes:
        copied: The files that were written, sorted.
        unchanged: The files that the destination held already, sorted.
        deleted: What was deleted. The name of a directory ends in a slash.
        copied_bytes: The total size of the files that were written.
    """

    copied: tuple[str, ...]
    unchanged: tuple[str, ...]
    deleted: tuple[str, ...]
    copied_bytes: int


def sync(
    src: uris.URILike,
    dst: uris.URILike,
    *,
    delete: bool = False,
    allow_empty: bool = False,
    dry_run: bool = False,
    quick: bool = False,
    progress: Progress | None = None,
) -> SyncResult:
    """Make one directory hold what another does, between any two schemes, copying what differs.

    A checkpoint is verified as it passes, and one in `dst` loads at every moment. What cannot be
    copied is an error once the rest is done, and then `delete` deletes nothing. After an
    interruption, calling this again finishes the call.

    Args:
        src: The directory to copy.
        dst: The directory to fill. It is made, with its parents, if it is missing.
        delete: Last of all, delete what `src` lacks. A file may then replace a directory, and the
            reverse.
        allow_empty: Let `delete` act although `src` holds no files.
        dry_run: Return what would be done, and change nothing.
        quick: Skip a file, unread, if its copy has the same size and a later time.
        progress: Called with the bytes copied or skipped and the bytes in all, as for `copytree`.
            It starts again from zero if the source changes under the call.

    Raises:
        NotFound: `src` is missing, another tool's index names a shard that is, or a file vanished
            from the source during each of eight passes.
        NotADirectory: `src` or `dst` is a file.
        InvalidArgument: One directory lies inside the other, or `allow_empty` lacks `delete`.
        FailedPrecondition: `delete` would empty `dst`, an entry is a link to a directory or to
            nothing, or a file and a directory would trade places without `delete`.
        Changed: The source changed during each of eight passes.
        DataLoss: A checkpoint in `src` is damaged. It has replaced nothing.
    """
    if allow_empty and not delete:
        raise InvalidArgument("allow_empty needs delete=True")
    call = Sync(
        delete=delete, allow_empty=allow_empty, dry_run=dry_run, quick=quick, progress=progress
    )
    call.run(src, dst)
    return SyncResult(
        copied=tuple(sorted(call.copied)),
        unchanged=tuple(sorted(call.unchanged)),
        deleted=tuple(call.deleted),
        copied_bytes=sum(call.copied.values()),
    )


@dataclass(kw_only=True)
class Sync(CopyCall):
    syncing: bool = True
    allow_empty: bool = False

    def run(self, src: uris.URILike, dst: uris.URILike) -> None:
        source, target = locate(src), locate(dst)
        stat, existing = source.stat(), target.stat_if_any()
        for location, found in (source, stat), (target, existing):
            if found and not found.is_dir:
                raise NotADirectory("is a file, and sync takes directories", location.uri)
        if is_same(source, stat, target):
            return
        if contains(source, stat, target) or (existing and contains(target, existing, source)):
            raise InvalidArgument(f"this and {target.uri} lie one inside the other", source.uri)
        target.require(Capability.WRITE)
        for _ in range(PASSES - 1):
            with suppress(*OVERTAKEN):
                _Pass(self, source, target).run(is_last=False)
                return
        _Pass(self, source, target).run(is_last=True)

    def survey(self, source: Location) -> Tree:
        tree = Tree.steady(source)
        if self.delete and not (tree.files or tree.trouble or self.allow_empty):
            raise FailedPrecondition(
                "holds no files, so nothing was deleted; pass --allow-empty if that is meant",
                source.uri,
            )
        return tree


class _Pass:
    def __init__(self, call: Sync, source: Location, target: Location) -> None:
        self.call, self.tree = call, call.survey(source)
        self.target = old = Destination(target, target.stat_if_any())
        self.copy = TreeCopy(call, self.tree, old)
        old.list_all()
        files, directories = self.tree.files.keys(), {*self.tree.directories}
        old.obstacles = (
            (directories & (old.files.keys() - files))
            | (files & (old.directories - directories))
            | (files & {name for name, entry in old.files.items() if entry.is_dir})
        )

    def run(self, *, is_last: bool) -> None:
        call, tree, target = self.call, self.tree, self.target
        self.copy.run()
        for name in target.unreachable if call.delete else ():
            uri = uris.join(target.root.uri, name)
            tree.trouble[name] = InvalidArgument("no URI can address this name", uri)
        for name in () if call.delete else target.obstacles:
            tree.trouble[name] = FailedPrecondition(
                "is not the same kind of thing as at the source; --delete replaces it",
                target.root.child(name).uri,
            )
        if not is_last and (overtaken := tree.overtaken()):
            raise tree.trouble[overtaken[0]]
        tree.raise_trouble()
        self._prune()
        if not (call.delete or call.dry_run):
            warn_of_other_resumes(tree.root, self.copy.held, target)

    def _prune(self) -> None:
        call, target, obstacles = self.call, self.target, self.target.obstacles
        files = target.files.keys() - (self.tree.files.keys() - obstacles)
        directories = target.directories.difference(self.tree.directories)
        if not call.delete:
            files, directories = set(filter(STAND_IN.fullmatch, files)), set()
        elif files or directories:
            files -= self._confirm_listing() - obstacles
        if obstacles and not call.dry_run:  # Make way now, and leave the rest for last.
            files = set(filter(target.is_blocked, files))
            directories = set(filter(target.is_blocked, directories))
        if files and not call.dry_run:
            files -= self._named_shards({*target.files, *self.copy.held.indexes} - files)
            delete_in_order(target.root, {name: target.files[name] for name in files})
        call.deleted += [
            name for batch in in_order(files, DELETION_ORDER).values() for name in batch
        ]
        for name in sorted(directories, reverse=True):
            with suppress(NotFound, DirectoryNotEmpty):
                if not call.dry_run:
                    target.root.child(name).delete_dir()
                call.deleted.append(f"{name}/")
        if obstacles and call.dry_run:
            for name in filter(target.is_blocked, self.tree.files):
                self.copy.carrier.settle(name, copied=True)
        elif obstacles:
            raise Changed("could not be replaced", target.root.child(min(obstacles)).uri)

    def _named_shards(self, staying: set[str]) -> set[str]:
        """Return the files that the destination's indexes among `staying` name at this moment."""
        target = self.target

        def read(name: str) -> frozenset[str]:
            with suppress(NotFound):
                return HeldIndex(target.root, name).shards
            return frozenset()

        names = sorted(name for name in staying if is_index(name) and not target.is_blocked(name))
        return set[str]().union(*map_in_threads(read, names, target.root.fs.concurrency))

    def _confirm_listing(self) -> set[str]:
        """List the source again: one listing can miss both a new step and the one it replaces."""
        tree = self.call.survey(self.tree.root)
        tree.raise_trouble()
        news = tree.files.keys() - self.tree.files.keys()
        is_last_going = not self.copy.held.indexes and any(map(is_index, self.target.files))
        if any(map(is_index, news)) or (is_last_going and news):
            raise Changed("keeps changing, so nothing was deleted", tree.root.uri)
        return set(tree.files)
