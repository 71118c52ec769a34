"""`glob`, the only call that reads patterns."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable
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
    """Return the pattern that matches `uri` and nothing else.

    Args:
        uri: A name in which `*`, `?` and `[` are ordinary characters.

    Raises:
        InvalidArgument: `uri` is neither a string nor a path.
    """
    origin, path = uris.split(uris.as_text(uri))
    return origin + re.sub(r"[*?[]", r"[\g<0>]", path)


def glob(pattern: URILike) -> list[str]:
    """Return the files and directories that match, sorted, and spelt as the pattern is.

    `*`, `?` and `[...]` match within one level, and `**` across levels. A leading dot is a
    character like any other. A final slash matches only directories. `**` enters no link.

    Args:
        pattern: A URI with wildcards in its path. If nothing matches, the result is empty.

    Raises:
        InvalidArgument: `..` follows `**`.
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
    only_dirs = not levels[-1]
    found = _search(locate(prefix or "."), prefix, list(filter(None, levels)), only_dirs)
    # On a flat store, one name can match twice: as a file and as a directory.
    return sorted(dict.fromkeys([f"{uri}/" for uri in found] if only_dirs else found))


def _search(directory: Location, prefix: str, levels: list[str], only_dirs: bool) -> list[str]:
    """Return the matches below `directory`, whose URI is spelt `prefix`."""
    found = []
    level, rest = levels[0], levels[1:]
    if (name := _literal(level)) is not None:
        child = directory.child(name)
        if rest:
            return _search(child, f"{prefix}{name}/", rest, only_dirs)
        if (stat := child.stat_if_any()) and (stat.is_dir or not only_dirs):
            found.append(prefix + name)
    elif "**" in level or (
        rest and directory.has(Capability.IMPLICIT_DIRECTORIES) and ".." not in rest
    ):
        # On a flat store, one listing of everything costs less than one for each directory.
        matches = _compile([level for level in levels if level != "."], directory)
        for entry in _or_nothing(directory.list_tree):
            wanted = (entry.is_dir or not only_dirs) and matches(entry.name)
            if wanted and uris.are_names(entry.name.split("/")):
                found.append(prefix + entry.name)
    else:
        matches = _compile([level], directory)
        entries = [entry for entry in _or_nothing(directory.list_dir) if matches(entry.name)]
        if not rest:
            return [prefix + entry.name for entry in entries if entry.is_dir or not only_dirs]
        for name in [entry.name for entry in entries if entry.is_dir]:
            found += _search(directory.child(name), f"{prefix}{name}/", rest, only_dirs)
    return found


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
