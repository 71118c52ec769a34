"""Azure's rules for names and folders. The bridge to adlfs shares them, so this imports no SDK.

The kit knows a directory's marker as `dir/`. Other tools, and a hierarchical namespace, keep a
flagged blob named `dir`, called a folder here. It is shown to the kit as that marker.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from modfs.abi import Checksum, Entry, FileStat, WriteMode, WriteOptions
from modfs.errors import AlreadyExists, Changed, InvalidArgument, NotFound
from modfs.object_store import ObjectStore

__all__ = ["FOLDER_FLAGS", "BlobStore", "version_of"]

FOLDER_FLAGS = ("hdi_isfolder", "is_directory")  # The service's own, and that of adlfs.
_LONGEST_KEY = 1024
# The service turns a backslash into a slash, drops a final dot, and refuses the others.
_UNFIT = re.compile(r"[\\\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]|\.(/|\Z)")


class BlobStore(ObjectStore):
    """The kit's calls on keys, from calls on blobs. A blob is the SDK's `BlobProperties`."""

    @abstractmethod
    def get_blob(self, name: str) -> Any:
        """Describe a blob, which may be a folder.

        Args:
            name: The blob's whole name.
        """

    @abstractmethod
    def listing(self, prefix: str, shallow: bool = False, **settings: Any) -> Iterator[Any]:
        """Yield blobs with their metadata, and prefixes. Each page is retried by itself.

        Args:
            prefix: What their names start with.
            shallow: Whether to stop at the next slash.
            settings: Further arguments for the SDK.
        """

    @abstractmethod
    def put_blob(self, name: str, data: memoryview, options: WriteOptions, is_folder: bool) -> None:
        """Store a blob with one request.

        Args:
            name: The blob's whole name.
            data: Its content.
            options: As for `put`.
            is_folder: Whether it stands for a directory.
        """

    @abstractmethod
    def delete_blob(self, name: str, version: str | None = None) -> None:
        """Delete a blob.

        Args:
            name: The blob's whole name.
            version: If given, the one that it must have.
        """

    def checksum_of(self, blob: Any) -> Checksum | None:
        """Return the checksum that is kept with a blob. The default knows of none."""
        return None

    def normalize(self, path: str) -> str:
        path = super().normalize(path)
        if unfit := _UNFIT.search(path):
            fault = "end in a dot" if unfit[0][0] == "." else f"hold {unfit[0]!r}"
            raise InvalidArgument(f"on Azure a name cannot {fault}", self.uri(path))
        if (length := len(path) - 1) > _LONGEST_KEY:
            message = f"a blob's name has at most {_LONGEST_KEY:,} characters, not {length:,}"
            raise InvalidArgument(message, self.uri(path))
        return path

    def head(self, key: str) -> FileStat:
        return self.stat_of(key, self.properties(key))

    def list_objects(self, prefix: str, shallow: bool) -> Iterator[Entry]:
        is_empty, directories = True, set()  # One directory may have a folder and a marker.
        for found in self.listing(prefix, shallow):
            is_empty, key = False, _key_of(found)
            if not key.endswith("/"):
                yield Entry(key, is_dir=False, stat=self.stat_of(key, found))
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

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        try:
            self.put_blob(key, data, options, is_folder=key.endswith("/"))
        except InvalidArgument:
            if not key.endswith("/"):
                raise
            with suppress(AlreadyExists):  # A hierarchical namespace wants a folder.
                creating = options._replace(mode=WriteMode.CREATE)
                self.put_blob(key[:-1], data, creating, is_folder=True)

    def delete(self, key: str) -> None:
        folder = self._folder(key) if key.endswith("/") else None
        if folder:
            with suppress(NotFound, Changed):  # What has taken its place, perhaps a file, stays.
                self.delete_blob(key[:-1], version_of(folder))
        # Beside a folder there may be no marker, and in a hierarchical namespace there cannot be.
        with suppress(*(NotFound, InvalidArgument) if folder else ()):
            self.delete_blob(key)

    def properties(self, key: str) -> Any:
        """Describe a blob that is no folder."""
        if _is_folder(found := self.get_blob(key)):
            raise NotFound("no such file", self.uri(f"/{key}"))
        return found

    def stat_of(self, key: str, blob: Any) -> FileStat:
        """Return what a blob's properties say of the file with that key."""
        return FileStat(
            blob.size,
            int(blob.last_modified.timestamp()) * 10**9,
            is_dir=False,
            version=version_of(blob),
            identity=self.directory_identity(key),
            checksum=self.checksum_of(blob),
        )

    def require_addressable(self, name: str) -> None:
        """Raise `InvalidArgument` if a URL cannot spell the name."""
        if not is_addressable(name):
            uri = self.uri(f"/{name}")
            raise InvalidArgument("a request for this name would reach another", uri)

    def _folder(self, prefix: str) -> Any:
        with suppress(NotFound):
            if prefix.strip("/") and _is_folder(found := self.get_blob(prefix[:-1])):
                return found
        return None


def version_of(blob: Any) -> str:
    """Return a blob's `FileStat.version`."""
    return str(blob.etag).strip('"')  # A listing leaves out the quotes.


def is_addressable(name: str) -> bool:
    return {".", ".."}.isdisjoint(name.split("/"))  # HTTP clients resolve these.


def _is_folder(blob: Any) -> bool:
    """Whether a blob stands for a directory, although its name need not end in a slash."""
    flags = [v for name, v in (blob.metadata or {}).items() if name.lower() in FOLDER_FLAGS]
    return not blob.size and "true" in flags


def _key_of(found: Any) -> str:
    name: str = found.name
    return name if name.endswith("/") or not _is_folder(found) else f"{name}/"
