"""One fsspec filesystem: finding it, starting it, and translating its exceptions."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import fsspec

import modfs
from modfs import errors
from modfs.errors import Error, InvalidArgument, Unimplemented

SHORTEST_SECRET = 4
_BY_STATUS: dict[int, type[Error]] = {
    400: errors.InvalidArgument,
    401: errors.PermissionDenied,
    403: errors.PermissionDenied,
    404: errors.NotFound,
    408: errors.Unavailable,
    409: errors.FailedPrecondition,
    410: errors.NotFound,
    412: errors.Changed,
    416: errors.OutOfRange,
    429: errors.Unavailable,
    501: errors.Unimplemented,
    507: errors.ResourceExhausted,
    **dict.fromkeys((500, 502, 503, 504), errors.Unavailable),
}
# By name, since the libraries that define most of these need not be installed.
_BY_CLASS: dict[str, type[Error]] = {
    "FileNotFoundError": errors.NotFound,
    "FileExistsError": errors.AlreadyExists,
    "IsADirectoryError": errors.IsADirectory,
    "NotADirectoryError": errors.NotADirectory,
    "PermissionError": errors.PermissionDenied,
    "NoCredentialsError": errors.PermissionDenied,
    "NotImplementedError": errors.Unimplemented,
    "MemoryError": errors.ResourceExhausted,
    "UnicodeError": errors.InvalidArgument,
    "ParamValidationError": errors.InvalidArgument,
    "ConnectionError": errors.Unavailable,
    "TimeoutError": errors.Unavailable,
    "ClientConnectionError": errors.Unavailable,
    "ClientPayloadError": errors.Unavailable,
    "HTTPClientError": errors.Unavailable,
    "IncompleteReadError": errors.Unavailable,
}


@dataclass(frozen=True)
class Options:
    """What `modfs.configure` sets for a scheme that goes through fsspec."""

    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    """The keyword arguments of the back end's class."""
    exclusive_create: bool | None = None
    """Whether an S3 endpoint honours `If-None-Match`. By default only Amazon's is trusted to."""
    flat: bool | None = None
    """Whether a back end that the bridge does not know is an object store."""


def protocols() -> set[str]:
    """Return the protocols that fsspec knows, whether or not their packages are installed."""
    return {*fsspec.available_protocols(), *fsspec.registry}


def refuse_near_miss(scheme: str) -> None:
    """Raise if a scheme looks like one that fsspec alone serves, which modfs could not suggest."""
    installed = modfs.schemes()
    stem = scheme.partition("-")[0]
    nearest = difflib.get_close_matches(stem, {*installed, *protocols()}, n=1, cutoff=0.8)
    if nearest and nearest[0] not in installed:
        raise Unimplemented(
            f"no plugin serves {scheme}:// (did you mean {nearest[0]}://?); "
            f"the installed schemes are {', '.join(installed)}, and fsspec's protocols"
        )


def protocol_of(scheme: str) -> str:
    return scheme.removeprefix("fsspec+")


def class_for(scheme: str) -> Any:
    """Return fsspec's class for a scheme."""
    protocol = protocol_of(scheme)
    if scheme == "fsspec":
        raise InvalidArgument("name a protocol too, as in fsspec+s3://")
    if protocol not in protocols():
        nearest = difflib.get_close_matches(protocol, protocols(), n=1)
        guess = f" (did you mean fsspec+{nearest[0]}://?)" if nearest else ""
        raise Unimplemented(f"fsspec has no protocol {protocol!r}{guess}")
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        advice = error.args[0] if error.args and error.args[0] else "it could not be imported"
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise Unimplemented(f"fsspec lacks its {protocol} back end: {advice}{cause}") from error


class Backend:
    """A private instance of an fsspec filesystem, which remembers no listing."""

    def __init__(self, scheme: str, authority: str, options: Options) -> None:
        cls = class_for(scheme)
        self.origin = f"{protocol_of(scheme)}://{authority}"
        self._secrets = sorted(_strings(options.storage_options), key=len, reverse=True)
        with self.translating(otherwise=InvalidArgument):
            self.arguments = cls._get_kwargs_from_urls(f"{self.origin}/") | options.storage_options
            # A shared instance would bring along its other users' listings and transactions.
            private = {"skip_instance_cache": True, "use_listings_cache": False}
            self.fs = cls(**self.arguments | private)

    @contextmanager
    def translating(
        self, uri: str | None = None, otherwise: type[Error] = errors.Internal
    ) -> Iterator[None]:
        """Raise the back end's exceptions as modfs's, with no storage option in their text."""
        try:
            yield
        except Error:
            raise
        except Exception as cause:
            error = _translate(cause, otherwise)
            message = error.message
            for secret in self._secrets:
                message = message.replace(secret, "***")
            if message != error.message:  # A traceback would print the cause.
                raise type(error)(message, uri) from None
            error.uri = uri
            raise error from cause


def error_for_status(status: int, reason: str) -> Error:
    return _BY_STATUS.get(status, errors.Internal)(f"{reason} (HTTP {status})")


def _translate(cause: Exception, otherwise: type[Error]) -> Error:
    # s3fs keeps botocore's exception, which says more than the errno that it chose for it.
    reply = getattr(cause.__cause__, "response", None)
    if isinstance(reply, dict) and "ResponseMetadata" in reply:
        return error_for_status(reply["ResponseMetadata"]["HTTPStatusCode"], str(cause))
    names = [cls.__name__ for cls in type(cause).__mro__]
    kind = next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)
    if isinstance(cause, OSError) and cause.errno and kind is not errors.Unavailable:
        return errors.from_os_error(cause)
    if kind is errors.NotFound:
        return kind("no such file or directory")
    return (kind or otherwise)(f"the back end raised {names[0]}: {cause}")


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str) and len(value) >= SHORTEST_SECRET:
        yield value
