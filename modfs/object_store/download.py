"""Fetching an object's bytes: in parallel ranges, resumed, checked, and all from one version."""

from __future__ import annotations

import io
import threading
from contextlib import ExitStack, suppress

from modfs.abi import FileStat
from modfs.errors import Changed, DataLoss, NotFound, Unavailable
from modfs.object_store import crc32c
from modfs.object_store.calls import KeyCalls, Receive
from modfs.object_store.memory import prefer_huge_pages
from modfs.object_store.retries import CHECKSUM_ATTEMPTS, Backoff, Transient
from modfs.threads import map_in_threads

RANGE_SIZE = 16 * 1024 * 1024
_MOST_RANGES = 16
_MOST_SILENCES = 5  # A store that answers in good order with no bytes is not waiting for anything.
_LARGEST_OFFSET = 1 << 62  # A server's sums of offsets must not overflow.


class Download:
    """The bytes of one version. Safe to share between threads."""

    def __init__(self, store: KeyCalls, key: str, stat: FileStat) -> None:
        self.store = store
        self.stat = stat
        checksum = stat.checksum
        self.crc = int(checksum.value, 16) if checksum and checksum.algorithm == "crc32c" else None
        """What the store recorded. Without it, every checksum here is 0."""
        self._key = key
        self._uri = store.uri(f"/{key}")

    def fill(
        self,
        offset: int,
        buffer: memoryview,
        first: Receive | None = None,
        cancelled: threading.Event | None = None,
    ) -> int:
        """Fill `buffer`, whose range lies within the object, and return its checksum.

        The whole object is checked, and fetched again if it was damaged on the way.
        `first` is a reply from `offset` that is open already.
        """
        prefer_huge_pages(buffer)
        crc = self._fill_ranges(offset, buffer, first, cancelled)
        if self.crc is not None and len(buffer) == self.stat.size:
            before = None
            for _ in range(CHECKSUM_ATTEMPTS - 1):
                # Only bytes that come twice can show that the recorded checksum is the wrong one.
                if crc == self.crc or (crc == before and self._accepts(crc)):
                    break
                before, crc = crc, self._fill_ranges(offset, buffer, None, cancelled)
            self.check(crc)
        return crc

    def check(self, crc: int) -> None:
        """Raise unless `crc` is the checksum of the whole object."""
        if self._accepts(crc):
            return
        self._require_unchanged()
        raise DataLoss(
            f"the bytes that were read have CRC32C {crc:08x}, "
            f"and the service recorded {self.crc:08x}",
            self._uri,
        )

    def _accepts(self, crc: int) -> bool:
        if self.crc in (crc, None):
            return True
        store = self.store
        with suppress(NotFound):
            if not store.retrier.call(lambda: store.vouches_for_checksum(self._key), self._uri):
                self._require_unchanged()  # Or that was said of a later version.
                self.crc = None
        return self.crc is None

    def _require_unchanged(self) -> None:
        try:
            now = self.store.retrier.call(lambda: self.store.head(self._key), self._uri)
        except NotFound:
            now = None
        if now is None or (now.version, now.checksum) != (self.stat.version, self.stat.checksum):
            raise Changed("the file was replaced or deleted while it was read", self._uri)

    def _fill_ranges(
        self,
        offset: int,
        buffer: memoryview,
        first: Receive | None,
        cancelled: threading.Event | None,
    ) -> int:
        def fill(span: range) -> int:
            part = buffer[span.start : span.stop]
            backoff = Backoff(self.store.retrier, self._uri, cancelled)
            self._fill_range(offset + span.start, part, None if span.start else first, backoff)
            return 0 if self.crc is None else crc32c.extend(0, part)

        if len(buffer) <= RANGE_SIZE:
            return fill(range(len(buffer)))
        threads = min(self.store.concurrency, _MOST_RANGES)
        spans, crc = _cut(range(len(buffer)), threads), 0
        for span, part in zip(spans, map_in_threads(fill, spans, threads), strict=True):
            crc = crc32c.combine(crc, part, len(span))
        return crc

    def _fill_range(
        self, offset: int, buffer: memoryview, receive: Receive | None, backoff: Backoff
    ) -> None:
        store, done, silences = self.store, 0, 0
        while done < len(buffer):
            try:
                if receive is None:
                    count = store.read_range(self._key, self.stat, offset + done, buffer[done:])
                else:
                    count = receive(buffer)
            except store.retrier.errors as failure:
                backoff.wait(failure)
            else:
                done, silences = done + count, 0 if count else silences + 1
                if count:
                    backoff.reset()
                else:  # The size seen on opening tells an interruption from the end of the file.
                    self._wait_out(backoff, offset + done, silences)
            receive = None

    def _wait_out(self, backoff: Backoff, position: int, silences: int) -> None:
        message = f"the read was interrupted at byte {position} of {self.stat.size}"
        if silences == _MOST_SILENCES or not issubclass(Transient, self.store.retrier.errors):
            raise Unavailable(message, self._uri)
        backoff.wait(Transient(message))


def _cut(whole: range, threads: int) -> list[range]:
    """Cut a read into ranges. They grow fourfold before a thread takes a second, which costs more.

    The first does not grow, since it may have been asked for before the size was known.
    """
    rest = whole[RANGE_SIZE:]
    share = -(-len(rest) // max(threads - 1, 1))
    size = min(max(share, RANGE_SIZE), 4 * RANGE_SIZE)
    return [whole[:RANGE_SIZE], *(rest[at : at + size] for at in range(0, len(rest), size))]


def read_latest(store: KeyCalls, key: str, offset: int, length: int | None) -> bytes | None:
    """Read with no request for the stat, or return None if the first reply does not give it."""
    if length == 0 or offset > _LARGEST_OFFSET:  # No range can ask for these.
        return None
    with ExitStack() as reply:
        opened = store.retrier.call(
            lambda: reply.enter_context(
                store.open_latest(key, offset, min(length or RANGE_SIZE, RANGE_SIZE))
            ),
            store.uri(f"/{key}"),
        )
        if opened is None:
            return None
        stat, receive = opened
        rest = max(stat.size - offset, 0)
        # A BytesIO gives up its storage as bytes without a copy, which a bytearray cannot.
        result = io.BytesIO(bytes(rest if length is None else min(rest, length)))
        Download(store, key, stat).fill(offset, result.getbuffer(), receive)
    return result.getvalue()
