"""The way to an HTTP service: which proxy the environment names, and whose certificates count."""

from __future__ import annotations

import functools
import ipaddress
import os
import ssl
import threading
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import certifi
import urllib3
from urllib3.util import Url, parse_url

from modfs.errors import InvalidArgument
from modfs.object_store.options import StoreOptions

__all__ = ["ca_bundle", "pool_manager", "proxy_for", "tls_context"]

_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_locks: dict[int, threading.Lock] = {}  # By process, since a fork may copy a lock that is held.


def proxy_for(url: str) -> Url | None:
    """Return the proxy, with its login, or None if the URL's host is reached directly.

    Args:
        url: Only its scheme, host and port count.

    Raises:
        InvalidArgument: The variable that applies holds no proxy's URL.
    """
    target, proxies = urlsplit(url), urllib.request.getproxies()
    kind = target.scheme if target.scheme in proxies else "all"
    if (
        kind not in proxies
        or target.hostname in _THIS_MACHINE
        or urllib.request.proxy_bypass(target.netloc)
        or any(_is_within(target.hostname, entry) for entry in proxies.get("no", "").split(","))
    ):
        return None
    with suppress(ValueError):  # It is not quoted, since it may hold a password.
        proxy = parse_url(proxies[kind] if "://" in proxies[kind] else f"http://{proxies[kind]}")
        if proxy.scheme in _SCHEMES and proxy.host and "@" not in proxy.request_uri:
            return proxy
    raise InvalidArgument(
        f"{kind.upper()}_PROXY must be a URL with a host, an optional login that is "
        f"percent-encoded, and one of the schemes {', '.join(_SCHEMES)}"
    )


def ca_bundle() -> str:
    """Return the file, or the directory, that holds the trusted authorities."""
    return next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None) or certifi.where()


def tls_context(bundle: str | None = None, *, shared: bool = True) -> ssl.SSLContext:
    """Return a context that trusts a bundle. Parsing one takes some 70 ms, so it is kept.

    Args:
        bundle: A file or a directory, in place of `ca_bundle()`.
        shared: False, for a context of your own that you may change.

    Raises:
        InvalidArgument: The bundle is missing, or holds no certificates.
    """
    path = bundle or ca_bundle()
    if not shared:
        return _new_context(path)
    version = os.stat(path).st_mtime_ns if os.path.exists(path) else None
    with _locks.setdefault(os.getpid(), threading.Lock()):
        return _cached_context(path, version, os.getpid())


def pool_manager(proxy: Url | None, options: StoreOptions, **settings: Any) -> urllib3.PoolManager:
    """Return urllib3's connections for a store. A request through them makes one attempt.

    Args:
        proxy: What `proxy_for` gave.
        options: They give the timeout, and how many connections are kept.
        settings: Further arguments for urllib3, such as `ssl_context`.
    """
    settings = {
        # Each transfer may split into ranges, and idle slots cost nothing.
        "maxsize": max(options.concurrency * 8, 64),
        "timeout": urllib3.Timeout(connect=options.timeout, read=options.timeout),
        "retries": False,
        **settings,
    }
    if proxy is None:
        return urllib3.PoolManager(**settings)
    address = proxy._replace(auth=None).url
    if proxy.scheme in ("http", "https"):
        login = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth) if proxy.auth else None)
        if proxy.scheme == "https":
            settings.setdefault("proxy_ssl_context", tls_context())
        return urllib3.ProxyManager(address, proxy_headers=login, **settings)
    from urllib3.contrib.socks import SOCKSProxyManager

    user, _, password = map(unquote, (proxy.auth or "").partition(":"))
    return SOCKSProxyManager(address, user or None, password or None, **settings)


def _is_within(host: str | None, addresses: str) -> bool:
    try:
        network = ipaddress.ip_network(addresses.strip(), strict=False)
        return ipaddress.ip_address(host or "") in network
    except ValueError:  # One of them is a name.
        return False


@functools.lru_cache(maxsize=4)
def _cached_context(path: str, version: int | None, process: int) -> ssl.SSLContext:
    return _new_context(path)


def _new_context(path: str) -> ssl.SSLContext:
    context = urllib3.util.create_urllib3_context()
    try:
        context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
    except OSError as error:
        problem = "is not a file of certificates" if os.path.exists(path) else "does not exist"
        origin = next((name for name, value in os.environ.items() if value == path), "a setting")
        raise InvalidArgument(f"{origin} names the CA bundle {path}, which {problem}") from error
    return context
