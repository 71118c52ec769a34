"""The calls on keys that the kit builds on. Each makes one attempt.

The kit knows a directory's marker as `dir/`. Other tools, and a hierarchical namespace, keep a
flagged blob named `dir`, called a folder here. It is shown to the kit as that marker.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from azure.storage.blob import BlobClient, BlobProperties, BlobType

from modfs.abi import Capability, Entry, FileStat, WriteMode, WriteOptions
from modfs.errors import (
    AlreadyExists,
    Changed,
    InvalidArgument,
    NotFound,
    OutOfRange,
    PermissionDenied,
)
from modfs.object_store import MultipartStore, Transient, crc32c
from modfs.threads import map_in_threads
from modfs_azure import options as azure_options
from modfs_azure import records
from modfs_azure.blocks import BlockUpload, Staging, is_ours
from modfs_azure.connection import connect
from modfs_azure.download import open_range
from modfs_azure.failures import translated
from modfs_azure.grants import Grants

_BATCH = 256
_LARGEST_BLOCK = 4000 * 1024 * 1024
_CLOCK_SKEW = timedelta(seconds=2)


class Container(MultipartStore):
    """One container, as a flat store."""

    Options = azure_options.Options
    retried_errors = (Transient,)

    def __init__(self, scheme: str, authority: str, options: azure_options.Options) -> None:
        super().__init__(scheme, authority, options)
        self.client = connect(authority, options)
        self.grants = Grants(self.client)

    def close(self) -> None:
        self.client.close()

    def head(self, key: str) -> FileStat:
        return self._stat(key, self.properties(key))

    def write_id_of(self, key: str) -> str | None:
        return self.properties(key).metadata.get(records.WRITE_ID)

    def vouches_for_checksum(self, key: str) -> bool:
        """A blob that was made of blocks has no MD5 to seal its checksum, but they have our ids."""
        found = self.properties(key)
        if found.blob_type != BlobType.BLOCKBLOB:
            return False
        if found.content_settings.content_md5:
            return True
        blocks = Staging.of(self.blob(key), self.uri(f"/{key}"), "committed")
        return not blocks.sizes or any(map(is_ours, blocks.sizes))

    def directory_identity(self, prefix: str) -> Hashable:
        return ("az", self.client.primary_hostname, self.client.container_name, prefix)

    def list_objects(self, prefix: str, shallow: bool) -> Iterator[Entry]:
        is_empty, directories = True, set()  # One directory may have a folder and a marker.
        for found in self.listing(prefix, shallow):
            is_empty, key = False, _key_of(found)
            if not key.endswith("/"):
                yield Entry(key, is_dir=False, stat=self._stat(key, found))
            elif key not in directories:
                directories.add(key)
                yield Entry(key, is_dir=True)
        if (is_empty or not shallow) and prefix not in directories and self._folder(prefix):
            yield Entry(prefix, is_dir=True)

    def has_objects(self, prefix: str) -> bool:
        # Without its slash, the prefix finds a folder too. Only a neighbour costs a second request.
        first = next(self.listing(prefix[:-1], results_per_page=1), None)
        if first is None or _key_of(first).startswith(prefix):
            return first is not None
        return next(self.listing(prefix, results_per_page=1), None) is not None

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        uri, pin = self.uri(f"/{key}"), records.matching(stat.version)
        with (
            suppress(NotFound, Changed, OutOfRange),
            open_range(self.blob(key), uri, offset, len(buffer), **pin) as (found, receive),
        ):
            if records.version_of(found) == stat.version:  # A server may ignore the condition.
                return receive(buffer)
        raise Changed("the file was replaced or deleted while it was read", uri)

    @contextmanager
    def open_latest(
        self, key: str, offset: int, length: int
    ) -> Iterator[tuple[FileStat, Callable[[memoryview], int]] | None]:
        with ExitStack() as stack:
            opened, reply = None, open_range(self.blob(key), self.uri(f"/{key}"), offset, length)
            with suppress(OutOfRange):
                found, receive = stack.enter_context(reply)
                opened = (self._stat(key, found), receive) if found.size else None
            yield opened

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        try:
            self._put_blob(key, key, data, options)
        except InvalidArgument:
            if not key.endswith("/"):
                raise
            with suppress(AlreadyExists):  # A hierarchical namespace wants a folder.
                self._put_blob(key[:-1], key, data, options._replace(mode=WriteMode.CREATE))
        except AlreadyExists:
            with suppress(NotFound):
                with suppress(PermissionDenied), translated(self.uri(f"/{key}")):
                    self.blob(key).get_blob_properties()
                raise
            # Azurite takes staged blocks for a file, except when it commits a list of them.
            upload = self.start_upload(key, options)
            upload.finish([upload.put_part(0, data)] if data else [])

    def start_upload(self, key: str, options: WriteOptions) -> BlockUpload:
        def discard(ours: set[bytes]) -> None:
            if (staging := self.abandoned(key)) and ours.issuperset(staging.sizes):
                self.discard(key, staging)

        return BlockUpload(self.blob(key), self.uri(f"/{key}"), options, discard)

    def part_size(self, number: int, size_hint: int | None) -> int:
        return min(super().part_size(number, size_hint), _LARGEST_BLOCK)

    def delete(self, key: str) -> None:
        folder = self._folder(key) if key.endswith("/") else None
        if folder:
            with suppress(NotFound, Changed):  # What has taken its place, perhaps a file, stays.
                self.delete_blob(key[:-1], **records.matching(records.version_of(folder)))
        # Beside a folder there may be no marker, and in a hierarchical namespace there cannot be.
        with suppress(*(NotFound, InvalidArgument) if folder else ()):
            self.delete_blob(key)

    def delete_many(self, keys: list[str]) -> list[str]:
        def delete(batch: list[str]) -> list[str]:
            # The SDK's parser raises anything at a broken reply. `delete` will find out the rest.
            with suppress(Exception):
                replies = self.client.delete_blobs(*batch, raise_on_any_failure=False)
                # They need not come in order, so it is all or nothing.
                if sum(reply.status_code in (202, 404) for reply in replies) == len(batch):
                    return []
            return batch

        if len(keys) <= self.concurrency or not all(map(_is_addressable, keys)):
            return keys
        batches = [keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH)]
        return [key for left in map_in_threads(delete, batches, self.concurrency) for key in left]

    # For the filesystem.

    def blob(self, key: str) -> BlobClient:
        if not _is_addressable(key):
            raise InvalidArgument(
                "a request for this name would reach another", self.uri(f"/{key}")
            )
        return self.client.get_blob_client(key)

    def delete_blob(self, key: str, **condition: Any) -> None:
        with translated(self.uri(f"/{key}")):
            self.blob(key).delete_blob(**condition)

    def properties(self, key: str, is_folder: bool = False) -> BlobProperties:
        with translated(self.uri(f"/{key}")):
            found = self.blob(key).get_blob_properties()
        if records.is_folder(found) != is_folder:
            raise NotFound("no such file", self.uri(f"/{key}"))
        return found

    def listing(self, prefix: str, shallow: bool = False, **settings: Any) -> Iterator[Any]:
        """Yield the SDK's blobs and prefixes. Each page is retried by itself."""
        method = self.client.walk_blobs if shallow else self.client.list_blobs
        pages = method(prefix or None, **{"include": ["metadata"], **settings}).by_page()
        uri = self.uri(f"/{prefix}")
        while page := self.retrier.call(partial(translated(uri)(next), pages, None), uri):
            yield from page

    def abandoned(self, key: str) -> Staging | None:
        """Return the blocks under a name that has no file. No others can be deleted."""
        staging = None
        with suppress(NotFound):
            staging = Staging.of(self.blob(key), self.uri(f"/{key}"))
            if staging.sizes:
                self.head(key)
            return None
        return staging

    def discard(self, key: str, staging: Staging) -> bool:
        """Delete what `abandoned` found, unless that could take a file with it."""
        with suppress(NotFound, Changed, PermissionDenied):
            if self.confirm_capabilities(Capability.CONDITIONAL_DELETE, f"/{key}"):
                # A file that is committed just now is too new for the condition.
                self.delete_blob(key, if_unmodified_since=staging.seen - _CLOCK_SKEW)
                return True
        return False

    def _put_blob(self, name: str, key: str, data: memoryview, options: WriteOptions) -> None:
        md5, headers = records.md5_of(data)
        described = records.description(key, len(data), crc32c.extend(0, data), md5)
        with translated(self.uri(f"/{key}"), **records.refusals(options)):
            terms = records.terms(options, described)
            self.blob(name).upload_blob(bytes(data), overwrite=True, headers=headers, **terms)

    def _folder(self, prefix: str) -> BlobProperties | None:
        with suppress(NotFound):
            return self.properties(prefix[:-1], is_folder=True) if prefix.strip("/") else None
        return None

    def _stat(self, key: str, found: BlobProperties) -> FileStat:
        return FileStat(
            found.size,
            int(found.last_modified.timestamp()) * 10**9,
            is_dir=False,
            version=records.version_of(found),
            identity=self.directory_identity(key),
            checksum=records.checksum_of(found),
        )


def _key_of(found: Any) -> str:
    name: str = found.name
    return name if name.endswith("/") or not records.is_folder(found) else f"{name}/"


def _is_addressable(key: str) -> bool:
    return {".", ".."}.isdisjoint(key.split("/"))  # HTTP clients resolve these.
