"""Requests and responses as plain values: all that the wire and the API know of each other."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from email.message import Message
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import parse_qsl

from .errors import ApiError
from .storage.store import Object

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    method: str
    origin: str
    """The server's URL as the client reached it."""
    path: str
    """Still percent-encoded, since `%2F` in a name is not a separator."""
    query_string: str
    headers: Message
    body: memoryview

    @cached_property
    def query(self) -> dict[str, str]:
        try:
            return dict(parse_qsl(self.query_string, errors="strict"))
        except UnicodeDecodeError:
            raise ApiError(400, "The URL does not decode as UTF-8.") from None

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query_string}" if self.query_string else self.path

    @property
    def is_json_api(self) -> bool:
        return self.path.startswith(("/storage/", "/upload/storage/", "/download/storage/"))

    def integer(self, parameter: str) -> int | None:
        return parse_integer(parameter, self.query.get(parameter))

    def flag(self, parameter: str) -> bool:
        value = self.query.get(parameter, "false")
        if value.lower() not in ("true", "false"):
            raise ApiError(400, f"{parameter} must be true or false, not {value!r}.")
        return value.lower() == "true"

    def json(self) -> Json:
        return parse_json(self.body)


class Breakage(NamedTuple):
    """How a connection fails: after so many bytes of the body or, with None, before any reply."""

    how: Literal["close", "reset", "stall"]
    after: int | None = None


@dataclass(frozen=True)
class Response:
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Sequence[bytes | memoryview] = ()
    source: Object | None = None
    """The object whose bytes are the body."""
    broken: Breakage | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.body))

    @property
    def size_sent(self) -> int:
        return (self.broken.after or 0) if self.broken else self.size

    @property
    def is_silent(self) -> bool:
        return self.broken is not None and self.broken.after is None

    @classmethod
    def of_json(cls, document: Json) -> Self:
        body = json.dumps(document, separators=(",", ":")).encode()
        return cls(200, {"Content-Type": "application/json; charset=UTF-8"}, [body])

    @classmethod
    def of_error(cls, error: ApiError) -> Self:
        detail = {"message": str(error), "domain": "global", "reason": error.reason}
        reply = cls.of_json(
            {"error": {"code": error.status, "message": str(error), "errors": [detail]}}
        )
        return cls(error.status, {**reply.headers, **error.headers}, reply.body)


Application = Callable[[Request], Response]


def parse_integer(name: str, value: object) -> int | None:
    """Read a non-negative 64-bit integer, which the API takes as a number or as a string."""
    if value is None:
        return None
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise ApiError(400, f"{name} must be a non-negative integer, not {value!r}.")
    return int(text)


def parse_json(data: memoryview) -> Json:
    try:
        document = json.loads(bytes(data) or b"{}")
    except ValueError as error:
        raise ApiError(400, f"The request's JSON does not parse: {error}") from None
    return expect_object("The request's JSON", document)


def expect_object(name: str, value: object) -> Json:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ApiError(400, f"{name} must be an object.")
    return value


def expect_string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ApiError(400, f"{name} is required, as a string.")
    return value
