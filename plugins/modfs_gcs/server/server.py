"""The server's public face: it joins the layers and runs them in the background."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Self

from .access import Access
from .apis.batch import Batches
from .apis.json_api import JsonApi
from .apis.uploads import Uploads
from .errors import ApiError
from .faults import Faults
from .log import Log, LoggedRequest
from .network.link import Link
from .network.wire import Listener
from .storage.store import BucketSettings, Store

_SECONDS_TO_NOTICE_CLOSE = 0.02


class Server:
    """Serves the GCS JSON API on 127.0.0.1, from its creation until `close`.

    It serves from background threads. Objects live in memory and go with the server. Leaving a
    `with` block closes it.

    Args:
        buckets: The names of the buckets to start with. `create_bucket` makes other sorts.
        port: The port to listen on. 0 takes a free one.
        latency: Seconds added to each request.
        bandwidth: Bytes a second for each connection, both ways. None sets no limit.
        fault_rate: The share of requests, from 0 to 1, that suffer a random fault. Those are
            only faults that a correct client can survive.
        seed: Chooses the random faults. The same seed and order of requests give the same ones.
        stall: The most seconds for which a stall lasts.
        on_request: Is called with each entry that joins `requests`, before the reply is sent.

    Attributes:
        requests: The last 100,000 requests, oldest first. It reads like a list, and has `clear`.

    Raises:
        TypeError: `buckets` is one string, and not a list of them.
        ValueError: A bucket's name is invalid, or `latency`, `bandwidth`, `fault_rate` or `stall`
            is out of range.
        OSError: The port cannot be listened on, as when it is taken.
    """

    def __init__(
        self,
        buckets: Iterable[str] = (),
        port: int = 0,
        *,
        latency: float = 0.0,
        bandwidth: float | None = None,
        fault_rate: float = 0.0,
        seed: int = 0,
        stall: float = 10.0,
        on_request: Callable[[LoggedRequest], object] | None = None,
    ) -> None:
        if isinstance(buckets, str):
            raise TypeError(f"buckets is a list of names; pass [{buckets!r}]")
        self._store = Store()
        for name in dict.fromkeys(buckets):
            self.create_bucket(name)
        self.requests = Log(on_request)
        uploads = Uploads(self._store)
        self._access = Access(JsonApi(self._store, uploads), self._store)
        service = Batches(self._access)
        self._faults = Faults(service, self._store, uploads, self.requests, fault_rate, seed)
        self._listener = Listener(port, self._faults, Link(latency, bandwidth, stall))
        threading.Thread(
            target=self._listener.serve_forever,
            args=(_SECONDS_TO_NOTICE_CLOSE,),
            name="gcs-server",
            daemon=True,
        ).start()

    @property
    def url(self) -> str:
        """The value for `STORAGE_EMULATOR_HOST`, such as `http://127.0.0.1:4443`."""
        return self._listener.url

    def create_bucket(
        self,
        name: str,
        *,
        private: bool = False,
        requester_pays: bool = False,
        hierarchical: bool = False,
        limit_writes: bool = False,
    ) -> None:
        """Add an empty bucket.

        Args:
            name: The bucket's name.
            private: Serve only the accounts of `add_account`.
            requester_pays: Refuse a request that names no project to bill.
            hierarchical: Keep real folders, which outlive their objects.
            limit_writes: Refuse, with 429, to replace an object until it is a second old.

        Raises:
            ValueError: The name is invalid or taken.
        """
        try:
            self._store.create_bucket(
                name, BucketSettings(private, requester_pays, hierarchical, limit_writes)
            )
        except ApiError as error:
            raise ValueError(str(error)) from None

    def add_account(self, email: str, role: str) -> str:
        """Give an account a role on every private bucket, and return a bearer token for it.

        Args:
            email: The account. A key file with this `client_email` gets more tokens if its
                `token_uri` is `/token` on this server.
            role: "viewer" reads objects and folders. "objects" reads and writes objects, and
                "user" folders too. "admin" also reads and deletes the bucket itself.

        Raises:
            ValueError: The role is none of those.
        """
        return self._access.add_account(email, role)

    def expire_tokens(self) -> None:
        """Refuse every token issued so far."""
        self._access.expire_tokens()

    def inject(
        self,
        fault: int | str,
        *,
        method: str | None = None,
        match: str | None = None,
        times: int = 1,
        skip: int = 0,
    ) -> None:
        """Let `skip` requests that `fault` can apply to pass, and break the next `times`.

        A request suffers only the oldest rule that is due.

        Args:
            fault: A status to answer with: 408, 429 or 5xx. Or one of "reset", "stall", "cut",
                "flip", "partial", "expire", "empty-page", "replace" and "lost-reply".
            method: Count only the requests with this HTTP method.
            match: Count only the requests in whose path and query this regex is found.
            times: How many requests to break.
            skip: How many requests to let pass first.

        Raises:
            ValueError: The fault is unknown, `times` is below 1, or `skip` is below 0.
            re.error: `match` is not a regex.
        """
        self._faults.inject(fault, method, match, times, skip)

    def outage(self) -> AbstractContextManager[None]:
        """Answer every request with 503, for the length of a `with` block."""
        return self._faults.outage()

    def usage(self) -> int:
        """Return the bytes in the objects of all buckets. An unfinished upload is no object."""
        return self._store.size()

    def close(self) -> None:
        """Stop listening and drop every connection. Closing again does nothing."""
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
