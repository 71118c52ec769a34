"""Making one tree match another, so that a checkpoint in it loads at every moment.

A pass reads the source's indexes, copies the other files, publishes the very bytes that it read,
and deletes last. If the source changes under a pass, another starts from a new listing.
"""

from __future__ import annotations

import posixpath
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from modfs import uri as uris
from modfs.abi import Capability, Entry
from modfs.errors import (
    Changed,
    DirectoryNotEmpty,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotADirectory,
    NotFound,
    PermissionDenied,
)
from modfs.files.copying.comparing import are_equal
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.one import copy_file, is_same
from modfs.files.copying.order import COPY_ORDER, DELETION_ORDER, Role, in_order, is_index
from modfs.files.copying.trees import Tree, check_unchanged, contains
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.threads import map_in_threads

_PASSES = 8
_STAND_IN = re.compile(r".*\.modfs-sync-[0-9a-f]{16}\.[^./]*", re.DOTALL)


@dataclass
class Sync:
    """One run. The sets hold relative names, and say what was done even if the run failed."""

    delete: bool = False
    allow_empty: bool = False
    dry_run: bool = False
    quick: bool = False
    progress: Progress | None = None
    copied: dict[str, int] = field(default_factory=dict)
    """With each file's size."""
    unchanged: set[str] = field(default_factory=set)
    deleted: list[str] = field(default_factory=list)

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
        for passes_left in reversed(range(_PASSES)):
            try:
                _Pass(self, source, target).run()
                return
            except (Changed, NotFound):
                if not passes_left:
                    raise

    def survey(self, source: Location) -> Tree:
        tree = Tree(source)
        if self.delete and not (tree.files or tree.trouble or self.allow_empty):
            raise FailedPrecondition(
                "holds no files, so nothing was deleted; pass --allow-empty if that is meant",
                source.uri,
            )
        return tree


class _Pass:
    def __init__(self, sync: Sync, source: Location, target: Location) -> None:
        self.sync, self.source, self.target = sync, source, target
        self.threads = max(source.fs.concurrency, target.fs.concurrency)
        tree = sync.survey(source)
        self.trouble = tree.trouble
        self.files = {file.name: file.stat for file in tree.files}
        self.directories = {*tree.directories}
        self.indexes: dict[str, HeldIndex] = {}
        self._each(self._read_index, filter(is_index, [*self.files]))
        self.shards = {shard for index in self.indexes.values() for shard in index.shards}

        self.old_files: dict[str, Entry] = {}  # Links are among them, so none is ever entered.
        self.old_directories: set[str] = set()
        for entry in target.list_tree() if target.stat_if_any() else ():
            if not uris.are_names(entry.name.split("/")):
                if sync.delete:
                    uri = uris.join(target.uri, entry.name)
                    self.trouble[entry.name] = InvalidArgument("no URI can address this name", uri)
            elif entry.is_dir and not entry.is_link:
                self.old_directories.add(entry.name)
            else:
                self.old_files[entry.name] = entry
        linked = {name for name, entry in self.old_files.items() if entry.is_dir}
        self.obstacles = (
            (self.directories & (self.old_files.keys() - self.files.keys()))
            | (self.files.keys() & (self.old_directories - self.directories))
            | (self.files.keys() & linked)
        )
        self.settled: set[str] = set()
        self.meter = Meter(sync.progress, sum(stat.size for stat in self.files.values()))

    def _read_index(self, name: str) -> None:
        index = HeldIndex(self.source, name)
        for shard in sorted(index.shards - self.files.keys()):  # It is newer than the listing.
            if (stat := self.source.child(shard).stat_if_any()) is None:
                raise NotFound(f"names {shard}, which is missing", self.source.child(name).uri)
            self.files[shard] = stat
        self.indexes[name] = index

    def run(self) -> None:
        self._make_directories()
        names = [name for name in self.files if not self._is_blocked(name)]
        old = self._old_indexes(self.indexes.keys() & self.old_files.keys() - self.obstacles)
        # Shards that would be overwritten while an index names them must change all at once.
        in_use = {
            shard
            for name, index in old.items()
            if self.indexes[name].reuses_names
            for shard in index.shards & self.indexes[name].shards
        }
        with self.meter:
            for role, batch in in_order(names, COPY_ORDER).items():
                if role is Role.INDEX:
                    ready = self.indexes.keys() & batch
                    self._each(lambda name: self._publish(self.indexes[name], old.get(name)), ready)
                    continue
                if role is Role.MARK:
                    unsent = filter(is_index, set(names) - self.settled)
                    waiting = set(map(posixpath.dirname, unsent))
                    batch = [name for name in batch if posixpath.dirname(name) not in waiting]
                self._each(self._update, set(batch) - in_use)
        if not self.sync.delete:
            for name in self.obstacles:
                self.trouble[name] = FailedPrecondition(
                    "is not the same kind of thing as at the source; --delete replaces it",
                    self.target.child(name).uri,
                )
        self._raise_trouble()
        self._prune()

    def _each(self, action: Callable[[str], None], names: Iterable[str]) -> None:
        """Act on each name, going on after failures that concern that name alone."""

        def attempt(name: str) -> None:
            try:
                action(name)
            except (FailedPrecondition, InvalidArgument, NotFound, PermissionDenied) as error:
                self.trouble[name] = error

        map_in_threads(attempt, sorted(names), self.threads)

    def _raise_trouble(self) -> None:
        errors: list[Error] = [self.trouble[name] for name in sorted(self.trouble)]
        if errors:
            first = next((e for e in errors if isinstance(e, Changed | NotFound)), errors[0])
            if len(errors) > 1:
                first.message += f" (and {len(errors) - 1} more failed)"
            raise first

    def _is_blocked(self, name: str) -> bool:
        while self.obstacles and name and name not in self.obstacles:
            name = posixpath.dirname(name)
        return name in self.obstacles

    def _old_indexes(self, names: Iterable[str]) -> dict[str, HeldIndex]:
        def read(name: str) -> HeldIndex | None:
            with suppress(NotFound):
                return HeldIndex(self.target, name)
            return None

        return {i.name: i for i in map_in_threads(read, sorted(names), self.threads) if i}

    def _make_directories(self) -> None:
        if self.sync.dry_run:
            return
        durable = bool(self.shards)
        needed = self.directories - self.old_directories
        if self.target.has(Capability.IMPLICIT_DIRECTORIES):
            needed -= set(map(posixpath.dirname, [*self.directories, *self.files]))
        if not (self.target.has(Capability.IMPLICIT_DIRECTORIES) and self.files):
            self.target.create_dirs(durable=durable)
        self._each(
            lambda name: self.target.child(name).create_dirs(durable=durable),
            (name for name in needed if not self._is_blocked(name)),
        )

    # Copying.

    def _is_current(self, name: str) -> bool:
        entry, to, stat = self.old_files.get(name), self.target.child(name), self.files[name]
        old = entry and (entry.stat or to.stat_if_any())
        # What an earlier pass copied may have changed meanwhile, so its time says nothing.
        quick = self.sync.quick and name not in self.sync.copied
        if not (old and are_equal((self.source.child(name), stat), (to, old), quick, self._pulse)):
            return False
        self.meter.advance(stat.size)
        self._settle(name, copied=False)
        return True

    def _pulse(self, count: int) -> None:
        self.meter.advance(0)

    def _settle(self, name: str, *, copied: bool) -> None:
        self.settled.add(name)
        if copied:
            self.sync.unchanged.discard(name)
            self.sync.copied[name] = self.files[name].size
        elif name not in self.sync.copied:
            self.sync.unchanged.add(name)

    def _update(self, name: str) -> None:
        if self._is_current(name):
            return
        self._copy(name, name)
        self._settle(name, copied=True)
        before, now = self.files[name], self.source.child(name).stat()
        # The copy is now the newer of the two, which would deceive a quick run. Growth would not.
        if now.size == before.size and now.version != before.version:
            raise Changed("the file keeps changing", self.source.child(name).uri)

    def _copy(self, name: str, new_name: str) -> None:
        if not self.sync.dry_run:
            source, target = self.source.child(name), self.target.child(new_name)
            size = self.files[name].size
            copy_file(source, target, size, name in self.shards, self.meter.advance)

    def _publish(self, index: HeldIndex, old: HeldIndex | None) -> None:
        to, origin = self.target.child(index.name), self.source.child(index.name)
        if old and old.shards and not index.shards:
            raise FailedPrecondition(
                f"names no shards, so it will not replace {to.uri}", origin.uri
            )
        if any(shard in self.trouble or self._is_blocked(shard) for shard in index.shards):
            return
        stale = [name for name in sorted(index.shards - self.settled) if not self._is_current(name)]
        tag = f".modfs-sync-{secrets.token_hex(8)}"
        suffixes = {name: tag + (posixpath.splitext(name)[1] or ".") for name in stale}
        map_in_threads(lambda name: self._copy(name, name + suffixes[name]), stale, self.threads)
        if index.reuses_names:
            for name in index.shards:
                check_unchanged(self.source.child(name), self.files[name])
            if index.shards and index.is_replaced():
                raise Changed("the file keeps changing", origin.uri)
        differs = old is None or old.data != index.data
        if stale and not self.sync.dry_run:
            # An index that names the stand-ins serves while the real names are rewritten.
            to.write_bytes(index.with_suffixes(suffixes), durable=True)
            for name in stale:
                stand_in, size = self.target.child(name + suffixes[name]), self.files[name].size
                copy_file(stand_in, self.target.child(name), size, True, self._pulse)
        if (differs or stale) and not self.sync.dry_run:
            to.write_bytes(index.data, durable=True)
            self._remove(name + suffix for name, suffix in suffixes.items())
        for name in stale:
            self._settle(name, copied=True)
        self._settle(index.name, copied=differs)
        self.meter.advance(self.files[index.name].size)

    # Deleting.

    def _remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with suppress(NotFound):
                self.target.child(name).delete_file()

        if not self.sync.dry_run:
            map_in_threads(remove, names, self.threads)

    def _prune(self) -> None:
        files = self.old_files.keys() - (self.files.keys() - self.obstacles)
        directories = self.old_directories - self.directories
        if not self.sync.delete:
            files, directories = set(filter(_STAND_IN.fullmatch, files)), set()
        elif files or directories:
            files -= self._confirm_listing() - self.obstacles
        if self.obstacles and not self.sync.dry_run:  # Make way now, and leave the rest for last.
            files = set(filter(self._is_blocked, files))
            directories = set(filter(self._is_blocked, directories))
        if files and not self.sync.dry_run:
            staying = filter(is_index, {*self.old_files, *self.indexes} - files)
            for index in self._old_indexes(n for n in staying if not self._is_blocked(n)).values():
                files -= index.shards
        for batch in in_order(files, DELETION_ORDER).values():
            self._remove(batch)
            self.sync.deleted += batch
        for name in sorted(directories, reverse=True):
            with suppress(NotFound, DirectoryNotEmpty):
                if not self.sync.dry_run:
                    self.target.child(name).delete_dir()
                self.sync.deleted.append(f"{name}/")
        if self.obstacles and self.sync.dry_run:
            for name in filter(self._is_blocked, self.files):
                self._settle(name, copied=True)
        elif self.obstacles:
            raise Changed("could not be replaced", self.target.child(min(self.obstacles)).uri)

    def _confirm_listing(self) -> set[str]:
        """List the source again: one listing can miss both a new step and the one it replaces."""
        tree = self.sync.survey(self.source)
        self.trouble = tree.trouble
        self._raise_trouble()
        names = {file.name for file in tree.files}
        news = names - self.files.keys()
        is_last_going = not self.indexes and any(map(is_index, self.old_files))
        if any(map(is_index, news)) or (is_last_going and news):
            raise Changed("keeps changing, so nothing was deleted", self.source.uri)
        return names
