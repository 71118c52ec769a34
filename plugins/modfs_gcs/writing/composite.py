"""An upload whose parts go side by side, as staging objects, since each connection is capped."""

from __future__ import annotations

import posixpath
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from modfs.errors import AlreadyExists, Error, NotFound, PermissionDenied
from modfs.object_store import FileRange, Transient, Upload, crc32c
from modfs.threads import map_in_threads
from modfs_gcs.client.api import Bucket
from modfs_gcs.client.batch import delete_in_batches
from modfs_gcs.client.network import PIECE_SIZE
from modfs_gcs.client.objects import ABSENT, Draft, Object
from modfs_gcs.writing.staging import on_behalf_of, staging_key

_MOST_SOURCES = 32
_PROBE_LIFETIME = 60.0


class _Probe(NamedTuple):
    has_passed: bool
    expiry: float


class Composer:
    """Starts a bucket's composite uploads, and remembers what they have found out."""

    def __init__(self, bucket: Bucket, concurrency: int) -> None:
        self.bucket = bucket
        self.concurrency = concurrency
        self._deletes_sources = False
        self._probes: dict[str, _Probe] = {}
        """By directory, since a role can be given for a prefix."""

    def start(self, draft: Draft) -> Upload | None:
        """Return None if a role or a retention policy forbids reading or deleting the parts."""
        directory, now = posixpath.dirname(draft.key), time.monotonic()
        probes = {name: probe for name, probe in self._probes.items() if now < probe.expiry}
        if directory not in probes:
            with on_behalf_of(self.bucket.uri(draft.key)):
                probes[directory] = _Probe(self._can_stage(draft.key), now + _PROBE_LIFETIME)
            self._probes = probes
        return _CompositeUpload(self, draft) if probes[directory].has_passed else None

    def has_consumed(self, source: Object) -> bool:
        """Whether the compose that was told to delete its sources did. Some servers do not."""
        self._deletes_sources = self._deletes_sources or self.bucket.find(source.key) is None
        return self._deletes_sources

    def _can_stage(self, beside: str) -> bool:
        key = staging_key(beside)
        try:
            self.bucket.find(key)
            self.bucket.store(Draft(key), memoryview(b""))
            with suppress(NotFound):
                self.bucket.delete(key)
        except PermissionDenied:
            return False
        return True


class _Summed:
    """A part that gathers the checksum of the bytes that are taken from it."""

    def __init__(self, data: memoryview | FileRange) -> None:
        self._data = data
        self._taken = self.crc = 0

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, span: slice) -> memoryview:
        if not span.start:  # A redirect or a fresh token has it sent again.
            self._taken = self.crc = 0
        piece = self._data[span]
        self._taken, self.crc = self._taken + len(piece), crc32c.extend(self.crc, piece)
        return piece

    def take_rest(self) -> None:
        while self._taken < len(self):
            self[self._taken : self._taken + PIECE_SIZE]


class _CompositeUpload(Upload):
    """Every 32 neighbours are joined as soon as they are there, and so are 32 such joins.

    So few staging objects exist at once, however large the file.
    """

    def __init__(self, composer: Composer, draft: Draft) -> None:
        self._composer = composer
        self._bucket = composer.bucket
        self._draft = draft
        self._uri = composer.bucket.uri(draft.key)
        self._lock = threading.Lock()
        self._drafts: dict[int, Draft] = {}
        """The parts that are on their way, by number."""
        self._staged: set[str] = set()
        """Every name that may hold an object, even if no reply said so."""
        self._runs: dict[range, Object] = {}
        """The objects that wait to be joined, by the numbers of the parts that each holds."""

    def put_part(self, number: int, data: memoryview | FileRange) -> None:
        if number not in self._drafts:
            self._drafts[number] = self._new_draft()
        with on_behalf_of(self._uri):
            part = self._stage(self._drafts[number], data)
            del self._drafts[number]
            self._add(range(number, number + 1), part)

    def finish(self, parts: list[Any]) -> None:
        while len(runs := sorted(self._runs, key=lambda run: run.start)) > _MOST_SOURCES:
            last = runs[-_MOST_SOURCES:]
            with on_behalf_of(self._uri):
                joined = self._join([self._runs.pop(run) for run in last])
            self._runs[range(last[0].start, last[-1].stop)] = joined
        sources = [self._runs[run] for run in runs]
        self._bucket.compose(self._draft, sources)
        self._release(sources)

    def abort(self) -> None:
        self._discard(list(self._staged))

    def _stage(self, draft: Draft, data: memoryview | FileRange) -> Object:
        """Nobody sees a part, so it is checked once it is stored, and need be read only once."""
        summed = _Summed(data)
        try:
            part = self._bucket.post(draft, summed, crc=None)
        except AlreadyExists:  # An earlier attempt has landed.
            part = self._bucket.get(draft.key)
            summed.take_rest()
        if part.crc not in (summed.crc, None):
            self._bucket.delete_exactly(part)
            message = f"a part with CRC32C {summed.crc:08x} arrived with {part.crc:08x}"
            raise Transient(message, damaged=True)
        return part._replace(crc=summed.crc)

    def _add(self, run: range, stored: Object) -> None:
        width = len(run)
        start = run.start - run.start % (width * _MOST_SOURCES)
        whole = range(start, start + width * _MOST_SOURCES)
        neighbours = [range(first, first + width) for first in whole[::width]]
        with self._lock:
            self._runs[run] = stored
            if not all(neighbour in self._runs for neighbour in neighbours):
                return
            sources = [self._runs.pop(neighbour) for neighbour in neighbours]
        self._add(whole, self._join(sources))

    def _join(self, sources: list[Object]) -> Object:
        draft = self._new_draft()
        joined = self._bucket.make(draft, lambda: self._bucket.compose(draft, sources))
        self._release(sources)
        return joined

    def _new_draft(self) -> Draft:
        # The condition keeps an attempt that is late from replacing the generation that is joined.
        draft = Draft(staging_key(self._draft.key), ABSENT)
        self._staged.add(draft.key)
        return draft

    def _release(self, sources: list[Object]) -> None:
        keys = [source.key for source in sources]
        retrier = self._bucket.transport.retrier
        with suppress(Error):  # The compose has succeeded. What stays is hidden, until a sweep.
            if not self._composer.has_consumed(sources[0]):
                retrier.call(lambda: self._discard(keys), self._uri)
            self._staged.difference_update(keys)

    def _discard(self, keys: list[str]) -> None:
        def delete(key: str) -> None:
            with suppress(NotFound):
                self._bucket.try_delete(key)
            self._staged.discard(key)

        threads = self._composer.concurrency
        map_in_threads(delete, delete_in_batches(self._bucket, keys, threads), threads)
