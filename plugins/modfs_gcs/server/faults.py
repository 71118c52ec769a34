"""What can go wrong with a request, where each fault applies, and when it strikes."""

import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from .apis.uploads import CHUNK_MULTIPLE, Resumable, Uploads, parse_content_range, split_multipart
from .errors import ApiError
from .log import Log
from .messages import Application, Breakage, Request, Response
from .storage.content import Content
from .storage.store import Draft, ObjectRef, Store

Fault = int | str

_RANDOM_STATUSES = (408, 429, 500, 502, 503, 504)
_LISTING = re.compile(r"/storage/v1/b/[^/]+/(o|folders)/?")
_TOKEN_OF_THE_FIRST_PAGE = "AA=="
_INVERTED = bytes(range(255, -1, -1))


@dataclass
class _Call:
    """A request on its way to the API. Only a read may be answered before its fault is chosen."""

    request: Request
    application: Application
    store: Store
    session: Resumable | None

    @cached_property
    def response(self) -> Response:
        return self.application(self.request)

    def is_write(self) -> bool:
        return self.request.method not in ("GET", "HEAD")

    def has_reply_body(self) -> bool:
        return (
            self.request.method == "GET" and self.response.status < 300 and self.response.size > 0
        )

    def is_download(self) -> bool:
        return self.has_reply_body() and self.response.source is not None

    def is_listing(self) -> bool:
        return bool(_LISTING.fullmatch(self.request.path)) and self.has_reply_body()

    def is_in_session(self) -> bool:
        return self.session is not None and self.request.method != "DELETE"

    def is_in_empty_session(self) -> bool:
        return self.is_in_session() and self.session is not None and self.session.kept == 0

    def is_chunk(self) -> bool:
        return self.is_in_session() and len(self.request.body) > 0

    def carries_data(self) -> bool:
        return self.is_download() or self.is_chunk() or self.media_offset is not None

    def carries_whole_object(self) -> bool:
        if self.is_download() and (item := self.response.source):
            return self.response.size == item.draft.content.size
        return self.media_offset is not None

    @cached_property
    def media_offset(self) -> int | None:
        """The middle of the object's bytes in the body of a one-request upload, if it has any."""
        request = self.request
        if not request.path.startswith("/upload/") or "upload_id" in request.query:
            return None
        match request.query.get("uploadType", "media"):
            case "media":
                span = slice(0, len(request.body))
            case "multipart":
                span = split_multipart(request)[2]
            case _:
                return None
        return (span.start + span.stop) // 2 if span.stop > span.start else None

    def reset(self) -> Response:
        return Response(broken=Breakage("reset"))

    def stall(self) -> Response:
        if self.is_download():
            return replace(self.response, broken=Breakage("stall", self.response.size // 2))
        return Response(broken=Breakage("stall"))

    def cut(self) -> Response:
        return replace(self.response, broken=Breakage("close", self.response.size // 2))

    def lose_reply(self) -> Response:
        return replace(self.response, broken=Breakage("reset"))

    def flip(self) -> Response:
        if self.is_download():
            first, *rest = self.response.body
            return replace(self.response, body=[*_flipped(first, len(first) // 2), *rest])
        body = self.request.body
        damaged = b"".join(_flipped(body, self.media_offset or len(body) // 2))
        return self.application(replace(self.request, body=memoryview(damaged)))

    def keep_part(self) -> Response:
        start, _ = parse_content_range(self.request)
        size = len(self.request.body) // 2 // CHUNK_MULTIPLE * CHUNK_MULTIPLE
        headers = deepcopy(self.request.headers)
        del headers["Content-Range"]
        headers["Content-Range"] = f"bytes {start}-{start + size - 1}/*" if size else "bytes */*"
        body = self.request.body[:size]
        return self.application(replace(self.request, headers=headers, body=body))

    def expire(self) -> Response:
        assert self.session is not None
        self.session.expire()
        return self.response

    def send_empty_page(self) -> Response:
        token = self.request.query.get("pageToken", _TOKEN_OF_THE_FIRST_PAGE)
        return Response.of_json({"nextPageToken": token})

    def replace_object(self) -> Response:
        item = self.response.source
        assert item is not None
        data = b"".join(item.draft.content.chunks).translate(_INVERTED)
        self.store.put(
            ObjectRef(item.bucket, item.name), Draft(Content().extended(memoryview(data)), {})
        )
        return self.cut()


class _FaultKind(NamedTuple):
    strike: Callable[[_Call], Response]
    applies: Callable[[_Call], bool]
    survivable: Callable[[_Call], bool]
    """Where a correct client can still finish its work. Random faults strike only there."""


def _always(call: _Call) -> bool:
    return True


def _never(call: _Call) -> bool:
    return False


_KINDS = {
    "reset": _FaultKind(_Call.reset, _always, _always),
    "stall": _FaultKind(_Call.stall, _always, _always),
    "cut": _FaultKind(_Call.cut, _Call.has_reply_body, _Call.has_reply_body),
    "flip": _FaultKind(_Call.flip, _Call.carries_data, _Call.carries_whole_object),
    "partial": _FaultKind(_Call.keep_part, _Call.is_chunk, _Call.is_chunk),
    "expire": _FaultKind(_Call.expire, _Call.is_in_session, _Call.is_in_empty_session),
    "empty-page": _FaultKind(_Call.send_empty_page, _Call.is_listing, _Call.is_listing),
    "replace": _FaultKind(_Call.replace_object, _Call.is_download, _never),
    "lost-reply": _FaultKind(_Call.lose_reply, _Call.is_write, _Call.is_write),
}


@dataclass
class _Rule:
    fault: Fault
    method: str | None
    pattern: re.Pattern[str]
    times: int
    skip: int

    def covers(self, call: _Call) -> bool:
        return (
            self.method in (None, call.request.method)
            and self.pattern.search(call.request.target) is not None
            and (isinstance(self.fault, int) or _KINDS[self.fault].applies(call))
        )


class Faults:
    """Wraps the API: breaks some of its requests, and logs them all."""

    def __init__(
        self, api: Application, store: Store, uploads: Uploads, log: Log, rate: float, seed: int
    ) -> None:
        if not 0 <= rate <= 1:
            raise ValueError(f"fault_rate must be from 0 to 1, not {rate}")
        self._api, self._store, self._uploads, self._log = api, store, uploads, log
        self._rate = rate
        self._random = random.Random(seed)
        self._rules: list[_Rule] = []
        self._lock = threading.Lock()

    def inject(
        self, fault: Fault, method: str | None, match: str | None, times: int, skip: int
    ) -> None:
        is_status = isinstance(fault, int) and (fault in (408, 429) or 500 <= fault < 600)
        if not is_status and fault not in _KINDS:
            raise ValueError(f"a fault is 408, 429, 5xx or one of {list(_KINDS)}, not {fault!r}")
        if times < 1 or skip < 0:
            raise ValueError(f"times must be 1 or more and skip 0 or more, not {times} and {skip}")
        rule = _Rule(fault, method and method.upper(), re.compile(match or ""), times, skip)
        with self._lock:
            self._rules.append(rule)

    @contextmanager
    def outage(self) -> Iterator[None]:
        rule = _Rule(503, None, re.compile(""), times=sys.maxsize, skip=0)
        with self._lock:
            self._rules.insert(0, rule)
        try:
            yield
        finally:
            with self._lock:
                self._rules.remove(rule)

    def __call__(self, request: Request) -> Response:
        fault = None
        try:
            call = _Call(request, self._api, self._store, self._uploads.open_session(request))
            with self._lock:
                fault = self._scripted(call) or self._drawn(call)
            if isinstance(fault, int):
                raise ApiError(fault, "The local server injected this fault.")
            response = _KINDS[fault].strike(call) if fault else call.response
        except ApiError as error:
            response = Response.of_error(error)
        self._log.add(request, None if response.is_silent else response, fault)
        return response

    def _scripted(self, call: _Call) -> Fault | None:
        for rule in self._rules:
            if not rule.covers(call):
                continue
            if rule.skip:
                rule.skip -= 1
                continue
            rule.times -= 1
            if not rule.times:
                self._rules.remove(rule)
            return rule.fault
        return None

    def _drawn(self, call: _Call) -> Fault | None:
        if self._random.random() >= self._rate:
            return None
        # The statuses share one lot, so that they do not crowd out the rarer faults.
        lots: list[Fault] = [self._random.choice(_RANDOM_STATUSES)]
        lots += [name for name, kind in _KINDS.items() if kind.survivable(call)]
        return self._random.choice(lots)


def _flipped(data: bytes | memoryview, offset: int) -> list[bytes | memoryview]:
    return [data[:offset], bytes([data[offset] ^ 0xFF]), data[offset + 1 :]]
