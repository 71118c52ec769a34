"""A filesystem from the calls on keys: the directory rules, and a retry around each call.

A key is a path without its first slash. A directory exists while it has a marker (an empty object
whose key ends with a slash) or anything below it, so one name can be both file and directory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from modfs.abi import (
    Capability,
    Entry,
    FileStat,
    RandomAccessFile,
    WritableFile,
    WriteMode,
    WriteOptions,
)
from modfs.errors import (
    AlreadyExists,
    Changed,
    DirectoryNotEmpty,
    Error,
    FailedPrecondition,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    Unavailable,
)
from modfs.object_store.calls import KeyCalls
from modfs.object_store.download import Download, read_latest
from modfs.object_store.publishing import WholeWriter, put
from modfs.object_store.reader import Reader
from modfs.object_store.retries import may_have_landed
from modfs.threads import map_in_threads


class ObjectStore(KeyCalls):
    """A filesystem over five operations on keys. A subclass declares `IMPLICIT_DIRECTORIES`.

    It is made with the arguments of `FileSystem`, whose methods here follow from the five. Each of
    them makes one attempt, and is called again if it raises one of `retried_errors`. Large reads
    go in parallel ranges if `concurrency` is above 1.
    """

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
            if self.__has_keys(path):
                raise IsADirectory("is a directory", self.uri(path)) from None
            raise

    def delete_once(self, path: str, attempt: Callable[[str], object]) -> None:
        """Repeat a conditional deletion until it has landed, as `delete_version` must.

        Args:
            path: A clean path.
            attempt: Is given the key, and makes one attempt.

        Raises:
            NotFound: There is no such file.
            IsADirectory: As for `expecting_file`.
            Error: Those of `Retrier.once`.
        """

        def is_gone() -> bool | None:
            with suppress(NotFound):
                self.head(key)
                return None
            return True

        with self.expecting_file(path) as key:
            self.__stat_of(key)  # Or a lost reply would pass off its absence as a success.
        self.retrier.once(lambda: attempt(key), is_gone, self.uri(path))

    # The filesystem that follows from those.

    def stat(self, path: str) -> FileStat:
        stat = self._head_if_any(path)
        if stat is not None:
            return stat
        # The root is asked too, so that a store that is not there can say so.
        if self.__has_keys(path) or path == "/":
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
            return Reader(Download(self, key, self.__stat_of(key)))

    def read_bytes(self, path: str, offset: int, length: int | None) -> bytes:
        if type(self).open_latest is not KeyCalls.open_latest:
            with suppress(Changed), self.expecting_file(path) as key:
                if (data := read_latest(self, key, offset, length)) is not None:
                    return data
        return super().read_bytes(path, offset, length)

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        return WholeWriter(self, self.file_key(path), options)

    def create_dir(self, path: str) -> None:
        if self.__has_keys(path) or path == "/" or self._head_if_any(path):
            raise AlreadyExists("a file or directory has that name", self.uri(path))
        self._put_marker(path)

    def create_dirs(self, path: str, durable: bool) -> None:
        if self.__has_keys(path) or path == "/":
            return
        if self._head_if_any(path):
            raise NotADirectory("a file has that name", self.uri(path))
        self._put_marker(path)

    def delete_file(self, path: str) -> None:
        with self.expecting_file(path) as key:
            seen = self.__stat_of(key)  # Or a lost reply would pass off its absence as a success.
            self.__delete_key(key, seen.version)

    def clone(self, source_path: str, path: str) -> None:
        # Only a store whose `copy_from` stays on the server should declare `CLONE`.
        options = WriteOptions(WriteMode.REPLACE, durable=True)
        self.copy_from(self, source_path, path, options, lambda count: None)

    def rename(self, source_path: str, path: str, durable: bool) -> None:
        with self.expecting_file(source_path) as key:
            version = self.__stat_of(key).version
        # Always durable, since the only other copy goes next.
        options = WriteOptions(WriteMode.REPLACE, durable=True)
        self.copy_from(self, source_path, path, options, lambda count: None)
        with suppress(PermissionDenied):  # If only the probe was denied, the plain way is left.
            wanted = self.capabilities & Capability.CONDITIONAL_DELETE
            if wanted and wanted in self.confirm_capabilities(wanted, source_path):
                return self.delete_version(source_path, version)
        if self.stat(source_path).version != version:
            raise Changed("it was replaced while it was copied, so it stays", self.uri(source_path))
        return self.delete_file(source_path)

    def delete_dir(self, path: str) -> None:
        if any(key for key, _ in islice(self._below(path, shallow=True), 2)):
            raise DirectoryNotEmpty("the directory is not empty", self.uri(path))
        if path == "/":
            raise FailedPrecondition("the root of a store cannot be removed", self.uri(path))
        self.__delete_key(_prefix(path))

    def delete_tree(self, path: str) -> None:
        keys = [entry.name for entry in self.__entries(_prefix(path), shallow=False)]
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
                self.__delete_key(key)
            except NotFound:
                pass
            except Error as error:
                left[key] = error
                if isinstance(error, Unavailable) and not self._is_reachable():
                    outages.append(error)

        file_keys = [key for key in keys if not key.endswith("/")]
        rest = self.retrier.call(lambda: self.delete_many(file_keys), self.uri(path))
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
            self.__has_keys("/")
        except Error as error:
            return not isinstance(error, Unavailable)
        return True

    def _head_if_any(self, path: str) -> FileStat | None:
        try:
            return None if path == "/" else self.__stat_of(path[1:])
        except NotFound:
            return None

    def _below(self, path: str, shallow: bool) -> Iterator[tuple[str, FileStat | None]]:
        """Yield a directory's keys, relative to it. Its own marker is the empty one."""
        prefix = _prefix(path)
        exists = path == "/"
        for entry in self.__entries(prefix, shallow):
            exists = True
            yield entry.name[len(prefix) :], entry.stat
        if exists:
            return
        if self._head_if_any(path):
            raise NotADirectory("not a directory", self.uri(path))
        raise NotFound("no such directory", self.uri(path))

    def _put_marker(self, path: str) -> None:
        put(self, _prefix(path), memoryview(b""), WriteOptions(WriteMode.REPLACE, durable=True))

    # The calls on keys, with retries. The names are mangled, to keep clear of a subclass's own.

    def __stat_of(self, key: str) -> FileStat:
        return self.retrier.call(lambda: self.head(key), self.uri(f"/{key}"))

    def __has_keys(self, path: str) -> bool:
        return self.retrier.call(lambda: self.has_objects(_prefix(path)), self.uri(path))

    def __entries(self, prefix: str, shallow: bool) -> Iterator[Entry]:
        """List, and after a failure list again, leaving out what was given already."""
        backoff = self.retrier.backoff(self.uri(f"/{prefix}"))
        given: set[str] = set()
        while True:
            before = given.copy()
            try:
                for entry in self.list_objects(prefix, shallow):
                    if entry.name not in before:
                        given.add(entry.name)
                        yield entry
                return
            except self.retrier.errors as failure:
                if len(given) > len(before):
                    backoff.reset()
                backoff.wait(failure)

    def __delete_key(self, key: str, version: Hashable = None) -> None:
        """Delete an object that was just seen, so that its absence means that an attempt landed."""
        backoff, is_unsure = self.retrier.backoff(self.uri(f"/{key}")), False
        while True:
            try:
                if is_unsure and version is not None and self.head(key).version != version:
                    return None  # A later writer's.
                return self.delete(key)
            except NotFound:
                if is_unsure:
                    return None
                raise
            except self.retrier.errors as failure:
                is_unsure = is_unsure or may_have_landed(failure)
                backoff.wait(failure)


def _prefix(path: str) -> str:
    return "" if path == "/" else f"{path[1:]}/"
