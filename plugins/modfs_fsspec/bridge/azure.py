"""adlfs as an object store.

adlfs supplies the account and the credentials. Its own calls keep no empty directory and hold a
read to no version, so requests go through its `service_client`.
"""

from __future__ import annotations

import asyncio
import functools
import os
import secrets
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions
from fsspec.asyn import sync

from modfs.abi import Capability, FileStat, WritableFile, WriteMode, WriteOptions
from modfs.errors import Changed, Error, NotFound, OutOfRange
from modfs.object_store import Transient, publish
from modfs.threads import map_in_threads
from modfs_azure.folders import FOLDER_FLAGS, BlobStore, version_of
from modfs_fsspec.bridge.backend import Backend
from modfs_fsspec.bridge.creating import WRITE_ID, creating
from modfs_fsspec.bridge.filesystem import SpooledWriter

_BLOCK_SIZE = 8 << 20
_MOST_BLOCKS = 50_000
_BLOCKS_AT_ONCE = 8


class AzureBridge(BlobStore):
    """One container."""

    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.PINNED_READ
        | Capability.IMPLICIT_DIRECTORIES
        | Capability.CROSS_PROCESS
        | Capability.RESTRICTED_NAMES
    )
    retried_errors = (Transient,)

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        super().__init__(scheme, authority, options)
        self._backend = Backend(scheme, authority, options)
        self._fs = self._backend.fs
        self._client = self._fs.service_client.get_container_client(authority.partition("@")[0])
        self._settings = {"retry_total": 0} | {
            name: self._backend.arguments.get(name) or options.timeout
            for name in ("connection_timeout", "read_timeout")
        }
        self._in_memory = threading.Semaphore(_BLOCKS_AT_ONCE)
        trusted = options.exclusive_create
        is_microsofts = self._client.primary_hostname.endswith(".blob.core.windows.net")
        if trusted or (trusted is None and is_microsofts):
            self.capabilities |= Capability.EXCLUSIVE_CREATE

    def close(self) -> None:
        # adlfs keeps every instance until the program ends. This may be its loop's own thread.
        asyncio.run_coroutine_threadsafe(self._fs.service_client.close(), self._fs.loop)

    def confirm_capabilities(self, wanted: Capability, path: str) -> Capability:
        found = wanted & self.capabilities
        if Capability.LASTING_DIRECTORIES in wanted:
            with suppress(Error):
                return found | Capability.LASTING_DIRECTORIES if self._is_hierarchical else found
        return found

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        # Blocks wait under the file's name, where a rival's commit discards them. So they are sent
        # only once the file is whole, and can be sent again.
        key = self.file_key(path)

        def upload(spool: str) -> None:
            with open(spool, "rb") as file:
                publish(self, key, options, functools.partial(self._upload, key, file.fileno()))

        return SpooledWriter(self._backend, self.uri(path), upload)

    # The object store.

    def write_id_of(self, key: str) -> str | None:
        found: str | None = self.properties(key).metadata.get(WRITE_ID)
        return found

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        async def download(**settings: Any) -> tuple[Any, bytes]:
            reply = await self._blob(key).download_blob(offset, len(buffer), **settings)
            return reply.properties, await reply.readall()

        with suppress(NotFound, OutOfRange, Changed):
            now, data = self._request(key, download, decompress=False, **_matching(stat.version))
            if version_of(now) == stat.version:  # A server may ignore the condition.
                buffer[: len(data)] = data
                return len(data)
        raise Changed("the file was replaced or deleted after it was opened")

    def get_blob(self, name: str) -> Any:
        return self._request(name, self._blob(name).get_blob_properties)

    def put_blob(self, name: str, data: memoryview, options: WriteOptions, is_folder: bool) -> None:
        upload = functools.partial(self._blob(name).upload_blob, bytes(data), overwrite=True)
        is_flagged = is_folder and not name.endswith("/")
        self._publish(name, options, upload, {FOLDER_FLAGS[0]: "true"} if is_flagged else {})

    def delete_blob(self, name: str, version: str | None = None) -> None:
        condition = _matching(version) if version else {}
        with suppress(NotFound):  # It was just seen, and aiohttp repeats a DELETE unasked.
            self._request(name, self._blob(name).delete_blob, **condition)

    def directory_identity(self, prefix: str) -> Hashable:
        return "az", self._client.primary_hostname, self._client.container_name, prefix

    # Requests and replies.

    def _request(self, key: str, call: Callable[..., Awaitable[Any]], **arguments: Any) -> Any:
        async def attempt() -> Any:
            return await call(**self._settings, **arguments)

        with self._backend.attempting(self.uri(f"/{key}")):
            return sync(self._fs.loop, attempt)

    def _blob(self, key: str) -> Any:
        self.require_addressable(key)
        with self._backend.translating():
            return self._client.get_blob_client(key)

    def _upload(self, key: str, descriptor: int, options: WriteOptions) -> None:
        size, blob = os.fstat(descriptor).st_size, self._blob(key)
        step = max(_BLOCK_SIZE, -(-size // _MOST_BLOCKS))
        if size <= step:
            with self._in_memory:
                return self.put(key, memoryview(os.pread(descriptor, size, 0)), options)

        def stage(offset: int) -> str:
            name = secrets.token_hex(18)  # Random, so that no write commits a rival's block.
            with self._in_memory:
                block = functools.partial(
                    blob.stage_block, name, os.pread(descriptor, step, offset)
                )
                self.retrier.call(lambda: self._request(key, block), self.uri(f"/{key}"))
            return name

        names = map_in_threads(stage, range(0, size, step), min(self.concurrency, _BLOCKS_AT_ONCE))
        return self._publish(key, options, functools.partial(blob.commit_block_list, names), {})

    def _publish(
        self, key: str, options: WriteOptions, call: Callable[..., Any], flags: dict[str, str]
    ) -> None:
        is_new = options.mode is WriteMode.CREATE
        condition = {"match_condition": MatchConditions.IfMissing} if is_new else {}
        metadata = flags | ({WRITE_ID: options.write_id} if options.write_id else {})
        with creating(self, key, options):
            self._request(key, call, metadata=metadata, **condition)

    def listing(self, prefix: str, shallow: bool = False, **arguments: Any) -> Iterator[Any]:
        async def fetch(token: str | None, **settings: Any) -> tuple[list[Any], str | None]:
            method = self._client.walk_blobs if shallow else self._client.list_blobs
            pages = method(prefix or None, include=["metadata"], **settings).by_page(token)
            return [found async for found in await anext(pages)], pages.continuation_token

        token = None
        while True:
            attempt = functools.partial(self._request, prefix, fetch, token=token, **arguments)
            page, token = self.retrier.call(attempt, self.uri(f"/{prefix}"))
            yield from page
            if not token:
                return

    @functools.cached_property
    def _is_hierarchical(self) -> bool:
        attempt = functools.partial(self._request, "", self._client.get_account_information)
        return bool(self.retrier.call(attempt, self.uri("/")).get("is_hns_enabled"))


def _matching(version: Hashable) -> dict[str, Any]:
    return {"etag": f'"{version}"', "match_condition": MatchConditions.IfNotModified}
