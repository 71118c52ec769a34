"""The server's public face: it joins the layers and runs them in the background."""

import threading
from collections.abc import Callable, Iterable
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

    Port 0 takes a free port. Objects live in memory and go with the server.

    `latency` is seconds added to each request, and `bandwidth` is bytes a second for each
    connection. A share `fault_rate` of the requests suffer a fault drawn from `seed`. A stall
    lasts `stall` seconds at most. `on_request` is called with each record that joins `requests`.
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
        """Add an empty bucket. A name that is invalid or taken is a `ValueError`.

        A private bucket serves only the accounts of `add_account`. With `limit_writes`, an object
        cannot be replaced until it is a second old.
        """
        try:
            self._store.create_bucket(
                name, BucketSettings(private, requester_pays, hierarchical, limit_writes)
            )
        except ApiError as error:
            raise ValueError(str(error)) from None

    def add_account(self, email: str, role: str) -> str:
        """Give an account a role on every private bucket, and return a bearer token for it.

        `role` is "viewer", "objects", "user" or "admin". A key file with this `client_email`
        gets more tokens if its `token_uri` is `/token` on this server.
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

        `fault` is 408, 429, a 5xx status, "reset", "stall", "cut", "flip", "partial", "expire",
        "empty-page", "replace" or "lost-reply". `match` is a regex to search the target for.
        """
        self._faults.inject(fault, method, match, times, skip)

    def close(self) -> None:
        """Stop listening and drop every connection. Closing again does nothing."""
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
