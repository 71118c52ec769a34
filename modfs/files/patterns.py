"""`glob`, the only call that reads patterns."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from modfs import uri as uris
from modfs.abi import Capability
from modfs.errors import InvalidArgument, NotADirectory, NotFound
from modfs.files.location import Location, locate
from modfs.uri import URILike

_T = TypeVar("_T")
_TOKEN = r"(?s)\*+|\[!?+\]?+[^\]/]*\]|."
_ESCAPED = r"\[([*?[])\]"


def escape(uri: URILike) -> str:
    """Return the pattern that matches `uri` and nothing else."""
    origin, path = uris.split(uris.as_text(uri))
    return origin + re.sub(r"[*?[]", r"[\g<0>]", path)


def glob(pattern: URILike) -> list[str]:
    """Return the files and directories that match, sorted, and spelt as the pattern is.

    `*`, `?` and `[...]` match within one level, and `**` across levels. A leading dot is a
    character like any other. A final slash matches only directories. `**` enters no link.
    """
    text = uris.as_text(pattern)
    origin, path = uris.split(text)
    uris.parse(text)
    levels = path.split("/")
    literal = []
    while levels and (name := _literal(levels[0])) is not None:
        literal.append(name)
        del levels[0]
    prefix = origin + "/".join(literal)
    if not levels:
        stat = locate(prefix).stat_if_any()
        if stat and path.endswith("/") and not stat.is_dir:
            return [prefix] if _or_nothing(locate(prefix).list_dir) else []
        return [prefix] if stat else []

    prefix += "/" if literal else ""
    suffix = "/" if not levels[-1] else ""
    matches = _search(locate(prefix or "."), prefix, [level for level in levels if level])
    return sorted({uri + suffix for uri, is_dir in matches if is_dir or not suffix})


def _search(directory: Location, prefix: str, levels: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each match below `directory`, whose URI is `prefix`, and whether it is a directory."""
    level, rest = levels[0], levels[1:]
    if (name := _literal(level)) is not None:
        child = directory.child(name)
        if rest:
            yield from _search(child, f"{prefix}{name}/", rest)
        elif stat := child.stat_if_any():
            yield prefix + name, stat.is_dir
    elif "**" in level or (
        rest and directory.has(Capability.IMPLICIT_DIRECTORIES) and ".." not in rest
    ):
        # On a flat store, one listing of everything costs less than one for each directory.
        matches = _compile([level for level in levels if level != "."], directory)
        for entry in _or_nothing(directory.list_tree):
            if matches(entry.name) and all(map(uris.is_name, entry.name.split("/"))):
                yield prefix + entry.name, entry.is_dir
    else:
        matches = _compile([level], directory)
        for entry in _or_nothing(directory.list_dir):
            if not matches(entry.name):
                continue
            if not rest:
                yield prefix + entry.name, entry.is_dir
            elif entry.is_dir:
                yield from _search(directory.child(entry.name), f"{prefix}{entry.name}/", rest)


def _or_nothing(listing: Callable[[], list[_T]]) -> list[_T]:
    try:
        return listing()
    except (NotFound, NotADirectory):
        return []


def _literal(level: str) -> str | None:
    """Return the one name that a level of a pattern matches, or None if it can match several."""
    for token in re.findall(_TOKEN, level):
        if token[0] in "*?" or (len(token) > 1 and not re.fullmatch(_ESCAPED, token)):
            return None
    return re.sub(_ESCAPED, r"\1", level)


def _compile(levels: list[str], directory: Location) -> Callable[[str], object]:
    """Return a test for paths that are relative to `directory`."""
    if ".." in levels:
        raise InvalidArgument("'..' cannot follow '**' in a pattern", directory.uri)
    parts = []
    for index, level in enumerate(levels, 1):
        separator = "/" if index < len(levels) else ""
        if level == "**" and separator:
            parts.append("(?:.*/)?")
        else:
            parts += [*map(_translate, re.findall(_TOKEN, level)), separator]
    return re.compile("".join(parts), re.DOTALL).fullmatch


def _translate(token: str) -> str:
    if token[0] == "*":
        return "[^/]*" if token == "*" else ".*"
    if token == "?" or len(token) > 1:
        return "(?!/)" + fnmatch.translate(token)[:-2]  # Less its end-of-string anchor.
    return re.escape(token)
