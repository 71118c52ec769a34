"""An upload in parts: what the store implements, and the parts on their way."""

from __future__ import annotations

import logging
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from modfs.abi import WriteMode, WriteOptions
from modfs.errors import (
    AlreadyExists,
    Changed,
    DataLoss,
    Error,
    NotFound,
    PermissionDenied,
    Unavailable,
)
from modfs.object_store import publishing
from modfs.object_store.calls import KeyCalls
from modfs.object_store.memory import allocate_to_fill, part_pool
from modfs.object_store.publishing import Fingerprint
from modfs.object_store.ranges import FileRange, send_blaming_file
from modfs.object_store.retries import Backoff

Fill = Callable[[memoryview, threading.Event], None]
"""Fills a part, and may give up once the event is set."""

_MOST_PARTS_AT_ONCE = 16
_ABORT_DEADLINE = 5.0

_log = logging.getLogger("modfs.object_store")


class Upload(ABC):
    """One object on its way in parts. Nothing but `finish` publishes it.

    Each method makes one attempt, and is called again if it raises one of `retried_errors`.
    """

    in_order: bool = False
    """Whether each part must wait for the one before it. Otherwise several threads send at once."""
    range_size: int | None = None
    """Set this if `put_part` can take a `FileRange`, and the store has `write_id_of`.

    A local file then comes in parts of this size, which hold next to no memory.
    """

    @abstractmethod
    def put_part(self, number: int, data: memoryview) -> Any:
        """Store one part, in place of any with that number, and return what `finish` needs of it.

        Args:
            number: Its place in the object, from 0.
            data: Flat bytes, never none, which are reused once this returns. Every part but the
                last has the size that `MultipartStore.part_size` gave.

        Raises:
            NotFound: The upload is gone.
        """

    @abstractmethod
    def finish(self, parts: list[Any]) -> None:
        """Publish the object in one step, on the terms that `start_upload` was given.

        Args:
            parts: What `put_part` returned, in order. There are at least two.

        Raises:
            AlreadyExists: The mode is `CREATE`, and an object has that key.
            Changed: `if_version` is set, and no object with that key has that version.
            NotFound: The upload is gone, as it is once it has been finished. If the store has
                discarded it for a wrong checksum, raise this from a `DataLoss`.
        """

    @abstractmethod
    def abort(self) -> None:
        """Discard the parts, and leave the object alone, even if a `finish` has just made it.

        Raises:
            NotFound: The upload is gone, as it is once it has been finished.
        """


class Transfer:
    """Drives one `Upload`, for one thread: sends its parts side by side, and ends it."""

    def __init__(self, store: KeyCalls, key: str, options: WriteOptions, upload: Upload) -> None:
        self._store = store
        self._key = key
        self._uri = store.uri(f"/{key}")
        self._options = options
        self._upload = upload
        self._most = 1 if upload.in_order else min(store.concurrency, _MOST_PARTS_AT_ONCE)
        self._receipts: list[Any] = []
        self._sent: dict[int, Fingerprint] = {}
        self._senders: dict[int, threading.Thread] = {}
        self._ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._failures: list[BaseException] = []
        self._cancelled = threading.Event()
        self.is_lost = False
        """Whether the upload is gone, for no reason that a new one would meet."""

    @property
    def count(self) -> int:
        """How many parts were handed over."""
        return len(self._receipts)

    @property
    def is_idle(self) -> bool:
        return not self._senders

    @property
    def is_parallel(self) -> bool:
        return self._most > 1

    @property
    def range_size(self) -> int | None:
        return self._upload.range_size if publishing.keeps_write_ids(self._store) else None

    def is_sending(self, number: int) -> bool:
        return number in self._senders

    def send_lent(self, parts: list[memoryview]) -> None:
        """Send memory that is the caller's, and return when it is not needed any more."""
        numbers = [self._start(partial(self._put, part)) for part in parts]
        while any(map(self.is_sending, numbers)):
            self.wait_for_one()

    def send_own(self, part: memoryview) -> memoryview:
        """Send a part in the background if the process can spare that much. Return a free one."""
        spare = self._borrow(len(part))
        if spare is None:
            self.send_lent([part])
            return part
        self._start(partial(self._put, part), borrowed=part)
        return spare

    def send_filled(self, size: int, fill: Fill) -> None:
        """Have a part's own thread fetch its bytes, and then send them."""
        part = self._borrow(size)
        if part is None:
            fill(part := allocate_to_fill(size), self._cancelled)
            self.send_lent([part])
        else:
            self._start(partial(self._put, part), part, partial(fill, part, self._cancelled))

    def send_range(self, part: FileRange) -> None:
        data: Any = part  # An upload that has a `range_size` takes more than its base class says.
        self._start(lambda n: send_blaming_file(part, partial(self._upload.put_part, n, data)))

    def have_made(self, attempt: Callable[[int], Any]) -> None:
        """Have the server make the next part in the background. `attempt` is given its number."""
        self._start(attempt)

    def finish(self) -> None:
        while self._senders:
            self.wait_for_one()
        part_pool.trim()
        was_told = False

        def attempt(options: WriteOptions) -> None:
            nonlocal was_told
            self._upload.finish(self._receipts)
            was_told = True

        try:
            publishing.settle(self._store, self._key, self._options, attempt, self._has_landed)
        except NotFound as error:
            raise self._explain_loss(error) from error
        if not was_told and publishing.keeps_write_ids(self._store):
            self.abort()  # The upload may have had more to clear up once it had published.

    def abort(self) -> None:
        self._cancelled.set()
        for sender in self._senders.values():
            if sender.is_alive():
                sender.join()  # Or its part could land after the others were discarded.
        self._senders.clear()
        self._failures.clear()
        part_pool.trim()
        try:
            self._store.retrier.backoff(self._uri).repeat(self._upload.abort, _ABORT_DEADLINE)
        except NotFound:
            pass
        except Error as error:
            _log.info("the parts of %s stay until a sweep: %s", self._uri, error.message)

    def _borrow(self, size: int) -> memoryview | None:
        """Wait for a part's turn and its memory. None means that other uploads hold it all."""
        while len(self._senders) >= self._most:
            self.wait_for_one()
        while (part := part_pool.take(size)) is None and self._senders:
            self.wait_for_one()
        return part

    def _start(
        self,
        attempt: Callable[[int], Any],
        borrowed: memoryview | None = None,
        prepare: Callable[[], None] = lambda: None,
    ) -> int:
        while len(self._senders) >= self._most:
            self.wait_for_one()
        number = self.count

        def send() -> None:
            try:
                if not self._cancelled.is_set():
                    prepare()  # Its failures are not this store's, so they are not retried.
                    backoff = Backoff(self._store.retrier, self._uri, self._cancelled)
                    self._receipts[number] = backoff.repeat(lambda: attempt(number))
            except BaseException as error:
                self._failures.append(error)
                self._cancelled.set()
            finally:
                if borrowed is not None:
                    part_pool.give_back(borrowed)
                self._ended.put(number)

        self._receipts.append(None)
        sender = threading.Thread(target=send, name="modfs-upload", daemon=True)
        self._senders[number] = sender
        try:
            sender.start()
        except RuntimeError:  # The interpreter is exiting, or has no more threads.
            send()
        return number

    def _put(self, part: memoryview, number: int) -> Any:
        receipt = self._upload.put_part(number, part)
        if not publishing.keeps_write_ids(self._store):
            self._sent[number] = Fingerprint.of(part)
        return receipt

    def wait_for_one(self) -> None:
        sender = self._senders.pop(self._ended.get())
        if sender.is_alive():
            sender.join()  # Its frame holds a view of memory that may be the caller's.
        if self._failures:
            failure = self._failures[0]  # The others may only follow from it.
            if isinstance(failure, NotFound):
                raise self._explain_loss(failure) from failure
            raise failure

    def _has_landed(self) -> bool:
        if len(self._sent) < self.count:  # The server made the parts, of bytes that we never saw.
            return publishing.undecidable()
        sent = (self._sent[number] for number in range(self.count))
        if not publishing.holds(self._store, self._key, self._options, sent):
            return False
        try:
            self._upload.abort()
        except NotFound:
            return True  # The bytes are ours, and the upload was used up in making them.
        return publishing.undecidable() if publishing.is_conditional(self._options) else True

    def _explain_loss(self, loss: NotFound) -> Error:
        """Say why the upload is gone, which is no reason to tell a writer that its file is."""
        store, options = self._store, self._options
        with suppress(PermissionDenied):
            store.retrier.call(lambda: store.has_objects(""), self._uri)  # The store may be gone.
            if publishing.is_conditional(options):
                try:
                    found = store.retrier.call(lambda: store.head(self._key), self._uri)
                except NotFound:
                    found = None
                if options.mode is WriteMode.CREATE:
                    if found is not None:
                        return AlreadyExists("a file has that name", self._uri)
                elif found is None or found.version != options.if_version:
                    return Changed("the file was changed after its version was read", self._uri)
        self.is_lost = True
        if isinstance(loss.__cause__, DataLoss):
            return DataLoss(loss.__cause__.message, self._uri)
        return Unavailable(
            "the upload expired or was discarded on the server: write the file again", self._uri
        )
