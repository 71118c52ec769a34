"""Connections to a host, directly or through its proxy, and what their failures mean."""

from __future__ import annotations

# The first connection would import this. A child forked during another thread's import of a
# module waits for ever for that module's lock.
import encodings.idna  # noqa: F401
import http.client
import io
import logging
import re
import ssl
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import urllib3

from modfs.errors import Error, InvalidArgument, PermissionDenied, Unavailable
from modfs.object_store import Transient, network
from modfs_gcs.options import Options

_E = TypeVar("_E", bound=BaseException)
Reply = urllib3.BaseHTTPResponse

PIECE_SIZE = 1024 * 1024
"""What one socket call moves. The timeout is for each call, so it does not limit a transfer."""
_SMALL_BODY = 64 * 1024
PROXY_LOGIN = "put the right user:password in the proxy's URL"
_ORIGIN = re.compile(r"[^/]*//[^/?#]*")
_UPLOAD_ID = re.compile(r"(upload_id=)[^&\s\"']+")
# By OpenSSL's code for a failed verification.
_CERTIFICATE_FAULTS = {
    **dict.fromkeys((9, 10), "has expired or is not yet valid: check it, and this machine's clock"),
    **dict.fromkeys((62, 64), "is for another host: check the host's name"),
}
_UNTRUSTED = "is not trusted: name its authority's file in REQUESTS_CA_BUNDLE"
_CERTIFICATE_REFUSED = re.compile(r"ALERT_(\w*CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED)")
_NOT_TLS = re.compile(r"WRONG_VERSION_NUMBER|UNKNOWN_PROTOCOL")
# Neither http.client nor PySocks gives a proxy's answer other than as text.
_LOGIN_REFUSED = re.compile(r"Tunnel connection failed: 40[17]|SOCKS5 authentication")
_HOST_FORBIDDEN = re.compile(r"Tunnel connection failed: 40[35]|Connection not allowed by ruleset")


class Sliceable(Protocol):
    """A stretch of a request's body. Each time that it is sent, it is taken in order from 0."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes | memoryview: ...


Body = Sequence[Sliceable]


class Route:
    """The pooled connections to one origin. They are closed once nothing refers to it."""

    def __init__(self, origin: str, options: Options, shows_certificate: bool = False) -> None:
        proxy, settings = network.proxy_for(origin), {}
        if origin.lower().startswith("https:"):
            make = _context_with_certificate if shows_certificate else network.tls_context
            settings["ssl_context"] = make()
        self.peer = describe(origin, proxy)
        self._origin = origin
        self._is_direct = proxy is None
        self._manager = network.pool_manager(proxy, options, **settings)
        self._pool: urllib3.HTTPConnectionPool | None = None

    def request(
        self, method: str, url: str, headers: dict[str, str], body: Body, stream: bool
    ) -> Reply:
        """Make one attempt. With `stream`, the reply's body is left unread."""
        is_small = sum(map(len, body)) <= _SMALL_BODY
        # A copy costs less than further packets.
        whole = b"".join(part[:] for part in body) if is_small and body else None
        if self._pool and is_small and not stream:
            target = "/" + url[len(self._origin) :].removeprefix("/")
            if reply := _exchange(self._pool, method, target, headers, whole):
                return reply
        reply = self._manager.urlopen(
            method,
            url,
            redirect=False,
            headers=headers,
            body=whole if is_small else _pieces(body),
            preload_content=not stream,
            decode_content=not stream,
        )
        if self._is_direct and not self._pool:
            self._pool = self._manager.connection_from_url(self._origin)
        return reply


def _exchange(
    pool: urllib3.HTTPConnectionPool,
    method: str,
    target: str,
    headers: dict[str, str],
    body: bytes | None,
) -> Reply | None:
    """Use an open connection, if one is idle, without urllib3's layers. They double the cost."""
    connection: Any = pool._get_conn()
    try:
        if connection.sock is None:
            return None
        http.client.HTTPConnection.request(connection, method, target, body, headers)
        reply = http.client.HTTPConnection.getresponse(connection)
        data = reply.read()
    except BaseException as error:
        connection.close()
        if isinstance(error, OSError | http.client.HTTPException):
            raise urllib3.exceptions.ProtocolError("the exchange failed") from error
        raise
    finally:
        pool._put_conn(connection)
    is_plain = data and "Content-Encoding" not in reply.headers
    fields = urllib3.HTTPHeaderDict(reply.getheaders())
    return urllib3.HTTPResponse(data if is_plain else io.BytesIO(data), fields, reply.status)


def _pieces(body: Body) -> Iterator[bytes | memoryview]:
    for part in body:
        for start in range(0, len(part), PIECE_SIZE):
            yield part[start : start + PIECE_SIZE]


def origin_of(url: str) -> str:
    """Return a URL's scheme, host and port, as it spells them."""
    found = _ORIGIN.match(url)
    return found[0] if found else ""


def describe(origin: str, proxy: urllib3.util.Url | None) -> str:
    return f"{origin} (through the proxy {proxy.scheme}://{proxy.netloc})" if proxy else origin


def diagnose(error: BaseException, peer: str, timeout: float) -> Error:
    """Return the error for a request that got no reply, from urllib3 or whatever wraps it."""
    failures = urllib3.exceptions
    *_, root = causes(error)
    detail = hide_upload_id(str(root))
    if unverified := find_cause(error, ssl.SSLCertVerificationError):
        fault = _CERTIFICATE_FAULTS.get(unverified.verify_code, _UNTRUSTED)
        return Unavailable(f"the certificate of {peer} {fault} ({unverified.verify_message})")
    if _CERTIFICATE_REFUSED.search(detail):
        return PermissionDenied(
            f"{peer} wants a client certificate that it knows: sign in, and set "
            f"GOOGLE_API_USE_CLIENT_CERTIFICATE=true ({detail})"
        )
    if _NOT_TLS.search(detail):
        return Unavailable(f"{peer} does not speak TLS: check the scheme and the port")
    if _LOGIN_REFUSED.search(detail):
        return PermissionDenied(f"{peer} cannot be reached: {PROXY_LOGIN} ({detail})")
    if _HOST_FORBIDDEN.search(detail):
        return PermissionDenied(f"{peer} is a host that the proxy forbids ({detail})")
    if find_cause(error, failures.ConnectTimeoutError) or find_cause(error, failures.ProxyError):
        return Transient(f"{peer} cannot be reached ({detail})", delivered=False)
    if find_cause(error, failures.TimeoutError) or find_cause(error, TimeoutError):
        return Transient(f"{peer} was silent for {timeout} s")
    return Transient(f"the connection to {peer} broke ({detail})")


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and what it wraps, but not an earlier one that was being handled."""
    yield error
    wrapped = (part for part in (*error.args, error.__cause__) if isinstance(part, BaseException))
    if inner := next(wrapped, None):
        yield from causes(inner)


def find_cause(error: BaseException, kind: type[_E]) -> _E | None:
    return next((cause for cause in causes(error) if isinstance(cause, kind)), None)


def hide_upload_id(text: str) -> str:
    """With an upload's id, anyone could write the object."""
    return _UPLOAD_ID.sub(r"\1<hidden>", text)


def _context_with_certificate() -> ssl.SSLContext:
    """Return a context that shows the certificate which Google's libraries find here today."""
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport import mtls

    context = network.tls_context(shared=False)
    try:
        mtls.load_default_client_cert(context)
    except GoogleAuthError as error:
        raise InvalidArgument(
            f"the client certificate cannot be loaded ({error}): mend it, "
            "or set GOOGLE_API_USE_CLIENT_CERTIFICATE=false"
        ) from error
    return context


def _hide_in_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if "upload_id=" in message:
        record.msg, record.args = hide_upload_id(message), None
    return True


# urllib3 logs the URL of every request.
for _logger in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_logger).addFilter(_hide_in_record)
