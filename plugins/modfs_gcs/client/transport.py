"""HTTP to one endpoint: signing, redirects, and replies as data or as errors."""

from __future__ import annotations

import http.client
import json
import threading
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast
from urllib.parse import urljoin

import urllib3

from modfs.errors import Error, PermissionDenied, Unavailable
from modfs.object_store import Retrier, Transient
from modfs_gcs.client.credentials import find_account
from modfs_gcs.client.network import Body, Reply, Route, diagnose, origin_of
from modfs_gcs.client.refusals import Refusal
from modfs_gcs.options import Options

_MOST_REDIRECTS = 5


class Transport:
    """The connections of one bucket, in one process."""

    def __init__(self, options: Options, uri: str) -> None:
        self.retrier = Retrier(options, logger="modfs.gcs")
        account = self.retrier.call(lambda: find_account(options, self.retrier), uri)
        self.retrier.has_answered = False  # That was not the endpoint.
        self.endpoint, self._signer, self.billing_project, self._shows_certificate = account
        self._options = options
        self._origin = origin_of(self.endpoint)
        self._lock = threading.Lock()
        self._routes: dict[str, Route] = {}
        self._edition = 0
        self._route(self._origin)  # Whatever is wrong with the environment is said at once.

    def close(self) -> None:
        with self._lock:
            self._routes = {}

    def send(
        self,
        method: str,
        url: str,
        uri: str,
        *,
        headers: Mapping[str, str] | None = None,
        body: Body = (),
        accept: Container[int] = (),
        stream: bool = False,
        signed: bool = True,
    ) -> Reply:
        """Make one attempt. A status other than 2xx or those in `accept` raises, about `uri`.

        With `stream`, the caller reads the reply inside `receiving`.
        """
        plain = {"User-Agent": "modfs", **(headers or {})}
        if method != "GET":
            plain["Content-Length"] = str(sum(map(len, body)))
        # An upload's condition was given when it was opened.
        is_conditional = method == "PUT" or "Match=" in url
        url = self._secured(url)
        signer = self._signer if signed else None
        redirects, elsewhere, may_refresh = 0, None, True
        while True:
            fields = dict(plain)
            edition = signer.sign(fields) if signer else 0
            if self._shows_certificate and edition > self._edition:
                self._reconnect(edition)
            route = self._route(origin_of(url))
            try:
                reply = route.request(method, url, fields, body, stream)
                self.retrier.has_answered = True
                status = reply.status
                # An upload's 308 says how much has arrived, and names no other place.
                is_moved = 300 <= status < 400 and "Location" in reply.headers
                if 200 <= status < 300 or (status in accept and not is_moved):
                    return reply
                refusal = Refusal.parse(status, reply.headers, reply.data)
            except urllib3.exceptions.HTTPError as error:
                raise diagnose(error, route.peer, self._options.timeout) from error
            if 300 <= status < 400:
                redirects += 1
                url = _follow(method, url, refusal, redirects, uri)
                if origin_of(url) != self._origin:
                    # Not even on the way back, or that host could direct what we sign.
                    signer, elsewhere = None, origin_of(url)
            elif status == 401 and signer and may_refresh:
                signer.expire(edition)
                may_refresh = False
            else:
                raise self._error(refusal, uri, elsewhere, is_conditional)

    @contextmanager
    def receiving(self, reply: Reply) -> Iterator[None]:
        """Read a streamed reply. Its connection is used again only if it was read to the end."""
        try:
            yield
            if _body(reply).length == 0:
                reply.drain_conn()  # This is how urllib3 learns that the end was reached.
        finally:
            reply.close()
            reply.release_conn()

    def read_into(self, reply: Reply, buffer: memoryview) -> int:
        """Receive a streamed reply's next bytes, as they were sent. At its end, return 0."""
        try:
            return _body(reply).readinto(buffer)
        except TimeoutError as error:
            raise Transient(f"{self.endpoint} was silent for {self._options.timeout} s") from error
        except (OSError, http.client.HTTPException) as error:
            raise Transient(f"the connection to {self.endpoint} broke ({error!r})") from error

    def _route(self, origin: str) -> Route:
        if route := self._routes.get(origin):
            return route
        with self._lock:
            if origin not in self._routes:
                shows_certificate = self._shows_certificate and origin == self._origin
                self._routes[origin] = Route(origin, self._options, shows_certificate)
            return self._routes[origin]

    def _reconnect(self, edition: int) -> None:
        """Certificates are renewed while a long job runs, and a token may be bound to the new."""
        with self._lock:
            if edition > self._edition:
                self._edition = edition
                self._routes.pop(self._origin, None)

    def _secured(self, url: str) -> str:
        """A server behind a gateway that ends TLS names its uploads without knowing of that."""
        if url.startswith("http:") and origin_of(f"https{url[4:]}") == self._origin:
            return f"https{url[4:]}"
        return url

    def _error(
        self, refusal: Refusal, uri: str, elsewhere: str | None, is_conditional: bool
    ) -> Error:
        if elsewhere and self._signer and refusal.status in (401, 403):
            return PermissionDenied(
                f"the request was redirected to {elsewhere}, which is sent no credentials and "
                f"answered HTTP {refusal.status}: if you trust it, make it the option endpoint",
                uri,
            )
        return refusal.error(uri, is_anonymous=not self._signer, is_conditional=is_conditional)


def parse_json(reply: Reply) -> dict[str, Any]:
    """Return the object in a reply. Anything else is taken for damage on the way."""
    try:
        document = json.loads(reply.data)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise Transient("the reply is not the JSON that Cloud Storage sends")
    return document


def _follow(method: str, url: str, redirect: Refusal, count: int, uri: str) -> str:
    """Return the URL to which the same request goes next."""
    target = urllib3.util.Url()
    with suppress(KeyError, ValueError):
        target = urllib3.util.parse_url(urljoin(url, redirect.headers["Location"]))
    if target.scheme not in ("http", "https") or not target.host:
        problem = "to no usable URL"
    elif url.startswith("https:") and target.scheme == "http":
        problem = f"to http://{target.netloc}, without TLS"
    elif method != "GET" and redirect.status not in (307, 308):
        # The others ask for a GET, and a login page's success would pass for the change's.
        problem = f"to {target.scheme}://{target.netloc}, in a way that a change cannot follow"
    elif count > _MOST_REDIRECTS:
        problem = f"more than {_MOST_REDIRECTS} times"
    else:
        return target._replace(auth=None, fragment=None).url
    raise Unavailable(
        f"the request was redirected {problem} (HTTP {redirect.status}): "
        "check the endpoint and any proxy",
        uri,
    )


def _body(reply: Reply) -> http.client.HTTPResponse:
    """Return the stream below urllib3, whose own `readinto` reads into `bytes` and copies."""
    return cast(http.client.HTTPResponse, cast(urllib3.HTTPResponse, reply)._fp)
