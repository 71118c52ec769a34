"""Access tokens. google-auth makes the requests for them, by modfs's routes and retries."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urljoin

import requests
from google.auth import exceptions
from google.auth.transport.requests import Request

from modfs.errors import Error, PermissionDenied
from modfs.object_store import Retrier, Transient, network
from modfs_gcs.client.network import PROXY_LOGIN, describe, diagnose, find_cause, origin_of
from modfs_gcs.client.refusals import SIGN_IN, asked_pause, may_pass

# Between attempts to replace a token that still serves.
_REST = 10.0
_OAUTH_ERROR = re.compile(rb'"error"\s*:\s*"([a-z_]{1,40})"')


class Signer:
    """Keeps the token of one set of credentials fresh, for all threads."""

    def __init__(self, credentials: Any, timeout: float, retrier: Retrier) -> None:
        self._credentials = credentials
        self._timeout = timeout
        self._retrier = retrier
        self._lock = threading.Lock()
        self.edition = 0
        """How many tokens have been fetched."""
        self._refused = -1
        self._failure: Error | None = None
        self._rest_until = 0.0

    def sign(self, headers: dict[str, str]) -> int:
        """Add the token to `headers`, and return its edition."""
        known_failure = self._failure
        with self._lock:
            if self._refused == self.edition or not self._credentials.valid:
                self._renew(known_failure)
            self._credentials.apply(headers)
            return self.edition

    def expire(self, edition: int) -> None:
        """Replace that token before the next request, since the service refused it."""
        self._refused = max(self._refused, edition)

    def _renew(self, known_failure: Error | None) -> None:
        if time.monotonic() < self._rest_until and self._still_serves():
            return
        if isinstance(self._failure, Transient) and self._failure is not known_failure:
            # It came while this thread waited. Were each to try in turn, the waits would add up.
            raise _for_the_request(self._failure)
        try:
            with token_requests(self._timeout, self._retrier) as request:
                self._credentials.refresh(request)
        except Transient as failure:
            self._failure = _for_the_request(failure)  # A copy, which holds no caller's frames.
            self._rest_until = time.monotonic() + _REST
            if not self._still_serves():
                raise
        else:
            self._failure = None
            self.edition += 1

    def _still_serves(self) -> bool:
        """google-auth calls a token invalid some minutes before the service does."""
        expiry = self._credentials.expiry
        has_time = expiry is not None and datetime.now(UTC).replace(tzinfo=None) < expiry
        return has_time and bool(self._credentials.token) and self._refused != self.edition


@contextmanager
def token_requests(timeout: float, retrier: Retrier) -> Iterator[Request]:
    """Yield a transport for google-auth, and turn what that raises into modfs's errors."""
    request = _Request(timeout, retrier)
    try:
        with request.session:
            yield request
    except Error:
        raise
    except exceptions.GoogleAuthError as error:
        # A cause may quote the reply, and after a success that is a secret.
        raise request.explain(error) from (None if request.status == 200 else error)
    except (LookupError, TypeError, ValueError):
        if request.status != 200:
            raise
        raise request.passing(f"{request.peer} sent something else") from None


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> str | None:
        """The body of a request for a token is a credential, so it goes to no other host."""
        target = super().get_redirect_target(resp)
        is_home = target and origin_of(urljoin(resp.url, target)) == origin_of(resp.url)
        return target if is_home else None


class _Request(Request):
    """Raises `Transient` through google-auth, whose own retries miss some and know no deadline."""

    def __init__(self, timeout: float, retrier: Retrier) -> None:
        super().__init__(_Session())
        self.session.trust_env = False
        self._timeout = timeout
        self._retrier = retrier
        self.peer = ""
        self.status: int | None = None
        self._is_metadata = False
        self._said = ""

    def __call__(
        self,
        url: str,
        method: str = "GET",
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        **keywords: Any,
    ) -> Any:
        origin, timeout = origin_of(url), min(timeout or self._timeout, self._timeout)
        # A proxy would answer for its own machine.
        self._is_metadata = "metadata-flavor" in map(str.lower, headers or ())
        proxy = None if self._is_metadata else network.proxy_for(url)
        self.peer, self.status = describe(origin, proxy), None
        if proxy:
            keywords.setdefault("proxies", {"all": proxy.url})
        if url.startswith("https:") and not self._is_metadata:
            network.tls_context()  # It says what is wrong with a bundle.
            keywords.setdefault("verify", network.ca_bundle())
        try:
            reply = super().__call__(url, method, body, headers, timeout, **keywords)  # type: ignore[no-untyped-call]
        except exceptions.TransportError as error:
            if self._is_metadata and url == origin:
                raise  # This asks whether there is a metadata service, and most machines have none.
            failure = diagnose(error, self.peer, timeout)
            if not isinstance(failure, Transient):
                raise failure from error
            if self._is_metadata or failure.delivered:
                raise self.passing(failure.message) from error
            raise _for_the_request(failure) from error
        self.status, code = reply.status, _OAUTH_ERROR.search(reply.data)
        self._said = f"{self.peer} answered HTTP {reply.status} {code[1].decode() if code else ''}"
        if may_pass(reply.status):
            raise self.passing(self._said.rstrip(), asked_pause(reply.headers))
        return reply

    def passing(self, reason: str, pause: float = 0.0) -> Transient:
        """Return the failure of a service that exists, and so gets all of `retry_deadline`."""
        self._retrier.has_answered = True
        return _for_the_request(Transient(reason, pause=pause))

    def explain(self, error: exceptions.GoogleAuthError) -> Error:
        if ours := find_cause(error, Error):
            return ours
        is_refused = self.status is not None and self.status >= 300
        if error.retryable or (find_cause(error, exceptions.TransportError) and not is_refused):
            return self.passing(f"google-auth raised {type(error).__name__}")
        said = f" ({self._said.rstrip()})" if is_refused else ""
        if self.status == 407:
            return PermissionDenied(f"the proxy refused the login: {PROXY_LOGIN}{said}")
        if isinstance(error, exceptions.DefaultCredentialsError):
            return PermissionDenied(f"no Google credentials were found: {SIGN_IN}")
        if self._is_metadata:
            return PermissionDenied(f"this machine has no usable service account: {SIGN_IN}{said}")
        return PermissionDenied(f"the credentials have expired or been revoked: {SIGN_IN}{said}")


def _for_the_request(failure: Transient) -> Transient:
    """Whatever became of the request for a token, the one that needed it was never sent."""
    message = "no access token could be fetched: "
    message += failure.message.removeprefix(message)
    return Transient(message, delivered=False, pause=failure.pause)
