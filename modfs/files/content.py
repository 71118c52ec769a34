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
    """Open a file, and return an object of the kind that the built-in `open` does.

    Only a successful close publishes what was written, though `flush` does too when appending.
    Writers also have `abort()` and `sync()`. A write may report its error on opening or on closing.

    Args:
        uri: The file.
        mode: `r` reads, `w` replaces, `x` creates and `a` appends. Add `b` for bytes.
        encoding: Of a text file. The default is UTF-8.
        errors: What to do about text that the encoding cannot take, as in the built-in `open`.
        newline: How lines end, as in the built-in `open`.
        parents: When writing, make the missing directories above the file.
        durable: Once the file is published, it survives a power loss.

    Raises:
        NotFound: The file to read is missing. Or the directory to write in is, in a store with real
            directories.
        IsADirectory: It is a directory. A flat store lets a file be written under that name too.
        AlreadyExists: The mode is `x`, and the file exists.
        InvalidArgument: The mode or the encoding is unknown, or a binary mode has text arguments.
        Unimplemented: The store cannot write, or lacks `EXCLUSIVE_CREATE` for `x` or `APPEND` for
            `a`.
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
    """Return the latest content of a file, or a range of it.

    Args:
        uri: The file.
        offset: Where to start. Past the end there are no bytes.
        length: How many bytes to read. None takes all the rest.

    Raises:
        NotFound: Nothing has that name.
        IsADirectory: It is a directory.
        OutOfRange: `length` goes past the end. The error's `data` holds the bytes that were there.
        InvalidArgument: `offset` or `length` is negative, or is not an integer.
        Changed: The file was replaced during every one of many attempts to read it.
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
    """Make `data` the whole content of a file.

    Args:
        uri: The file, which is replaced if it exists.
        data: Bytes, or any other buffer.
        parents: Make the missing directories above it.
        durable: Once the file is published, it survives a power loss.

    Raises:
        NotFound: Its directory is missing, in a store with real directories.
        IsADirectory: It is a directory, in such a store.
        InvalidArgument: `data` is not a buffer.
    """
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
    """Map a whole file into memory, read-only. The mapping lasts as long as any view of it.

    Args:
        uri: The file.

    Raises:
        NotFound: Nothing has that name.
        IsADirectory: It is a directory.
        InvalidArgument: The file is empty.
        Unimplemented: The store lacks `MEMORY_MAP`.
    """
    return locate(uri).open_region()
