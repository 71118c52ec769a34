"""What the two ends of a tree copy hold."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, Self

from modfs import uri as uris
from modfs.abi import Entry, FileStat
from modfs.errors import (
    Changed,
    DataLoss,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
)
from modfs.files import conditional
from modfs.files.copying.order import CLAIMS_NAME, INDEX_NAME, is_notice, runs_among, step_number
from modfs.files.location import Location
from modfs.threads import map_in_threads

PASSES = 8
"""How often to start over on a source that keeps changing."""
OVERTAKEN = Changed, NotFound
"""What a copy meets when the source's writer is ahead of it."""

# These concern one entry, so the rest of the tree is still worth copying.
_LOCAL_TROUBLE = DataLoss, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied


def lineage(name: str) -> Iterator[str]:
    """Yield a relative name, and then each directory above it but the top."""
    while name:
        yield name
        name = name.rpartition("/")[0]


class File(NamedTuple):
    location: Location
    stat: FileStat


class Tree:
    """What a source holds, by relative name, and what is wrong with any of it.

    With `only`, it is those of the directory's own names, and all below them.
    """

    def __init__(self, root: Location, only: Collection[str] | None = None) -> None:
        self.root, self.only = root, only
        self.directories: list[str] = []
        self.files: dict[str, File] = {}
        self.notices: list[str] = []
        self.left_out: set[str] = set()
        """The directory's names that `only` lacks."""
        self.trouble: dict[str, Error] = {}
        entries = root.list_tree() if only is None else self._list_some(set(only))
        for entry in sorted(entries, key=lambda entry: entry.name):
            try:
                self._add(entry)
            except _LOCAL_TROUBLE as error:
                self.trouble[entry.name] = error

    @classmethod
    def steady(cls, root: Location, only: Collection[str] | None = None) -> Self:
        """List a tree. One listing can miss both a new step and the one that it replaces."""
        tree = cls(root, only)
        for _ in range(PASSES):
            if not tree._may_lack_a_step():
                break
            before, tree = tree, cls(root, only)
            if (tree.directories, tree.indexes()) == (before.directories, before.indexes()):
                break
        return tree

    def indexes(self) -> set[str]:
        return {name for name in self.files if posixpath.basename(name) == INDEX_NAME}

    def _may_lack_a_step(self) -> bool:
        runs = runs_among(self.directories)
        claims = (name for name in self.directories if name.endswith(CLAIMS_NAME))
        return any(posixpath.dirname(name) not in runs for name in claims) or any(
            f"{steps[max(steps)]}/{INDEX_NAME}" not in self.files for steps in runs.values()
        )

    def _list_some(self, names: set[str]) -> list[Entry]:
        entries = self.root.list_dir()
        self.left_out = {entry.name for entry in entries} - names
        for name in names.difference(entry.name for entry in entries):
            if step_number(name) is None:  # A step may be pruned at any time.
                self.trouble[name] = NotFound("is gone", uris.join(self.root.uri, name))

        def expand(top: Entry) -> list[Entry]:
            if not top.is_dir:
                return [top]
            found = [top._replace(is_link=False)]  # A link that was asked for by name is followed.
            with suppress(NotFound):
                below = self.root.child(top.name).list_tree()
                found += [entry._replace(name=f"{top.name}/{entry.name}") for entry in below]
            return found

        chosen = [entry for entry in entries if entry.name in names]
        return [
            e for some in map_in_threads(expand, chosen, self.root.fs.concurrency) for e in some
        ]

    def _add(self, entry: Entry) -> None:
        uri = uris.join(self.root.uri, entry.name)
        if not uris.are_names(entry.name.split("/")):
            raise InvalidArgument("no URI can address this name, so it was not copied", uri)
        if entry.is_dir and entry.is_link:
            raise FailedPrecondition("is a link to a directory, which is not followed", uri)
        if entry.is_dir:
            self.directories.append(entry.name)
        elif is_notice(entry.name):
            self.notices.append(entry.name)
        else:
            location = self.root.child(entry.name)
            stat = entry.stat or (location.stat_if_any() if entry.is_link else location.stat())
            if stat is None:
                raise FailedPrecondition("is a link to nothing", uri)
            self.files[entry.name] = File(location, stat)

    def each(self, action: Callable[[str], None], names: Iterable[str], threads: int) -> None:
        """Act on each name, going on after failures that concern that name alone."""

        def attempt(name: str) -> None:
            try:
                action(name)
            except _LOCAL_TROUBLE as error:
                self.trouble[name] = error

        map_in_threads(attempt, sorted(names), threads)

    def overtaken(self) -> list[str]:
        return [name for name, error in self.trouble.items() if isinstance(error, OVERTAKEN)]

    def raise_trouble(self) -> None:
        """Raise the gravest error, if there is any."""
        errors = [self.trouble[name] for name in sorted(self.trouble)]
        if errors:
            first = min(
                errors, key=lambda e: (not isinstance(e, DataLoss), isinstance(e, OVERTAKEN))
            )
            if len(errors) > 1:
                first.message += f" (and {len(errors) - 1} more could not be copied)"
            raise first


class Destination:
    """What is known to be where a tree is going. It knows nothing until it is told to look."""

    def __init__(self, root: Location, stat: FileStat | None) -> None:
        self.root, self.stat = root, stat
        self.files: dict[str, Entry] = {}
        """Links are among them, so none is ever entered."""
        self.directories: set[str] = set()
        self.unreachable: list[str] = []
        self.obstacles: set[str] = set()
        """Names at and below which nothing may be written."""

    def list_all(self) -> None:
        self._note(self.root.list_tree() if self.stat else ())

    def list_down_to(self, directories: Collection[str]) -> None:
        """List some directories, and those above them. A link on the way becomes an obstacle."""
        if not (self.stat and directories):
            return

        def list_dir(name: str) -> list[Entry]:
            with suppress(NotFound):
                entries = self.root.child(name).list_dir()
                return [entry._replace(name=f"{name}/{entry.name}") for entry in entries]
            return []

        self._note(self.root.list_dir())
        wanted = {name for directory in directories for name in lineage(directory)}
        depths = sorted((name.count("/"), name) for name in wanted)
        for _, level in groupby(depths, lambda pair: pair[0]):
            present = [name for _, name in level if name in self.directories]
            for entries in map_in_threads(list_dir, present, self.root.fs.concurrency):
                self._note(entries)
        self.obstacles = {name for name in wanted & self.files.keys() if self.files[name].is_link}

    def _note(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if not uris.are_names(entry.name.split("/")):
                self.unreachable.append(entry.name)
            elif entry.is_dir and not entry.is_link:
                self.directories.add(entry.name)
            else:
                self.files[entry.name] = entry

    def seen(self, name: str) -> Entry | None:
        """Describe a file as it was when this was first asked."""
        if name in self.files:
            self.files[name] = conditional.with_stat(self.root, self.files[name])
        return self.files.get(name)

    def is_blocked(self, name: str) -> bool:
        return bool(self.obstacles) and not self.obstacles.isdisjoint(lineage(name))
