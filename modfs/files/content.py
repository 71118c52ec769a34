"""Reading and writing the content of one file."""

from __future__ import annotations

import io
import operator
from typing import IO, TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from modfs.abi import COPY_BUFFER_SIZE, Capability, WriteMode
from modfs.errors import InvalidArgument, OutOfRange
from modfs.files.location import Location, locate
from modfs.files.streams import RawReader, TextWriter, Writer, flat_bytes
from modfs.uri import URILike

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MODES = {
    "".join(sorted(action + kind)): (action, kind == "b")
    for action in "rwxa"
    for kind in ("", "t", "b")
}
_NEEDS = {
    "w": Capability.WRITE,
    "x": Capability.WRITE | Capability.EXCLUSIVE_CREATE,
    "a": Capability.WRITE | Capability.APPEND,
}


class _Keywords(TypedDict, total=False):
    encoding: str | None
    errors: str | None
    newline: str | None
    parents: bool
    durable: bool


@overload
def open(
    uri: URILike, mode: Literal["r", "rt"] = "r", **keywords: Unpack[_Keywords]
) -> io.TextIOWrapper: ...
@overload
def open(uri: URILike, mode: Literal["rb"], **keywords: Unpack[_Keywords]) -> io.BufferedReader: ...
@overload
def open(
    uri: URILike, mode: Literal["w", "x", "a", "wt", "xt", "at"], **keywords: Unpack[_Keywords]
) -> TextWriter: ...
@overload
def open(  # type: ignore[overload-overlap]
    uri: URILike, mode: Literal["wb", "xb", "ab"], **keywords: Unpack[_Keywords]
) -> Writer: ...
@overload
def open(uri: URILike, mode: str, **keywords: Unpack[_Keywords]) -> IO[Any]: ...
def open(
    uri: URILike,
    mode: str = "r",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    parents: bool = False,
    durable: bool = False,
) -> Any:
    """Open a file to read (`r`), replace (`w`), create (`x`) or append (`a`); add `b` for bytes.

    Text is UTF-8 unless `encoding` says otherwise. Only a successful close publishes what was
    written, and writers also have `abort()` and `sync()`. `parents` makes missing directories;
    `durable` makes the published file survive a power loss.
    """
    location = locate(uri)
    action, binary = _MODES.get("".join(sorted(str(mode))), (None, False))
    if action is None:
        raise InvalidArgument(
            f"{mode!r} is not a mode: use r, w, x or a, with b for bytes", location.uri
        )
    if binary and (encoding, errors, newline) != (None, None, None):
        raise InvalidArgument("a binary mode takes no encoding, errors or newline", location.uri)
    encoding = encoding or "utf-8"
    if not binary:
        _check_text_arguments(location, encoding, errors, newline)

    if action == "r":
        reader = io.BufferedReader(RawReader(location), COPY_BUFFER_SIZE)
        if binary:
            return reader
        text = io.TextIOWrapper(reader, encoding, errors, newline)
        text.mode = mode  # type: ignore[misc]
        return text

    prepare_write(location, _NEEDS[action], parents, durable)
    if action == "a":
        file = location.open_append(durable=durable)
    else:
        write_mode = WriteMode.CREATE if action == "x" else WriteMode.REPLACE
        file = location.open_write(write_mode, durable=durable)
    writer = Writer(location, file, f"{action}b")
    return writer if binary else TextWriter(writer, encoding, errors, newline)


def _check_text_arguments(
    location: Location, encoding: str, errors: str | None, newline: str | None
) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding, errors, newline)
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidArgument(str(error), location.uri) from error


def prepare_write(location: Location, needs: Capability, parents: bool, durable: bool) -> None:
    """Make the parent directories if asked to, but not for a write that is bound to be refused."""
    location.require(needs)
    if parents:
        location.parent.prepare_dir(durable=durable)


def read_bytes(uri: URILike, offset: int = 0, length: int | None = None) -> bytes:
    """Return `length` bytes of a file from `offset`, or all the rest.

    A `length` that goes past the end raises `OutOfRange`, with the bytes that were there in `data`.
    """
    location = locate(uri)
    offset = _count("offset", offset, location)
    length = None if length is None else _count("length", length, location)
    data = location.read_bytes(offset, length)
    if length is not None and len(data) < length:
        raise OutOfRange(
            f"{length} bytes were wanted from offset {offset}, and the file has {len(data)} there",
            location.uri,
            data,
        )
    return data


def _count(name: str, value: int, location: Location) -> int:
    try:
        if (count := operator.index(value)) >= 0:
            return count
    except TypeError:
        pass
    raise InvalidArgument(f"{name} must be an integer, zero or more, not {value!r}", location.uri)


def write_bytes(
    uri: URILike, data: ReadableBuffer, *, parents: bool = False, durable: bool = False
) -> None:
    """Make `data`, which is any buffer, the whole content of a file."""
    location = locate(uri)
    try:
        view = flat_bytes(data)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"the data must be bytes or another buffer, not {type(data).__name__}", location.uri
        ) from error
    prepare_write(location, Capability.WRITE, parents, durable)
    location.write_bytes(view, durable=durable)


def map(uri: URILike) -> memoryview:
    """Map a whole file into memory, read-only. The mapping lasts as long as any view of it."""
    return locate(uri).open_region()
