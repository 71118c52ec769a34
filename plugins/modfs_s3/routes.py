"""botocore's connections, made to follow the kit's rules for proxies and certificates."""

from __future__ import annotations

import socket
import threading
from typing import Any
from urllib.parse import urlsplit

from botocore.awsrequest import AWSHTTPConnectionPool, AWSHTTPSConnectionPool
from botocore.httpsession import URLLib3Session

from modfs.object_store import StoreOptions, network

_PIECE_SIZE = 1024 * 1024
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
]


class Routes:
    """Sends a session's requests, those for a role's keys included. Threads may share it."""

    def __init__(self, session: Any, options: StoreOptions) -> None:
        self._bundle = session.get_config_variable("ca_bundle") or network.ca_bundle()
        self._options = options
        self._lock = threading.Lock()
        self._routes: dict[str, _Route] = {}
        session.get_component("event_emitter").register_last("before-send", self._send)

    def close(self) -> None:
        for route in list(self._routes.values()):
            route.close()

    def _send(self, request: Any, **_: Any) -> Any:
        origin = "{}://{}".format(*urlsplit(request.url))
        with self._lock:
            if origin not in self._routes:
                self._routes[origin] = _Route(origin, self._bundle, self._options)
        return self._routes[origin].send(request)


class _Route(URLLib3Session):  # type: ignore[misc]
    """To one origin. If botocore drops the two private hooks, it loses only SOCKS and speed."""

    def __init__(self, origin: str, bundle: str, options: StoreOptions) -> None:
        proxy, scheme = network.proxy_for(origin), urlsplit(origin).scheme
        is_socks = proxy is not None and proxy.scheme not in ("http", "https")
        proxies = {scheme: proxy.url} if proxy and not is_socks else {}
        super().__init__(verify=bundle, proxies=proxies, timeout=options.timeout)
        settings: dict[str, Any] = {"blocksize": _PIECE_SIZE, "socket_options": _SOCKET_OPTIONS}
        if scheme == "https":
            settings["ssl_context"] = network.tls_context(bundle)
        if proxy and proxy.scheme == "https":
            settings["proxy_ssl_context"] = network.tls_context(bundle)
        self._pools = network.pool_manager(proxy, options, **settings)
        if not is_socks:  # These wait for `100 Continue`.
            waiting = {"http": AWSHTTPConnectionPool, "https": AWSHTTPSConnectionPool}
            self._pools.pool_classes_by_scheme = waiting

    def close(self) -> None:
        super().close()
        self._pools.clear()

    def _get_connection_manager(self, *_: Any) -> Any:
        return self._pools

    def _setup_ssl_cert(self, *_: Any) -> None:
        """Leave that to the context, or each connection would parse the bundle."""
