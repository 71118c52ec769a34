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
_TOKEN_BUT_SET = r"(?s)\*+|."
_ESCAPED = r"\[([*?[])\]"
_ANY_TEXT, _ANY_LEVELS, _ANY_IN_NAME = ".*?", "(?:.*?/)??", "[^/]*?"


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
    literal = _leading_names(levels)
    del levels[: len(literal)]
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


def _search(top: Location, prefix: str, levels: list[str], only_dirs: bool) -> Iterator[str]:
    """Yield the matches below `top`, whose URI is spelt `prefix`."""
    pending = [(top, prefix, levels)]
    while pending:
        directory, prefix, levels = pending.pop()
        level, rest = levels[0], levels[1:]
        if names := _leading_names(levels):
            path, rest = "/".join(names), levels[len(names) :]
            child = directory.child(path)
            if rest:
                pending.append((child, f"{prefix}{path}/", rest))
            elif (stat := child.stat_if_any()) and (stat.is_dir or not only_dirs):
                yield prefix + path
        elif "**" in level or (
            rest and directory.has(Capability.IMPLICIT_DIRECTORIES) and ".." not in rest
        ):
            # On a flat store, one listing of everything costs less than one for each directory.
            matches = _compile([level for level in levels if level != "."], directory)
            for entry in _or_nothing(directory.list_tree):
                wanted = (entry.is_dir or not only_dirs) and matches(entry.name)
                if wanted and uris.are_names(entry.name.split("/")):
                    yield prefix + entry.name
        else:
            matches = _compile([level], directory)
            entries = [entry for entry in _or_nothing(directory.list_dir) if matches(entry.name)]
            if rest:
                names = [entry.name for entry in entries if entry.is_dir]
                pending += [(directory.child(name), f"{prefix}{name}/", rest) for name in names]
            else:
                yield from (prefix + e.name for e in entries if e.is_dir or not only_dirs)


def _or_nothing(listing: Callable[[], list[_T]]) -> list[_T]:
    try:
        return listing()
    except (NotFound, NotADirectory):
        return []


def _leading_names(levels: list[str]) -> list[str]:
    """Return the name that each level matches, up to the first level that can match several."""
    names: list[str] = []
    for level in levels:
        for token in _tokens(level):
            if token[0] in "*?" or (len(token) > 1 and not re.fullmatch(_ESCAPED, token)):
                return names
        names.append(re.sub(_ESCAPED, r"\1", level))
    return names


def _tokens(level: str) -> list[str]:
    """Cut a level into runs of stars, sets and characters."""
    end = level.rfind("]") + 1  # Past this, each `[` would search in vain for the end of its set.
    return re.findall(_TOKEN, level[:end]) + re.findall(_TOKEN_BUT_SET, level[end:])


def _compile(levels: list[str], directory: Location) -> Callable[[str], object]:
    """Return a test for paths that are relative to `directory`."""
    if ".." in levels:
        raise InvalidArgument("'..' cannot follow '**' in a pattern", directory.uri)
    parts = []
    for index, level in enumerate(levels, 1):
        separator = "/" if index < len(levels) else r"\Z"
        if level == "**" and separator == "/":
            parts.append(_ANY_LEVELS)
        else:
            parts += [*map(_translate, _tokens(level)), separator]
    return re.compile(_without_backtracking(parts), re.DOTALL).match


def _translate(token: str) -> str:
    if token[0] == "*":
        return _ANY_IN_NAME if token == "*" else _ANY_TEXT
    if token == "?" or len(token) > 1:
        return "(?!/)" + fnmatch.translate(token)[:-2]  # Less its end-of-string anchor.
    return re.escape(token)


def _without_backtracking(parts: list[str]) -> str:
    """Join the parts of an expression so that a wildcard keeps the shortest match that it finds.

    A longer one is never needed, since the next wildcard of the same reach can take the difference.
    So a `*` is in an atomic group up to the next wildcard, and a `**` up to the next `**`.
    """
    text = ["(?>(?>"]
    for part in parts:
        if part in (_ANY_TEXT, _ANY_LEVELS):
            text += ["))(?>", part, "(?>"]
        else:
            text.append(f")(?>{part}" if part == _ANY_IN_NAME else part)
    return "".join([*text, "))"])
