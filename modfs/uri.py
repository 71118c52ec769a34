"""URIs: `scheme://authority/path`, or a local path.

Nothing is percent-decoded or cut at `?` or `#`, so every character is part of the name. The one
exception is the query of a web address, which stays at the end when a name is added or dropped.
"""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple, Protocol, TypeAlias

from modfs.errors import InvalidArgument, from_os_error

__all__ = ["URILike"]


class RemotePath(Protocol):
    """A path object, such as a `UPath`, whose `str` is a URI."""

    def as_uri(self) -> str: ...


URILike: TypeAlias = str | os.PathLike[str] | RemotePath

LOCAL_SCHEME = "file"
SCHEME = re.compile(r"[a-z][a-z0-9+.-]*", re.ASCII | re.IGNORECASE)
WEB_SCHEMES = frozenset({"http", "https", "fsspec+http", "fsspec+https"})
_LOCAL_PROTOCOLS = ("", "file", "local")
_ADAPTER_PREFIX = "modfs+"


class Unpacked(NamedTuple):
    """All that a path object says."""

    text: str
    options: dict[str, Any]
    are_fsspecs: bool = True
    """Whether the options are those of fsspec's back end, and not of modfs's plugin."""


def as_text(uri: URILike) -> str:
    """Return a URI or a path object as a string, if that says all of it."""
    text, options, _ = unpack(uri)
    if options:
        raise InvalidArgument(
            f"this call would lose the path's storage options ({', '.join(options)}); "
            "set them with modfs.configure(), and pass its str()",
            text,
        )
    return text


def unpack(uri: Any) -> Unpacked:
    """Read a URI or a path object. A remote one's `__fspath__` may download it, so is not asked."""
    is_path = hasattr(uri, "__fspath__") or hasattr(uri, "as_uri")
    if is_path and not isinstance(uri, tuple):  # A scope's URI is a tuple, and refuses below.
        protocol = getattr(uri, "protocol", None)
        if protocol not in _LOCAL_PROTOCOLS or not hasattr(uri, "__fspath__"):
            scheme, found, _ = (text := str(uri)).partition("://")
            if found and SCHEME.fullmatch(scheme):
                return _unpack_remote(uri, text)
            if isinstance(protocol, str) and protocol:
                message = f"this {protocol} path is relative or chained, and so is no URI"
                raise InvalidArgument(message, text)
    try:
        return Unpacked(os.fsdecode(uri), {})
    except TypeError:
        raise InvalidArgument(f"a URI is a string or a path, not {type(uri).__name__}") from None


def _unpack_remote(path: Any, text: str) -> Unpacked:
    # cloudpathlib keeps credentials in a client, and asking for `client` would start one.
    client = getattr(path, "_client", None)
    if client is not getattr(type(client), "_default_client", client):
        raise InvalidArgument(
            "modfs cannot use this path's own client; set its credentials and endpoint with "
            "modfs.configure(), and pass its str()",
            text,
        )
    options = dict(getattr(path, "storage_options", None) or {})
    if text.startswith(_ADAPTER_PREFIX):  # The way through fsspec leads back to modfs.
        return Unpacked(text.removeprefix(_ADAPTER_PREFIX), options, are_fsspecs=False)
    return Unpacked(text, options)


def split(uri: str) -> tuple[str, str]:
    """Cut a URI in two, both as spelt: `scheme://authority` (empty if local), and the path."""
    scheme, found, rest = uri.partition("://")
    if not found or "/" in scheme:
        return "", uri
    authority = rest.partition("/")[0]
    if "?" in authority and scheme.lower() in WEB_SCHEMES:
        authority = authority.partition("?")[0]
    return f"{scheme}://{authority}", rest[len(authority) :]


def cut_query(uri: str) -> tuple[str, str]:
    """Cut a web address before its `?`. No other URI has a query."""
    if "?" not in uri or uri.partition("://")[0].lower() not in WEB_SCHEMES:
        return uri, ""
    address, mark, query = uri.partition("?")
    return address, mark + query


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
    return scheme.lower(), authority, path if path.startswith("/") else f"/{path}"


def absolute(relative: str) -> str:
    """Return the absolute form of a relative local path."""
    if not relative:
        raise InvalidArgument("the URI is empty; '.' names the working directory")
    if relative[0] == "~" and (relative := expand_home(relative))[0] == "/":
        return relative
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


def expand_home(path: str) -> str:
    """Put a home directory for a leading `~` or `~user`, unless something here has that name."""
    first, slash, rest = path.partition("/")
    if not first.startswith("~") or os.path.lexists(first):
        return path
    try:
        home = os.path.expanduser(first)
    except ValueError:  # No user can have that name.
        return path
    if home == "~":
        raise InvalidArgument("there is no home directory; set HOME, or write ./~", path)
    return home.rstrip("/") + slash + rest or "/"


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
    if "?" in base and (cut := cut_query(base))[1]:
        return join(cut[0], name) + cut[1]
    if not base or (base.endswith("/") and not base.endswith("://")):
        return base + name
    return f"{base}/{name}"


def parent(uri: str) -> str:
    """Drop the last name of a URI or path. A root is its own parent."""
    uri, query = cut_query(uri)
    origin, path = split(uri)
    head = os.path.dirname(path.rstrip("/") or "/")
    if not head and (home := expand_home(path)) != path:
        return parent(home)
    return origin + (head or ".") + query


def is_name(name: str) -> bool:
    """Whether a URI can address this directory entry. Flat stores also hold names like `..`."""
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def are_names(names: list[str]) -> bool:
    """Whether `is_name` holds for all, which is several times faster to find out in bulk."""
    return {"", ".", ".."}.isdisjoint(names) and is_name("".join(["_", *names]))
