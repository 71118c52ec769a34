"""The errors that modfs raises, whatever the store.

Each is also the built-in exception that Python code already catches.
"""

from __future__ import annotations

import enum
import errno as _errno
import io
import os
from typing import Any, ClassVar

from modfs.redaction import redact_text, redact_uri

__all__ = [
    "AlreadyExists",
    "Changed",
    "Code",
    "DataLoss",
    "DirectoryNotEmpty",
    "Error",
    "FailedPrecondition",
    "Internal",
    "InvalidArgument",
    "IsADirectory",
    "NotADirectory",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "ResourceExhausted",
    "Unavailable",
    "Unimplemented",
    "from_os_error",
]


class Code(enum.StrEnum):
    """The kind of a failure. Each member equals its own name."""

    NOT_FOUND = "NOT_FOUND"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    FAILED_PRECONDITION = "FAILED_PRECONDITION"
    OUT_OF_RANGE = "OUT_OF_RANGE"
    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    UNIMPLEMENTED = "UNIMPLEMENTED"
    UNAVAILABLE = "UNAVAILABLE"
    RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"
    DATA_LOSS = "DATA_LOSS"
    INTERNAL = "INTERNAL"


class Error(Exception):
    """The base of every modfs error. It pickles whole.

    Its class has a `code`. It also has the `errno`, `strerror` and `filename` of an `OSError`.
    None of them holds the password of a URI, or the query of a web address.

    Args:
        message: What failed, and why.
        uri: Where. If a plugin leaves it out, modfs puts in the URI that the caller gave.
    """

    code: ClassVar[Code] = Code.INTERNAL
    _default_errno: ClassVar[int] = _errno.EIO

    def __init__(self, message: str, uri: str | None = None) -> None:
        message = redact_text(message) if isinstance(message, str) else message
        super().__init__(message)
        self.message = message
        self.errno: int | None = self._default_errno
        self.strerror: str | None = message
        self.filename: Any = redact_uri(uri) if isinstance(uri, str) else uri

    @property
    def uri(self) -> str | None:
        """Where it failed. This is `filename` by another name."""
        uri: str | None = self.filename
        return uri

    @uri.setter
    def uri(self, uri: str | None) -> None:
        self.filename = redact_uri(uri) if isinstance(uri, str) else uri

    def __str__(self) -> str:
        return f"{self.uri}: {self.message}" if self.uri else self.message

    def __reduce__(self) -> tuple[Any, ...]:
        # OSError keeps errno in a slot, and its own pickling would call us with its arguments.
        return type(self), (self.message, self.uri), {**vars(self), "errno": self.errno}


class NotFound(Error, FileNotFoundError):
    """Nothing has that name."""

    code = Code.NOT_FOUND
    _default_errno = _errno.ENOENT


class AlreadyExists(Error, FileExistsError):
    """Something has that name already."""

    code = Code.ALREADY_EXISTS
    _default_errno = _errno.EEXIST


class PermissionDenied(Error, PermissionError):
    """The store refused the caller."""

    code = Code.PERMISSION_DENIED
    _default_errno = _errno.EACCES


class FailedPrecondition(Error, OSError):
    """The store is not in the state that the call needs."""

    code = Code.FAILED_PRECONDITION
    _default_errno = _errno.EINVAL


class IsADirectory(FailedPrecondition, IsADirectoryError):
    """A file was needed."""

    _default_errno = _errno.EISDIR


class NotADirectory(FailedPrecondition, NotADirectoryError):
    """A directory was needed."""

    _default_errno = _errno.ENOTDIR


class DirectoryNotEmpty(FailedPrecondition):
    """An empty directory was needed."""

    _default_errno = _errno.ENOTEMPTY


class Changed(FailedPrecondition):
    """A file changed while it was in use."""

    _default_errno = _errno.ESTALE


class OutOfRange(Error, EOFError):
    """A read went past the end of a file.

    Args:
        message: What failed, and why.
        uri: Where.
        data: The bytes that were there.
    """

    code = Code.OUT_OF_RANGE
    _default_errno = _errno.ERANGE

    def __init__(self, message: str, uri: str | None = None, data: bytes = b"") -> None:
        super().__init__(message, uri)
        self.data = data


class InvalidArgument(Error, ValueError):
    """An argument is wrong, whatever the state of the store."""

    code = Code.INVALID_ARGUMENT
    _default_errno = _errno.EINVAL


class Unimplemented(Error, io.UnsupportedOperation):
    """The store, or this installation, cannot do that."""

    code = Code.UNIMPLEMENTED
    _default_errno = _errno.ENOTSUP


class Unavailable(Error, ConnectionError):
    """The store could not be reached. Trying later may work."""

    code = Code.UNAVAILABLE
    _default_errno = _errno.EHOSTUNREACH


class ResourceExhausted(Error, OSError):
    """Space, memory or a quota ran out."""

    code = Code.RESOURCE_EXHAUSTED
    _default_errno = _errno.ENOSPC


class DataLoss(Error, OSError):
    """Stored bytes are damaged or missing."""

    code = Code.DATA_LOSS


class Internal(Error, OSError):
    """A fault in a plugin or in the system below it."""

    code = Code.INTERNAL


_ERRNOS: dict[type[Error], tuple[int, ...]] = {
    NotFound: (_errno.ENOENT,),
    AlreadyExists: (_errno.EEXIST,),
    PermissionDenied: (_errno.EACCES, _errno.EPERM, _errno.EROFS),
    IsADirectory: (_errno.EISDIR,),
    NotADirectory: (_errno.ENOTDIR,),
    DirectoryNotEmpty: (_errno.ENOTEMPTY,),
    Changed: (_errno.ESTALE,),
    FailedPrecondition: (_errno.ELOOP, _errno.EBUSY, _errno.ETXTBSY, _errno.EPIPE, _errno.ENXIO),
    InvalidArgument: (_errno.EINVAL, _errno.ENAMETOOLONG, _errno.EILSEQ, _errno.EXDEV),
    Unimplemented: (_errno.ENOSYS, _errno.ENOTSUP, _errno.ENODEV),
    Unavailable: (
        _errno.EAGAIN,
        _errno.ECONNABORTED,
        _errno.ECONNREFUSED,
        _errno.ECONNRESET,
        _errno.EHOSTUNREACH,
        _errno.ENETUNREACH,
        _errno.ENOTCONN,
        _errno.ETIMEDOUT,
    ),
    ResourceExhausted: (
        _errno.EDQUOT,
        _errno.EFBIG,
        _errno.EMFILE,
        _errno.EMLINK,
        _errno.ENFILE,
        _errno.ENOMEM,
        _errno.ENOSPC,
    ),
}
_BY_ERRNO = {number: kind for kind, numbers in _ERRNOS.items() for number in numbers}


def from_os_error(error: OSError, uri: str | None = None) -> Error:
    """Return the modfs error that means what `error` does, with the same `errno`.

    Args:
        error: What a system call raised. One whose `errno` is missing or unknown is `Internal`.
        uri: Where it failed.
    """
    if error.errno is None:
        return Internal(f"{type(error).__name__}: {error}", uri)
    reason = error.strerror or os.strerror(error.errno)
    result = _BY_ERRNO.get(error.errno, Internal)(reason[:1].lower() + reason[1:], uri)
    result.errno = error.errno
    return result
