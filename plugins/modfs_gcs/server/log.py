"""The record of recent requests."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .messages import Request, Response

_CAPACITY = 100_000
_UPLOAD_ID = re.compile(r"\b(upload_id|uploadId)=[^&]*")


@dataclass(frozen=True)
class LoggedRequest:
    """One request, as the server saw it.

    Attributes:
        method: The HTTP method.
        target: The path and query, with the ids of uploads masked.
        status: The reply's status, or None if the client was sent none.
        received: The bytes in the request's body.
        sent: The bytes of the reply's body, including those that the client hung up on.
        fault: The fault that it suffered, if any.
    """

    method: str
    target: str
    status: int | None
    received: int
    sent: int
    fault: int | str | None

    def __str__(self) -> str:
        line = (
            f"{self.method} {self.target} {self.status or '-'} in={self.received} out={self.sent}"
        )
        return f"{line} fault={self.fault}" if self.fault else line


Record = LoggedRequest  # The name that stored pickles have for it.


class Log:
    """Reads like a list, oldest first. A request is in it before its client has the reply."""

    def __init__(self, listener: Callable[[LoggedRequest], object] | None) -> None:
        self._records: deque[LoggedRequest] = deque(maxlen=_CAPACITY)
        self._listener = listener
        self._lock = threading.Lock()

    def add(self, request: Request, response: Response | None, fault: int | str | None) -> None:
        """Log a request, with its reply and its fault. Only the server calls this."""
        record = LoggedRequest(
            request.method,
            _UPLOAD_ID.sub(r"\1=***", request.target),
            response.status if response else None,
            len(request.body),
            response.size_sent if response and request.method != "HEAD" else 0,
            fault,
        )
        with self._lock:
            self._records.append(record)
            if self._listener:
                self._listener(record)

    def clear(self) -> None:
        """Forget the requests so far."""
        with self._lock:
            self._records.clear()

    def __iter__(self) -> Iterator[LoggedRequest]:
        with self._lock:
            return iter(list(self._records))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int | slice) -> LoggedRequest | list[LoggedRequest]:
        return list(self)[index]

    def __repr__(self) -> str:
        return repr(list(self))
