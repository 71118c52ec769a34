"""The real folders of a bucket with a hierarchical namespace, which outlive their objects."""

from __future__ import annotations

from collections.abc import Iterator
from urllib.parse import quote

from modfs.errors import (
    DirectoryNotEmpty,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unimplemented,
)
from modfs_gcs.api import Bucket


class Folders:
    """The folders API, named by prefixes that end in a slash. A flat bucket has no folders."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._supported: bool | None = None

    def exists(self, prefix: str) -> bool:
        if not prefix or not self._are_supported():
            return False
        try:
            self._bucket.get_json(self._url(prefix), prefix)
        except NotFound:
            return False
        return True

    def below(self, prefix: str) -> Iterator[str]:
        """Yield the folders at any depth, that of `prefix` included."""
        if self._are_supported():
            for page in self._bucket.pages("folders", prefix):
                yield from (folder["name"] for folder in page.get("items", ()))

    def delete(self, prefix: str) -> bool:
        """Delete an empty folder, and return whether there was one."""
        if not self.exists(prefix):
            return False
        transport, uri = self._bucket.transport, self._bucket.uri(prefix)
        try:
            transport.retrying(
                lambda: transport.send("DELETE", self._url(prefix), uri, accept=(404,)), uri
            )
        except FailedPrecondition as error:
            raise DirectoryNotEmpty("the directory is not empty", uri) from error
        return True

    def _are_supported(self) -> bool:
        # The bucket's metadata would say, but many accounts may not read it.
        if self._supported is None:
            try:
                self._bucket.get_json(self._bucket.url("folders", pageSize=1), "")
            except (FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, Unimplemented):
                self._supported = False
            else:
                self._supported = True
        return self._supported

    def _url(self, prefix: str) -> str:
        return self._bucket.url(f"folders/{quote(prefix, safe='')}")
