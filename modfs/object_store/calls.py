"""What a flat store implements."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from modfs.abi import Entry, FileStat, FileSystem, WriteOptions
from modfs.errors import Unimplemented
from modfs.object_store.options import StoreOptions
from modfs.object_store.retries import Retrier

Receive = Callable[[memoryview], int]


class KeyCalls(FileSystem):
    """The calls on keys that an `ObjectStore` is built from. Each makes one attempt."""

    retried_errors: ClassVar[tuple[type[Exception], ...]] = (ConnectionError, TimeoutError)
    """A call that raises one of these is made again. `Unavailable` is a `ConnectionError`."""

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        super().__init__(scheme, authority, options)
        if isinstance(options, StoreOptions):
            self.concurrency = options.concurrency
            self.is_remote = True

    @functools.cached_property
    def retrier(self) -> Retrier:
        """What repeats the calls below. Use it for each page of a listing, and in overrides."""
        options = getattr(self, "options", None)
        return Retrier(options if isinstance(options, StoreOptions) else None, self.retried_errors)

    @abstractmethod
    def head(self, key: str) -> FileStat:
        """Describe one object, as it is now.

        Args:
            key: The object's whole key.

        Raises:
            NotFound: No object has that key.
        """

    @abstractmethod
    def list_objects(self, prefix: str, shallow: bool) -> Iterable[Entry]:
        """List the objects whose keys start with `prefix`, each named by its whole key.

        Any order will do. Markers are listed too: the final slash of a name is what tells a
        directory, and `is_dir` is ignored. Fetch pages lazily, since callers may stop early.

        Args:
            prefix: Empty, or ending in a slash. If no key starts with it, the listing is empty.
            shallow: All the keys that go on to one further slash may be given as a single entry,
                named up to and including that slash.
        """

    @abstractmethod
    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        """Read into `buffer` from the version that `stat` describes, and return the count.

        A short count is an interruption, and is resumed. Five counts of 0 become `Unavailable`.

        Args:
            key: The object's whole key.
            stat: What `head` said when the file was opened.
            offset: Where to start.
            buffer: Flat, writable bytes. It is clipped to end within `stat.size`, and not empty.

        Raises:
            Changed: That version is gone. `PINNED_READ` requires this.
        """

    @abstractmethod
    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        """Store one whole object. A `MultipartStore` gets only small ones here.

        Args:
            key: The object's whole key. A directory's marker ends in a slash.
            data: Its content, as flat bytes.
            options: Whether to replace an object that is there, and whether it must be durable.

        Raises:
            AlreadyExists: The mode is `CREATE`, and an object has that key.
            Changed: `if_version` is set, and no object with that key has that version.
        """

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete one object.

        Args:
            key: The object's whole key.

        Raises:
            NotFound: No object has that key. A store that cannot tell need not raise it.
        """

    # Optional.

    def has_objects(self, prefix: str) -> bool:
        """Whether any key starts with `prefix`. Override this if one key is cheaper than a page.

        Args:
            prefix: A directory's key with its final slash, or empty for the root.
        """
        return any(True for _ in self.list_objects(prefix, shallow=True))

    def delete_many(self, keys: list[str]) -> list[str]:
        """Delete in bulk, if the store can. Return the keys that are left for `delete`.

        Args:
            keys: Those of files, never of markers. Return one that failed, and `delete` will find
                out why.
        """
        return keys

    def directory_identity(self, prefix: str) -> Hashable | None:
        """Return `FileStat.identity` for a directory, if two schemes can reach this store.

        Args:
            prefix: A directory's key with its final slash, or empty for the root.
        """
        return None

    def open_latest(
        self, key: str, offset: int, length: int
    ) -> AbstractContextManager[tuple[FileStat, Receive] | None]:
        """Do `head` and `read_range` in one request, if the store can, for `read_bytes`.

        The context gives the stat of the latest version, and a function that is called at most
        once, with a buffer, as `read_range` would be. If the reply does not say enough, or the
        range starts past the end, it gives None, and the two calls are made.

        Args:
            key: The object's whole key.
            offset: Where to start.
            length: The most bytes that will be taken from this reply. It is at least 1.

        Raises:
            NotFound: No object has that key.
        """
        return nullcontext()

    def vouches_for_checksum(self, key: str) -> bool:
        """Whether an object's CRC32C is of its present bytes. It is asked only after a mismatch.

        Override this if the checksum is kept in metadata, which another tool may carry over to
        bytes of its own. False makes the read succeed, unchecked.

        Args:
            key: The object's whole key.

        Raises:
            NotFound: No object has that key.
        """
        return True

    def write_id_of(self, key: str) -> str | None:
        """Return the `WriteOptions.write_id` that an object was stored with, if any.

        With this, one request tells whether a write landed although its reply was lost. Without
        it the object is read back, and if a rival may have written the same bytes, the error says
        that the outcome is unknown.

        Args:
            key: The object's whole key.

        Raises:
            NotFound: No object has that key.
        """
        raise Unimplemented("this store keeps no write ids", self.uri(f"/{key}"))
