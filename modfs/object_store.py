"""A base for flat stores, which supplies the directory rules.

A key is a path without its first slash. A directory exists while it has a marker (an empty object
whose key ends with a slash) or anything below it, so one name can be both file and directory.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from modfs.abi import (
    Entry,
    FileStat,
    FileSystem,
    RandomAccessFile,
    WritableFile,
    WriteMode,
    WriteOptions,
)
from modfs.errors import (
    AlreadyExists,
    DirectoryNotEmpty,
    Error,
    FailedPrecondition,
    IsADirectory,
    NotADirectory,
    NotFound,
    Unavailable,
)
from modfs.threads import map_in_threads

__all__ = ["ObjectStore"]


class ObjectStore(FileSystem):
    """A filesystem over five operations on keys. A subclass declares `IMPLICIT_DIRECTORIES`.

    It is made with the arguments of `FileSystem`, whose methods here follow from the five.
    """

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

        A short count is an interruption, and is resumed. A count of 0 becomes `Unavailable`.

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
        """Store one whole object. Override `open_write` too, to stream files too big for memory.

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
            NotFound: No object has that key.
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

    # For use in overrides.

    def file_key(self, path: str) -> str:
        """Return the key of the file at `path`.

        Args:
            path: A clean path.

        Raises:
            IsADirectory: It is the root.
        """
        if path == "/":
            raise IsADirectory("is a directory", self.uri(path))
        return path[1:]

    @contextmanager
    def expecting_file(self, path: str) -> Iterator[str]:
        """Yield the key of `path`, and turn `NotFound` into `IsADirectory` where that is true.

        Args:
            path: A clean path.

        Raises:
            IsADirectory: It is the root, or the block raised `NotFound` and there are keys below
                it.
        """
        try:
            yield self.file_key(path)
        except NotFound:
            if self.has_objects(_prefix(path)):
                raise IsADirectory("is a directory", self.uri(path)) from None
            raise

    # The filesystem that follows from those.

    def stat(self, path: str) -> FileStat:
        stat = self._head_if_any(path)
        if stat is not None:
            return stat
        # The root is asked too, so that a store that is not there can say so.
        if self.has_objects(_prefix(path)) or path == "/":
            return FileStat(0, 0, is_dir=True, identity=self.directory_identity(_prefix(path)))
        raise NotFound("no such file or directory", self.uri(path))

    def list_dir(self, path: str) -> Iterator[Entry]:
        directories = set()
        for key, stat in self._below(path, shallow=True):
            name, slash, _ = key.partition("/")
            if slash and name not in directories:
                directories.add(name)
                yield Entry(name, is_dir=True)
            elif name and not slash:
                yield Entry(name, is_dir=False, stat=stat)

    def list_tree(self, path: str) -> Iterator[Entry]:
        directories: set[str] = set()
        for key, stat in self._below(path, shallow=False):
            directory, slash, name = key.rpartition("/")
            while slash and directory not in directories:
                directories.add(directory)
                yield Entry(directory, is_dir=True)
                directory, slash, _ = directory.rpartition("/")
            if name:
                yield Entry(key, is_dir=False, stat=stat)

    def open_read(self, path: str) -> RandomAccessFile:
        with self.expecting_file(path) as key:
            return _ObjectReader(self, key, self.head(key))

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        return _ObjectWriter(self, self.file_key(path), options)

    def create_dir(self, path: str) -> None:
        if self.has_objects(_prefix(path)) or path == "/" or self._head_if_any(path):
            raise AlreadyExists("a file or directory has that name", self.uri(path))
        self._put_marker(path)

    def create_dirs(self, path: str, durable: bool) -> None:
        if self.has_objects(_prefix(path)) or path == "/":
            return
        if self._head_if_any(path):
            raise NotADirectory("a file has that name", self.uri(path))
        self._put_marker(path)

    def delete_file(self, path: str) -> None:
        with self.expecting_file(path) as key:
            self.delete(key)

    def delete_dir(self, path: str) -> None:
        if any(key for key, _ in islice(self._below(path, shallow=True), 2)):
            raise DirectoryNotEmpty("the directory is not empty", self.uri(path))
        if path == "/":
            raise FailedPrecondition("the root of a store cannot be removed", self.uri(path))
        self.delete(_prefix(path))

    def delete_tree(self, path: str) -> None:
        keys = [entry.name for entry in self.list_objects(_prefix(path), shallow=False)]
        if self._head_if_any(path):
            keys.append(path[1:])
        if not keys and path != "/":
            raise NotFound("no such file or directory", self.uri(path))
        left: dict[str, Error] = {}
        outages: list[Error] = []

        def delete(key: str) -> None:
            if outages:  # Waiting out the retries of every further key could take days.
                left[key] = outages[0]
                return
            try:
                self.delete(key)
            except NotFound:
                pass
            except Error as error:
                left[key] = error
                if isinstance(error, Unavailable) and not self._is_reachable():
                    outages.append(error)

        rest = self.delete_many([key for key in keys if not key.endswith("/")])
        map_in_threads(delete, rest, self.concurrency)
        # Deepest first, for stores in which a marker is a real folder.
        markers = [key for key in keys if key.endswith("/")]
        for depth in sorted({key.count("/") for key in markers}, reverse=True):
            level = [key for key in markers if key.count("/") == depth]
            map_in_threads(delete, level, self.concurrency)
        if left:
            files = sum(not key.endswith("/") for key in left)
            above = {key[: end + 1] for key in left for end, c in enumerate(key) if c == "/"}
            directories = sum(key.startswith(_prefix(path)) for key in above)
            raise self.partly_deleted(path, files, directories, next(iter(left.values())))

    def _is_reachable(self) -> bool:
        try:
            self.has_objects("")
        except Error as error:
            return not isinstance(error, Unavailable)
        return True

    def _head_if_any(self, path: str) -> FileStat | None:
        try:
            return None if path == "/" else self.head(path[1:])
        except NotFound:
            return None

    def _below(self, path: str, shallow: bool) -> Iterator[tuple[str, FileStat | None]]:
        """Yield a directory's keys, relative to it. Its own marker is the empty one."""
        prefix = _prefix(path)
        exists = path == "/"
        for entry in self.list_objects(prefix, shallow):
            exists = True
            yield entry.name[len(prefix) :], entry.stat
        if exists:
            return
        if self._head_if_any(path):
            raise NotADirectory("not a directory", self.uri(path))
        raise NotFound("no such directory", self.uri(path))

    def _put_marker(self, path: str) -> None:
        self.put(_prefix(path), memoryview(b""), WriteOptions(WriteMode.REPLACE, durable=True))


def _prefix(path: str) -> str:
    return "" if path == "/" else f"{path[1:]}/"


class _ObjectReader(RandomAccessFile):
    def __init__(self, store: ObjectStore, key: str, stat: FileStat) -> None:
        self._store = store
        self._key = key
        self.stat = stat

    def read_into(self, offset: int, buffer: memoryview) -> int:
        # The size seen on opening is what tells an interrupted reply from the end of the file.
        wanted = max(min(len(buffer), self.stat.size - offset), 0)
        done = 0
        while done < wanted:
            count = self._store.read_range(self._key, self.stat, offset + done, buffer[done:wanted])
            if not count:
                raise Unavailable(
                    f"the read was interrupted at byte {offset + done} of {self.stat.size}",
                    self._store.uri(f"/{self._key}"),
                )
            done += count
        return done


class _ObjectWriter(WritableFile):
    def __init__(self, store: ObjectStore, key: str, options: WriteOptions) -> None:
        self._store = store
        self._key = key
        self._options = options
        self._data = bytearray()

    def write(self, data: memoryview) -> None:
        self._data += data

    def tell(self) -> int:
        return len(self._data)

    def commit(self) -> None:
        self._store.put(self._key, memoryview(self._data), self._options)
        self._data = bytearray()

    def abort(self) -> None:
        self._data = bytearray()
