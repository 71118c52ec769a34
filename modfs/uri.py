"""URIs: `scheme://authority/path`, or a local path.

Nothing is percent-decoded or cut at `?` or `#`, so every character is part of the name.
"""

from __future__ import annotations

import os
import re
from typing import TypeAlias

from modfs.errors import InvalidArgument, from_os_error

__all__ = ["URILike"]

URILike: TypeAlias = str | os.PathLike[str]

LOCAL_SCHEME = "file"
SCHEME = re.compile(r"[a-z][a-z0-9+.-]*", re.ASCII | re.IGNORECASE)


def as_text(uri: URILike) -> str:
    """Return a URI or a path object as a string."""
    try:
        return os.fsdecode(uri)
    except TypeError:
        raise InvalidArgument(f"a URI is a string or a path, not {type(uri).__name__}") from None


def split(uri: str) -> tuple[str, str]:
    """Cut a URI in two, both as spelt: `scheme://authority` (empty if local), and the path."""
    scheme, found, rest = uri.partition("://")
    if not found or "/" in scheme:
        return "", uri
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority}", slash + path


def parse(uri: str) -> tuple[str, str, str]:
    """Return the scheme in lower case, the authority, and an absolute path, not yet cleaned."""
    if "\0" in uri:
        raise InvalidArgument("a name cannot hold a NUL character", uri)
    if uri.startswith("/"):
        return LOCAL_SCHEME, "", uri
    origin, path = split(uri)
    if not origin:
        return LOCAL_SCHEME, "", absolute(uri)
    scheme, _, authority = origin.partition("://")
    if not SCHEME.fullmatch(scheme):
        raise InvalidArgument(
            f"{scheme!r} is not a scheme: use a letter, then letters, digits, '+', '-' or '.'", uri
        )
    return scheme.lower(), authority, path or "/"


def absolute(relative: str) -> str:
    """Return the absolute form of a relative local path."""
    if not relative:
        raise InvalidArgument("the URI is empty; '.' names the working directory")
    if ":/" in relative and SCHEME.fullmatch(relative.partition(":/")[0]):
        scheme, _, rest = relative.partition(":/")
        raise InvalidArgument(
            f"this looks like {scheme}://{rest} after pathlib merged its slashes; "
            f"pass a URI as a string, or write ./{relative} for a local path",
            relative,
        )
    try:
        directory = os.getcwd()
    except OSError as error:
        raise from_os_error(error, relative) from error
    return f"/{relative}" if directory == "/" else f"{directory}/{relative}"


def clean(path: str) -> str:
    """Resolve repeated slashes, `.` and `..` in a path, without ever climbing above `/`."""
    names: list[str] = []
    for name in path.split("/"):
        if name == "..":
            del names[-1:]
        elif name not in ("", "."):
            names.append(name)
    return "/" + "/".join(names)


def join(base: str, name: str) -> str:
    """Return the URI or path of `name` below `base`."""
    if not base or (base.endswith("/") and not base.endswith("://")):
        return base + name
    return f"{base}/{name}"


def parent(uri: str) -> str:
    """Drop the last name of a URI or path. A root is its own parent."""
    origin, path = split(uri)
    head = os.path.dirname(path.rstrip("/") or "/")
    return origin + (head or ".")


def is_name(name: str) -> bool:
    """Whether a URI can address this directory entry. Flat stores also hold names like `..`."""
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def are_names(names: list[str]) -> bool:
    """Whether `is_name` holds for all, which is several times faster to find out in bulk."""
    return {"", ".", ".."}.isdisjoint(names) and is_name("".join(["_", *names]))
