"""The `s3://` filesystem."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from modfs.abi import Capability, Entry, FileStat, FileSystem, WriteOptions
from modfs.errors import (
    Changed,
    Error,
    InvalidArgument,
    NotFound,
    OutOfRange,
    PermissionDenied,
    Unimplemented,
)
from modfs.object_store import Conditions, MultipartStore, Transient, Upload
from modfs.threads import map_in_threads
from modfs_s3 import copying, failures, reading, sweeping, writing
from modfs_s3 import options as s3_options
from modfs_s3.client import Client

__all__ = ["S3FileSystem"]

_MIB = 1024 * 1024
_LONGEST_KEY = 1024
_KEYS_IN_A_BATCH = 1000
_BATCH_DEADLINE = 5.0


class S3FileSystem(MultipartStore):
    """One bucket. Whatever it publishes is durable."""

    abi_version = 1
    abi_revision = 2
    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.EXCLUSIVE_CREATE
        | Capability.CONDITIONAL_WRITE
        | Capability.CLONE
        | Capability.PINNED_READ
        | Capability.IMPLICIT_DIRECTORIES
        | Capability.CROSS_PROCESS
        | Capability.FORK_SAFE
    )
    Options = s3_options.Options
    retried_errors = (Transient,)

    def __init__(self, scheme: str, authority: str, options: s3_options.Options) -> None:
        super().__init__(scheme, authority, options)
        self._lock = threading.Lock()
        self._connected: Client | None = None
        self._conditions = Conditions(self, lambda: self._client.is_amazon)

    def close(self) -> None:
        if self._connected is not None:
            self._connected.close()

    def confirm_capabilities(self, wanted: Capability, path: str) -> Capability:
        found = self._conditions.confirm(wanted, path)
        if Capability.FILES_HIDE_DIRECTORIES in wanted and not self._client.is_amazon:
            if self._client.server is None:
                with suppress(NotFound, PermissionDenied):
                    self.stat(path)
            if self._client.server == "MinIO":
                found |= Capability.FILES_HIDE_DIRECTORIES
        return found

    def normalize(self, path: str) -> str:
        path = super().normalize(path)
        try:
            size = len(path.encode()) - 1
        except UnicodeEncodeError:
            raise InvalidArgument("a key must be valid UTF-8", self.uri(path)) from None
        if size > _LONGEST_KEY:
            raise InvalidArgument(f"a key has at most 1,024 bytes, not {size:,}", self.uri(path))
        return path

    # Reading.

    def head(self, key: str) -> FileStat:
        reply = reading.head(self._client, key)
        return reading.describe(self._client, key, reply["ContentLength"], reply)

    def stat(self, path: str) -> FileStat:
        try:
            return super().stat(path)
        except PermissionDenied as error:
            # An account that is confined to `team/` may not ask about the key `team`.
            prefix = f"{path}/".lstrip("/")
            if failures.code_of(error) != "AccessDenied" or not self.has_objects(prefix):
                raise
            return FileStat(0, 0, is_dir=True, identity=self.directory_identity(prefix))

    def list_objects(self, prefix: str, shallow: bool) -> Iterator[Entry]:
        for page in self._pages(prefix, {"Delimiter": "/"} if shallow else {}):
            for row in page.get("Contents", ()):
                stat = reading.describe(self._client, row["Key"], row["Size"], row)
                yield Entry(row["Key"], is_dir=False, stat=stat)
            yield from (Entry(row["Prefix"], is_dir=True) for row in page.get("CommonPrefixes", ()))

    def has_objects(self, prefix: str) -> bool:
        return any(page.get("Contents") for page in self._pages(prefix, {"MaxKeys": 1}))

    def directory_identity(self, prefix: str) -> Hashable:
        return self._client.identity(prefix)

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        length = None if len(buffer) == stat.size else len(buffer)
        with (
            suppress(NotFound, OutOfRange, Changed),
            reading.get(self._client, key, offset, length, IfMatch=stat.version) as (now, receive),
        ):
            if now.version == stat.version:  # Or the server has ignored the condition.
                return receive(buffer)
        raise Changed("the file was replaced or deleted after it was opened")

    @contextmanager
    def open_latest(
        self, key: str, offset: int, length: int
    ) -> Iterator[tuple[FileStat, Callable[[memoryview], int]] | None]:
        # Hanging up on what is not needed costs less than a request for the checksum.
        span = None if offset == 0 and length >= 8 * _MIB else length
        with ExitStack() as reply:
            try:
                stat, receive = reply.enter_context(reading.get(self._client, key, offset, span))
            except OutOfRange:
                yield None
                return
            if span and offset == 0 and 0 < stat.size <= span:  # It is the whole after all.
                now = self.head(key)
                stat = now if now.version == stat.version else stat
            yield stat, receive

    # Writing.

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        writing.put(self._client, key, data, options)

    def start_upload(self, key: str, options: WriteOptions) -> Upload:
        self._conditions.require_in_parts(key, options)
        headers = writing.headers_for(key, options)
        upload = writing.S3Upload(self._client, key, options, headers, with_crc=True)
        # Each part costs the server some milliseconds, and sixteen can be on their way.
        size = options.size_hint or 0
        upload.range_size = self.options.part_size or max(
            self.part_size(0, size), min(size // 16, 32 * _MIB), -(-size // writing.MOST_PARTS)
        )
        return upload

    def part_size(self, number: int, size_hint: int | None) -> int:
        size: int | None = self.options.part_size
        if size is None and self._client.endpoint.endswith(".r2.cloudflarestorage.com"):
            # R2 wants equal parts. These leave room for twice the hint, or for 312 GiB.
            size = max(32 * _MIB, (size_hint or 0) // 5000)
        return size or super().part_size(number, size_hint)

    def write_id_of(self, key: str) -> str | None:
        metadata = reading.head(self._client, key)["Metadata"]
        return next((metadata[name] for name in metadata if name.lower() == writing.WRITE_ID), None)

    def copy_from(
        self,
        source: FileSystem,
        source_path: str,
        path: str,
        options: WriteOptions,
        progress: Callable[[int], None],
    ) -> None:
        if isinstance(source, S3FileSystem) and source._client.service == self._client.service:
            with source.expecting_file(source_path) as source_key:
                head = partial(reading.head, source._client, source_key)
                original = source.retrier.call(head, source.uri(source_path))
            target = self, self._conditions, self._client, self.file_key(path)
            copy = copying.Copy(source._client, source_key, original, *target)
            # The server may be unable to copy, or this bucket's account to read the other.
            with suppress(Unimplemented, *[PermissionDenied] * (source is not self)):
                if copy.run(options, progress):
                    return
        super().copy_from(source, source_path, path, options, progress)

    # Deleting.

    def delete(self, key: str) -> None:
        self._client.request("delete_object", Key=key)

    def delete_version(self, path: str, version: Hashable) -> None:
        def attempt(key: str) -> None:
            self._client.request("delete_object", Key=key, IfMatch=writing.etag_of(version))

        self.delete_once(path, attempt)

    def delete_many(self, keys: list[str]) -> list[str]:
        def delete(batch: list[str]) -> list[str]:
            objects = {"Objects": [{"Key": key} for key in batch]}
            attempt = partial(self._client.request, "delete_objects", Delete=objects)
            with suppress(Error):  # `delete` will find out why.
                reply = self.retrier.backoff(self.uri("/")).repeat(attempt, _BATCH_DEADLINE)
                return [row["Key"] for row in reply.get("Deleted", ())]
            return []

        # A server's XML parser may refuse any other key, or take it for a different one.
        safe = [key for key in keys if key.isprintable() and key == key.strip()]
        batches = [safe[i : i + _KEYS_IN_A_BATCH] for i in range(0, len(safe), _KEYS_IN_A_BATCH)]
        # Amazon allows 3,500 deletions a second under one prefix.
        deleted = set().union(*map_in_threads(delete, batches, min(self.concurrency, 3)))
        return [key for key in keys if key not in deleted]

    def sweep(self, path: str, min_age: float, dry_run: bool) -> Iterator[Entry]:
        prefix = f"{path}/".lstrip("/")

        def request(operation: str, **arguments: Any) -> Any:
            attempt = partial(self._client.request, operation, **arguments)
            return self.retrier.call(attempt, self.uri(path))

        return sweeping.sweep(request, prefix, min_age, dry_run, self._client.is_amazon)

    @property
    def _client(self) -> Client:
        """Made for the first request, and again after a failure to find credentials."""
        if self._connected is None:
            with self._lock:
                self._connected = self._connected or Client(self.authority, self.options)
        return self._connected

    def _pages(self, prefix: str, arguments: dict[str, Any]) -> Iterator[Any]:
        request = partial(self._client.request, "list_objects_v2", Prefix=prefix, **arguments)
        while len(prefix.encode()) <= _LONGEST_KEY:  # A key of full length has no room below it.
            yield (page := self.retrier.call(request, self.uri(f"/{prefix}")))
            if not page["IsTruncated"]:
                return
            request = partial(request, ContinuationToken=page["NextContinuationToken"])
