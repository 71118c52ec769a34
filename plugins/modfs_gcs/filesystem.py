"""The `gs://` filesystem."""

from __future__ import annotations

import re
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from modfs.abi import (
    Capability,
    Checksum,
    Entry,
    FileStat,
    FileSystem,
    WritableFile,
    WriteMode,
    WriteOptions,
)
from modfs.errors import (
    Changed,
    DirectoryNotEmpty,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unimplemented,
)
from modfs.object_store import MultipartStore, Retrier, Transient, Upload
from modfs_gcs import options as gcs_options
from modfs_gcs.client.api import Bucket
from modfs_gcs.client.batch import delete_in_batches
from modfs_gcs.client.download import Download, replaced
from modfs_gcs.client.folders import Folders
from modfs_gcs.client.objects import ABSENT, LONGEST_KEY, Draft, Object, new_id
from modfs_gcs.client.transport import Transport
from modfs_gcs.writing.appender import Appender
from modfs_gcs.writing.composite import Composer
from modfs_gcs.writing.resumable import ResumableUpload
from modfs_gcs.writing.staging import STAGING_PREFIX, is_staging

__all__ = ["GCSFileSystem"]

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,221}")
PART_SIZE = 8 * 1024 * 1024
LARGE_FILE = 64 * 1024 * 1024
"""A file that is known to be smaller is not worth staging objects, and keeps its MD5."""


class _Connection(NamedTuple):
    bucket: Bucket
    folders: Folders
    composer: Composer


class GCSFileSystem(MultipartStore):
    """One bucket of Google Cloud Storage. Whatever it publishes is durable."""

    abi_version = 1
    abi_revision = 2
    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.EXCLUSIVE_CREATE
        | Capability.APPEND
        | Capability.ATOMIC_RENAME
        | Capability.PINNED_READ
        | Capability.IMPLICIT_DIRECTORIES
        | Capability.CROSS_PROCESS
        | Capability.FORK_SAFE
        | Capability.CONDITIONAL_WRITE
        | Capability.CLONE
    )
    Options = gcs_options.Options
    stat_cache_max_age = 5.0

    def __init__(self, scheme: str, authority: str, options: gcs_options.Options) -> None:
        super().__init__(scheme, authority, options)
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._appended: weakref.WeakValueDictionary[str, Draft] = weakref.WeakValueDictionary()
        """The staging objects of appenders, whose drafts say more than `WriteOptions` can."""

    @property
    def retrier(self) -> Retrier:
        return self._bucket.transport.retrier

    def close(self) -> None:
        if self._connection is not None:
            self._bucket.transport.close()

    def normalize(self, path: str) -> str:
        path = super().normalize(path)
        try:
            size = len(path.encode()) - 1
        except UnicodeEncodeError:
            raise InvalidArgument("an object's name must be valid UTF-8", self.uri(path)) from None
        if size > LONGEST_KEY:
            raise InvalidArgument(
                f"an object's name has at most {LONGEST_KEY:,} bytes, not {size:,}", self.uri(path)
            )
        if "\r" in path or "\n" in path:
            raise InvalidArgument("an object's name cannot hold a line break", self.uri(path))
        return path

    # The object store.

    def head(self, key: str) -> FileStat:
        return self._stat(self._bucket.get(key))

    def list_objects(self, prefix: str, shallow: bool) -> Iterator[Entry]:
        markers, empty = set(), True
        for found in self._list(prefix, shallow):
            empty = False
            if isinstance(found, str):
                yield Entry(found, is_dir=True)
            elif found.key.endswith("/"):
                markers.add(found.key)
                yield Entry(found.key, is_dir=True)
            else:
                yield Entry(found.key, is_dir=False, stat=self._stat(found))
        if not shallow:
            folders = self._folders.below(prefix)
            yield from (Entry(name, is_dir=True) for name in folders if name not in markers)
        elif empty and self._folders.exists(prefix):
            yield Entry(prefix, is_dir=True)

    def has_objects(self, prefix: str) -> bool:
        first = next(self._list(prefix, shallow=False, limit=1), None)
        return first is not None or self._folders.exists(prefix)

    def write_id_of(self, key: str) -> str | None:
        return self._bucket.get(key).write_id

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        try:
            download = Download(self._bucket, key, _generation(stat.version), offset, len(buffer))
        except NotFound as error:
            raise replaced(self._bucket.uri(key)) from error
        return download.receive(buffer)

    @contextmanager
    def open_latest(
        self, key: str, offset: int, length: int
    ) -> Iterator[tuple[FileStat, Callable[[memoryview], int]] | None]:
        try:
            download = Download(self._bucket, key, None, offset, length)
        except NotFound as error:
            raise NotFound("no such file", self._bucket.uri(key)) from error
        with closing(download):
            found = download.describe()
            yield None if found is None else (self._stat(found), download.receive)

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        self._bucket.insert(self._draft(key, options), data)

    def start_upload(self, key: str, options: WriteOptions) -> Upload:
        draft = self._draft(key, options)
        # A stream may stay open for days, during which a clean-up would take its parts for litter.
        size = options.size_hint
        may_be_large = self.options.parallel_streams if size is None else size >= LARGE_FILE
        is_parallel = self.options.parallel_uploads and self.concurrency > 1 and not is_staging(key)
        if may_be_large and is_parallel and (upload := self._connect().composer.start(draft)):
            upload.range_size = PART_SIZE
            return upload
        return ResumableUpload(self._bucket, draft)

    def part_size(self, number: int, size_hint: int | None) -> int:
        return PART_SIZE  # The service takes any number of parts, so they need not grow.

    def delete(self, key: str) -> None:
        # Callers have just listed the key, so its absence is most likely a lost reply's doing.
        with suppress(NotFound):
            self._bucket.delete(key)
        if key.endswith("/"):
            self._folders.delete(key)

    def delete_many(self, keys: list[str]) -> list[str]:
        return delete_in_batches(self._bucket, keys, self.concurrency)

    def directory_identity(self, prefix: str) -> Hashable:
        return self._identity(prefix)

    # What the service does better than the base could.

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        self._new_key(path)
        return super().open_write(path, options)

    def open_append(self, path: str) -> WritableFile:
        return Appender(self._bucket, self._new_key(path), self._open_appended)

    def delete_file(self, path: str) -> None:
        self._change_latest(path, self._bucket.delete_exactly)

    def delete_version(self, path: str, version: Hashable) -> None:
        with self.expecting_file(path) as key:
            self._bucket.get(key)  # Or a lost reply would pass off its absence as a success.
            self._bucket.delete_if(key, _generation(version))

    def rename(self, source_path: str, path: str, durable: bool) -> None:
        key = self._new_key(path)
        self._change_latest(source_path, lambda source: self._bucket.move(source, key))

    def copy_from(
        self,
        source: FileSystem,
        source_path: str,
        path: str,
        options: WriteOptions,
        progress: Callable[[int], None],
    ) -> None:
        if isinstance(source, GCSFileSystem) and source._endpoint == self._endpoint:
            with source.expecting_file(source_path) as source_key:
                original = source._bucket.get(source_key)
            draft = self._draft(self._new_key(path), options)
            # Another bucket may be there for its class, and a KMS key serves only one location.
            if source.authority == self.authority:
                draft.placement = original.placement
            try:
                self._bucket.rewrite(source._bucket, original, draft, progress)
                return
            except PermissionDenied:
                if source.options == self.options:
                    raise
                # Each bucket has its own account, and ours may not read the other.
            except Unimplemented:
                pass  # A zonal bucket can be read, and cannot be the source of a rewrite.
        super().copy_from(source, source_path, path, options, progress)

    # Staging objects, which no listing shows.

    def list_dir(self, path: str) -> Iterator[Entry]:
        return filter(_is_visible, super().list_dir(path))

    def list_tree(self, path: str) -> Iterator[Entry]:
        return filter(_is_visible, super().list_tree(path))

    def delete_dir(self, path: str) -> None:
        try:
            super().delete_dir(path)
        except DirectoryNotEmpty:
            if any(self.list_dir(path)) or not self.sweep(path, float("-inf"), dry_run=False):
                raise
            with suppress(NotFound):  # Staging alone made it exist.
                super().delete_dir(path)

    def sweep(self, path: str, min_age: float, dry_run: bool) -> list[Entry]:
        directory = f"{path}/".lstrip("/")
        newest = time.time() - min_age
        stale = [
            found
            for found in self._list(directory + STAGING_PREFIX, shallow=True)
            if isinstance(found, Object) and is_staging(found.key)
            if found.mtime_ns / 1e9 <= newest
        ]
        if not dry_run:
            for part in stale:
                self.delete(part.key)
        return [Entry(p.key.removeprefix(directory), False, stat=self._stat(p)) for p in stale]

    @property
    def _bucket(self) -> Bucket:
        return self._connect().bucket

    @property
    def _folders(self) -> Folders:
        return self._connect().folders

    @property
    def _endpoint(self) -> str:
        return self._bucket.transport.endpoint

    def _connect(self) -> _Connection:
        """Find credentials on the first request, so that asking for capabilities needs none."""
        if self._connection is not None:
            return self._connection
        if not _BUCKET_NAME.fullmatch(self.authority):
            raise InvalidArgument(
                f"{self.authority!r} is not a bucket's name: write gs://bucket/name, with "
                "lower-case letters, digits, '-', '_' and '.' in the bucket"
            )
        with self._lock:
            if self._connection is None:
                root = self.uri("/")
                bucket = Bucket(Transport(self.options, root), self.authority, root)
                self._connection = _Connection(
                    bucket, Folders(bucket), Composer(bucket, self.concurrency)
                )
            return self._connection

    def _list(self, prefix: str, shallow: bool, limit: int | None = None) -> Iterator[Object | str]:
        if len(prefix.encode()) <= LONGEST_KEY:  # A name of full length has no room below it.
            yield from self._bucket.list(prefix, shallow, limit)

    def _change_latest(self, path: str, change: Callable[[Object], object]) -> None:
        """Change a file by its generation, so that a retry cannot touch a later one."""
        backoff = self.retrier.backoff(self.uri(path))
        while True:
            with self.expecting_file(path) as key:
                latest = self._bucket.get(key)
            try:
                change(latest)
                return
            except (Changed, NotFound):
                if not self._bucket.is_gone(latest):
                    raise
            backoff.wait(Transient("other writers keep changing the file", throttled=True))

    def _new_key(self, path: str) -> str:
        key = self.file_key(path)
        if is_staging(key):
            raise InvalidArgument("that name is reserved for modfs's staging", self.uri(path))
        if key.startswith(".well-known/acme-challenge/"):
            raise InvalidArgument("the service reserves that name", self.uri(path))
        return key

    def _draft(self, key: str, options: WriteOptions) -> Draft:
        condition = None if options.if_version is None else _generation(options.if_version)
        if options.mode is WriteMode.CREATE:
            condition = ABSENT
        return self._appended.get(key) or Draft(key, condition, options.write_id or new_id())

    def _open_appended(self, draft: Draft) -> WritableFile:
        self._appended[draft.key] = draft
        options = WriteOptions(WriteMode.REPLACE, write_id=draft.write_id)
        return super().open_write(f"/{draft.key}", options)

    def _identity(self, key: str) -> Hashable:
        return ("gs", self._endpoint, self.authority, key)

    def _stat(self, found: Object) -> FileStat:
        return FileStat(
            found.size,
            found.mtime_ns,
            is_dir=False,
            version=found.generation,
            identity=self._identity(found.key),
            checksum=None if found.crc is None else Checksum("crc32c", f"{found.crc:08x}"),
        )


def _generation(version: Hashable) -> int:
    if type(version) is not int or not ABSENT < version < 1 << 63:
        raise Changed(f"{version!r} is not a generation, so the file does not have that version")
    return version


def _is_visible(entry: Entry) -> bool:
    return entry.is_dir or not is_staging(entry.name)
