"""The `az://` filesystem: what the service does better than the kit could."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial

from azure.storage.blob import BlobType

from modfs.abi import Capability, Entry, FileStat, FileSystem, WriteOptions
from modfs.errors import Changed, InvalidArgument, NotFound, PermissionDenied, Unimplemented
from modfs.object_store import Conditions
from modfs_azure import records
from modfs_azure.connection import is_microsofts
from modfs_azure.container import Container
from modfs_azure.copying import Copy
from modfs_azure.failures import translated
from modfs_azure.folders import version_of
from modfs_azure.options import Options

__all__ = ["AzureFileSystem"]

_DIFFERENCES = Capability.RESTRICTED_NAMES | Capability.COMMITS_DISCARD_UPLOADS


class AzureFileSystem(Container):
    """One container of Azure Blob Storage. Whatever it publishes is durable."""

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
        | _DIFFERENCES
    )

    def __init__(self, scheme: str, authority: str, options: Options) -> None:
        super().__init__(scheme, authority, options)
        self._conditions = Conditions(self, partial(is_microsofts, self.client))
        self._is_hierarchical: bool | None = None

    def confirm_capabilities(self, wanted: Capability, path: str) -> Capability:
        found = self._conditions.confirm(wanted, path) | wanted & _DIFFERENCES
        if Capability.LASTING_DIRECTORIES not in wanted:
            return found
        if self._is_hierarchical is None:
            ask, account = translated(self.uri("/"))(self.client.get_account_information), {}
            with suppress(PermissionDenied, Unimplemented, InvalidArgument):
                account = self.retrier.call(ask, self.uri("/"))
            self._is_hierarchical = bool(account.get("is_hns_enabled"))
        return found | Capability.LASTING_DIRECTORIES if self._is_hierarchical else found

    def delete_version(self, path: str, version: Hashable) -> None:
        self.delete_once(path, lambda key: self.delete_blob(key, **records.matching(version)))

    def copy_from(
        self,
        source: FileSystem,
        source_path: str,
        path: str,
        options: WriteOptions,
        progress: Callable[[int], None],
    ) -> None:
        if isinstance(source, AzureFileSystem) and self._can_reach(source):
            uri = source.uri(source_path)
            with source.expecting_file(source_path) as key:
                found = source.retrier.call(partial(source.properties, key), uri)
            try:
                if Copy(source, found, self, self.file_key(path)).run(options, progress):
                    return
            except (Changed, NotFound, Unimplemented) as error:
                if source._lacks(source_path, version_of(found)):
                    message = "the file was replaced or deleted while it was copied"
                    raise Changed(message, uri) from error
                raise
        super().copy_from(source, source_path, path, options, progress)

    def sweep(self, path: str, min_age: float, dry_run: bool) -> list[Entry]:
        prefix, newest, swept = f"{path}/".lstrip("/"), time.time() - min_age, []
        for found in self.listing(prefix, shallow=True, include=["metadata", "uncommittedblobs"]):
            is_published = found.name.endswith("/") or found.size or found.metadata
            if is_published or found.blob_type != BlobType.BLOCKBLOB:
                continue
            key, uri = found.name, self.uri(f"/{found.name}")
            staging = self.retrier.call(partial(self.abandoned, key), uri)
            if not staging or (touched := staging.last_touched) is None or touched > newest:
                continue
            if dry_run or self.retrier.call(partial(self.discard, key, staging), uri):
                stat = FileStat(sum(staging.sizes.values()), touched * 10**9, is_dir=False)
                # Not the file's own name, which a caller might delete once it is published.
                swept.append(Entry(f".modfs-blocks-{key.removeprefix(prefix)}", False, stat=stat))
        return swept

    def _can_reach(self, source: Container) -> bool:
        """Whether our server can read from `source`, and may be shown its credentials."""
        ours, theirs = self.client, source.client
        is_same = ours.primary_hostname == theirs.primary_hostname
        return is_same or (is_microsofts(ours) and is_microsofts(theirs))

    def _lacks(self, path: str, version: Hashable) -> bool:
        try:
            return self.stat(path).version != version
        except NotFound:
            return True
