"""From the words on a command line to locations, going on past those that fail."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import click

import modfs
from modfs import uri as uris
from modfs.abi import FileStat
from modfs.cli.common import complain
from modfs.errors import (
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotADirectory,
    NotFound,
    PermissionDenied,
)
from modfs.files.location import Location, locate

_WILDCARD = re.compile(r"[*?[]")

no_glob_option = click.option(
    "--no-glob", is_flag=True, help="Take *, ? and [ as ordinary characters."
)


class Failures:
    """Reports each error as it happens, and remembers that the command must fail in the end."""

    def __init__(self) -> None:
        self.any = False

    def report(self, error: Error) -> None:
        self.any = True
        complain(str(error))

    @contextmanager
    def reported(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.report(error)

    def exit(self) -> None:
        if self.any:
            raise click.exceptions.Exit(1)


class Operand(NamedTuple):
    location: Location
    searched: str | None = None
    """If a pattern found it, the directory in which the pattern's wildcards start."""

    def stat(self) -> FileStat:
        stat = self.location.stat()
        if self.location.uri.endswith("/") and not stat.is_dir:
            raise NotADirectory("not a directory", self.location.uri)
        return stat


def expand(
    words: Iterable[str], no_glob: bool, failures: Failures, *, missing_ok: bool = False
) -> list[Operand]:
    """Resolve all the words before anything changes, so that no change turns one into a pattern."""
    operands: list[Operand] = []
    for word in words:
        with failures.reported():
            literal, pattern = (word, "") if no_glob else _split_pattern(word)
            if not pattern:
                operands.append(Operand(locate(word)))
            elif matches := modfs.glob(modfs.escape(literal) + pattern):
                operands += (Operand(locate(match), literal or ".") for match in matches)
            elif not missing_ok:
                raise NotFound("nothing has this name or matches it", word)
    return operands


def _split_pattern(word: str) -> tuple[str, str]:
    """Cut a word before its first level that has a wildcard and is not the name of anything."""
    origin, path = uris.split(word)
    if uris.cut_query(word)[1]:  # A web server lists nothing, so this is no wildcard.
        return word, ""
    for level in re.finditer("[^/]+", path):
        if _WILDCARD.search(level[0]) and not _is_taken(locate(origin + path[: level.end()])):
            return origin + path[: level.start()], path[level.start() :]
    return word, ""


def _is_taken(location: Location) -> bool:
    if location.stat_if_any():
        return True
    if location.has(modfs.Capability.IMPLICIT_DIRECTORIES):
        return False
    try:  # A link to nothing has no stat.
        return any(entry.name == location.name for entry in location.parent.list_dir())
    except (NotFound, NotADirectory):
        return False


def outermost(operands: list[Operand]) -> list[Operand]:
    """Drop the matches that lie in another match, as those of `**` do."""
    matches = {operand.location.uri.rstrip("/") for operand in operands if operand.searched}
    return [
        operand
        for operand in operands
        if not operand.searched or matches.isdisjoint(ancestors(operand.location.uri))
    ]


def ancestors(uri: str) -> Iterator[str]:
    """Yield what comes before each slash, but for a final one."""
    return (uri[: slash.start()] for slash in re.finditer("/", uri.rstrip("/")))


def last_name(uri: str) -> str:
    """Return the last name as it is spelt, which may be `.` or `..`, and is empty for a root."""
    return uris.split(uris.expand_home(uri))[1].rstrip("/").rpartition("/")[2]


def is_root(location: Location) -> bool:
    """Whether this is the top of its filesystem or bucket, by any spelling or link."""
    if uris.clean(location.path) == "/":
        return True
    if location.has(modfs.Capability.IMPLICIT_DIRECTORIES):
        return False
    try:
        stat = location.stat_if_any()
    except (FailedPrecondition, InvalidArgument, PermissionDenied):
        return False  # What cannot be reached, such as a loop of links, is no way to the root.
    if stat is None or not stat.is_dir or stat.identity is None:
        return False
    return stat.identity == root_of(location).stat().identity


def root_of(location: Location) -> Location:
    return Location(location.mount, "/", uris.split(location.given)[0] + "/")
