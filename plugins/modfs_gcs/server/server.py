"""The server's public face: it joins the layers and runs them in the background."""

import threading
from collections.abc import Iterable
from typing import Self

from .api import Api
from .errors import ApiError
from .store import Store
from .wire import Listener

_SECONDS_TO_NOTICE_CLOSE = 0.02


class Server:
    """Serves the GCS JSON API on 127.0.0.1, from its creation until `close`.

    Port 0 takes a free port. Objects live in memory and go with the server.
    """

    def __init__(self, buckets: Iterable[str] = (), port: int = 0) -> None:
        if isinstance(buckets, str):
            raise TypeError(f"buckets is a list of names; pass [{buckets!r}]")
        self._store = Store()
        for name in dict.fromkeys(buckets):
            self.create_bucket(name)
        self._listener = Listener(port, Api(self._store))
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

    def create_bucket(self, name: str) -> None:
        """Add an empty bucket. A name that is invalid or taken is a `ValueError`."""
        try:
            self._store.create_bucket(name)
        except ApiError as error:
            raise ValueError(str(error)) from None

    def close(self) -> None:
        """Stop listening and drop every connection. Closing again does nothing."""
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
