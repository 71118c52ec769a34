"""The requests that the kit and the rules for folders build on. Each makes one attempt."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from azure.storage.blob import BlobClient, BlobProperties, BlobType

from modfs.abi import Capability, Checksum, FileStat, WriteOptions
from modfs.errors import (
    AlreadyExists,
    Changed,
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
from modfs_azure.folders import BlobStore, is_addressable, version_of
from modfs_azure.grants import Grants

_BATCH = 256
_LARGEST_BLOCK = 4000 * 1024 * 1024
_CLOCK_SKEW = timedelta(seconds=2)


class Container(BlobStore, MultipartStore):
    """One container, as a flat store."""

    Options = azure_options.Options
    retried_errors = (Transient,)

    def __init__(self, scheme: str, authority: str, options: azure_options.Options) -> None:
        super().__init__(scheme, authority, options)
        self.client = connect(authority, options)
        self.grants = Grants(self.client)

    def close(self) -> None:
        self.client.close()

    def write_id_of(self, key: str) -> str | None:
        found: str | None = self.properties(key).metadata.get(records.WRITE_ID)
        return found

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

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        uri, pin = self.uri(f"/{key}"), records.matching(stat.version)
        with (
            suppress(NotFound, Changed, OutOfRange),
            open_range(self.blob(key), uri, offset, len(buffer), **pin) as (found, receive),
        ):
            if version_of(found) == stat.version:  # A server may ignore the condition.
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
                opened = (self.stat_of(key, found), receive) if found.size else None
            yield opened

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        try:
            super().put(key, data, options)
        except AlreadyExists:
            with suppress(NotFound):
                with suppress(PermissionDenied):
                    self.get_blob(key)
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

    def delete_many(self, keys: list[str]) -> list[str]:
        def delete(batch: list[str]) -> list[str]:
            # The SDK's parser raises anything at a broken reply. `delete` will find out the rest.
            with suppress(Exception):
                replies = self.client.delete_blobs(*batch, raise_on_any_failure=False)
                # They need not come in order, so it is all or nothing.
                if sum(reply.status_code in (202, 404) for reply in replies) == len(batch):
                    return []
            return batch

        if len(keys) <= self.concurrency or not all(map(is_addressable, keys)):
            return keys
        batches = [keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH)]
        return [key for left in map_in_threads(delete, batches, self.concurrency) for key in left]

    # The calls on blobs.

    def blob(self, name: str) -> BlobClient:
        self.require_addressable(name)
        return self.client.get_blob_client(name)

    def get_blob(self, name: str) -> BlobProperties:
        with translated(self.uri(f"/{name}")):
            return self.blob(name).get_blob_properties()

    def put_blob(self, name: str, data: memoryview, options: WriteOptions, is_folder: bool) -> None:
        md5, headers = records.md5_of(data)
        key = f"{name.removesuffix('/')}/" if is_folder else name
        described = records.description(key, len(data), crc32c.extend(0, data), md5)
        with translated(self.uri(f"/{key}"), **records.refusals(options)):
            terms = records.terms(options, described)
            self.blob(name).upload_blob(bytes(data), overwrite=True, headers=headers, **terms)

    def delete_blob(self, name: str, version: Hashable = None, **condition: Any) -> None:
        condition |= {} if version is None else records.matching(version)
        with translated(self.uri(f"/{name}")):
            self.blob(name).delete_blob(**condition)

    def checksum_of(self, blob: BlobProperties) -> Checksum | None:
        return records.checksum_of(blob)

    def listing(self, prefix: str, shallow: bool = False, **settings: Any) -> Iterator[Any]:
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
