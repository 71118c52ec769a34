"""What a filesystem plugin implements.

A plugin subclasses `FileSystem` and offers it through a hook:

    @modfs.hookimpl
    def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
        return {"demo": DemoFileSystem}

Arguments are checked before they reach it: a path starts with `/` and has been through
`normalize`, an offset is not negative, and no call needs a capability that was not declared.
It reports failure with the classes in `modfs.errors`; any other exception becomes `Internal`.
Every method of a `FileSystem` may be called from several threads at once.

Under `Raises`, a method lists the errors that the contract requires of it. Any method may also
report that the store refused or failed. Where a name on the way to a path is a file, a store with
real directories raises `NotADirectory`.

The ABI grows only by optional methods, capabilities, and record fields with defaults.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, Self

from modfs import uri as _uri
from modfs.errors import (
    AlreadyExists,
    Changed,
    Error,
    NotADirectory,
    NotFound,
    Unimplemented,
)

__all__ = [
    "ABI_VERSION",
    "Capability",
    "Checksum",
    "Entry",
    "FileStat",
    "FileSystem",
    "RandomAccessFile",
    "WritableFile",
    "WriteMode",
    "WriteOptions",
    "copy_rest",
]

ABI_VERSION = 1
COPY_BUFFER_SIZE = 128 * 1024
_READ_ATTEMPTS = 100


class Capability(enum.Flag):
    """What a store guarantees. A guarantee that it lacks is left undeclared, never imitated.

    The last four are differences: each swaps an outcome of the contract for another, as exact.
    """

    WRITE = enum.auto()
    """Files and directories can be made and deleted."""
    ATOMIC_REPLACE = enum.auto()
    """A reader sees the old content or the new, never a part, even if the writer is killed."""
    EXCLUSIVE_CREATE = enum.auto()
    """Of many racing `WriteMode.CREATE` writers, exactly one wins."""
    APPEND = enum.auto()
    """`open_append` works."""
    ATOMIC_RENAME = enum.auto()
    """`rename` is one step: the file never has both names, or neither."""
    MEMORY_MAP = enum.auto()
    """`open_region` works."""
    PINNED_READ = enum.auto()
    """A reader whose file is replaced gives the version that it opened, or raises `Changed`."""
    IMPLICIT_DIRECTORIES = enum.auto()
    """The store is flat: a directory exists while it has a marker or anything below it."""
    CROSS_PROCESS = enum.auto()
    """What one process committed, another reads."""
    FORK_SAFE = enum.auto()
    """A forked child can use the store, through an instance of its own."""
    CONDITIONAL_REPLACE = enum.auto()
    """`WriteOptions.if_version` works: of many writers that race, exactly one wins.

    Without `CONDITIONAL_DELETE`, a write may undo a deletion that lands during its `commit`.
    """
    CONDITIONAL_DELETE = enum.auto()
    """`delete_version` works, and no conditional write undoes a deletion."""
    CONDITIONAL_WRITE = CONDITIONAL_REPLACE | CONDITIONAL_DELETE
    """Both: of many that race to replace or delete one version, exactly one wins."""
    CLONE = enum.auto()
    """`clone` works, and costs far less than writing the file again."""

    FILES_HIDE_DIRECTORIES = enum.auto()
    """In a flat store, while `a` is a file, listings of it and above it leave out `a/b`."""
    LASTING_DIRECTORIES = enum.auto()
    """In a flat store, a directory that a write implied stays until it is deleted."""
    RESTRICTED_NAMES = enum.auto()
    """A name with a backslash, a control character or a final dot is `InvalidArgument`."""
    COMMITS_DISCARD_UPLOADS = enum.auto()
    """A commit makes any other writer of that file fail, if that has sent parts of its own."""


class Checksum(NamedTuple):
    """A checksum of a whole file, such as `Checksum("crc32c", "e3069283")`."""

    algorithm: str
    value: str
    """Lower-case hexadecimal."""


class FileStat(NamedTuple):
    """What is known of one file or directory."""

    size: int
    mtime_ns: int
    is_dir: bool
    version: Hashable | None = None
    """Changes when the content does. If it is a hash, the same content has it again."""
    identity: Hashable | None = None
    """Equal identities mean one file, even through two schemes."""
    checksum: Checksum | None = None
    """One that the store keeps anyway."""


class Entry(NamedTuple):
    """One row of a listing. For a link, `is_dir` describes its target."""

    name: str
    is_dir: bool
    is_link: bool = False
    stat: FileStat | None = None
    """Present where the listing gave it for free."""


class WriteMode(enum.Enum):
    """What a write does about a file that is there already."""

    REPLACE = "replace"
    CREATE = "create"
    """Raise `AlreadyExists`, at open or at commit. Needs `EXCLUSIVE_CREATE`."""


class WriteOptions(NamedTuple):
    """How to write a file."""

    mode: WriteMode
    durable: bool = False
    """Once `commit` returns, the file survives a power loss."""
    size_hint: int | None = None
    """The size that the caller expects to write. It may be wrong."""
    if_version: Hashable | None = None
    """Replace only the file that has this `FileStat.version`, and otherwise raise `Changed`.

    A missing file is `Changed` too. A link is itself replaced, and its target stays as it was.
    It comes with `REPLACE`, and needs `CONDITIONAL_REPLACE`. If a reply is lost, a write that
    landed and has been replaced since may be `Changed` as well. It never lands twice.
    """
    write_id: str | None = None
    """Names this write, for an `ObjectStore` that has `write_id_of`. Others are given None."""


class RandomAccessFile(ABC):
    """An open file that is read by offset. Safe to share between threads."""

    stat: FileStat
    """Of the version that was opened."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` from `offset` and return the count, which is short only at the end.

        Args:
            offset: Where to start. At or past the end, the count is 0.
            buffer: Flat, writable bytes.

        Raises:
            Changed: The version that was opened is gone.
            Unavailable: The read broke off before the end, and could not be resumed.
        """

    def open_direct(self, offset: int, length: int) -> RandomAccessFile | None:
        """Return a reader that goes around the store's cache, if a range is better read so.

        It gives the same bytes as this file, at any offset and into any buffer. It is meant for
        large reads, many at once, into memory that lies at `offset % mmap.PAGESIZE` within its
        page. The caller closes it, and may close this file first. The default is None.

        Args:
            offset: Where the range starts.
            length: Its size. It may reach past the end.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the file holds."""


class WritableFile(ABC):
    """A file being written, by one thread at a time. It ends with `commit` or `abort`.

    As a context manager it commits on success and aborts on any failure.
    """

    @abstractmethod
    def write(self, data: memoryview) -> None:
        """Take all of `data`, and keep no reference to it.

        Args:
            data: Flat bytes, which the caller may reuse once this returns.
        """

    @abstractmethod
    def tell(self) -> int:
        """Return the bytes written so far, plus the old size when appending."""

    def flush(self) -> None:  # noqa: B027
        """Hand buffered bytes on. This publishes them when appending, and never otherwise."""

    def sync(self) -> None:
        """Flush, and make what was flushed durable."""
        self.flush()

    @abstractmethod
    def commit(self) -> None:
        """Publish the file. If this raises, `abort` is called next.

        Raises:
            AlreadyExists: The mode is `CREATE`, and another file took the name first.
            Changed: The file no longer has the version that `if_version` names.
            Error: Any other error of `open_write`, if the store finds out only now.
        """

    @abstractmethod
    def abort(self) -> None:
        """Discard all that is not published, leaving no litter."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self.commit()
                return
        except BaseException as failure:
            self._abort_after(failure)
            raise
        self._abort_after(error)

    def _abort_after(self, error: BaseException) -> None:
        try:
            self.abort()
        except Exception as failure:
            error.add_note(f"Discarding the unfinished file failed too: {failure}")


def copy_rest(
    reader: RandomAccessFile, writer: WritableFile, progress: Callable[[int], None], uri: str
) -> None:
    """The default copy loop: pass on what `writer` lacks of a file, by 128 KiB.

    Args:
        reader: The source. It stays open.
        writer: The copy, which goes on from its `tell()`. It is neither committed nor aborted.
        progress: Called with the size of each run of bytes.
        uri: The source's URI, for errors.

    Raises:
        Changed: The source ended before the size that it had on opening.
    """
    # Clearing all of it would cost a small file more than its copy. Its size may be wrong.
    buffer = memoryview(bytearray(min(max(reader.stat.size + 1, 4096), COPY_BUFFER_SIZE)))
    offset, count = writer.tell(), len(buffer)
    while count == len(buffer):
        count = reader.read_into(offset, buffer)
        writer.write(buffer[:count])
        offset += count
        progress(count)
    if offset < reader.stat.size:
        raise Changed("the file shrank while it was copied", uri)


@dataclass(frozen=True)
class _NoOptions:
    pass


class FileSystem(ABC):
    """One store. There is one instance for each scheme, authority and process.

    Args:
        scheme: In lower case, without `://`.
        authority: What stands between `://` and the path, such as a bucket. It may be empty.
        options: An instance of the class's `Options`.
    """

    abi_version: ClassVar[int]
    """The plugin writes the literal `1`: the version that it was written against."""
    abi_revision: ClassVar[int] = 1
    """Write the literal `2` to be given `if_version`, `delete_version`, `clone` and `sync_dir`.

    A subclass that overrides a public method or drops a capability is back at 1, unless it says 2
    itself. At 1 a class lacks `CONDITIONAL_WRITE` and `CLONE`, whatever its `capabilities` say.
    """
    capabilities: Capability = Capability(0)
    """An instance may narrow its class's guarantees, and add differences."""
    Options: ClassVar[type] = _NoOptions
    """A dataclass whose fields `modfs.configure` sets."""
    stat_cache_max_age: ClassVar[float] = 0.0
    """The default for the option of this name, in seconds. Zero turns the cache off."""
    install_hint: ClassVar[str] = ""
    """What to install, if the class stands in for one that lacks a package. It is only shown."""
    concurrency: int = 1
    """How many transfers are worth running at once. Above 1, `is_remote` is true by default."""

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        self.scheme = scheme
        self.authority = authority
        self.options = options

    @property
    def is_remote(self) -> bool:
        """Whether each call waits on a network. Set it on the class or on the instance.

        A remote store gets fewer and larger requests, `concurrency` at once. A local one gets
        smaller ones, on a thread for each core, up to eight, or on `concurrency` if that is more.
        Unless it is set to True or False, a store is remote if its `concurrency` is above 1.
        """
        said: bool = vars(self).get("is_remote", self.concurrency > 1)
        return said

    @is_remote.setter
    def is_remote(self, value: bool) -> None:
        vars(self)["is_remote"] = value

    def uri(self, path: str) -> str:
        """Return the URI of `path`, for use in errors.

        Args:
            path: A path in this store, with its first slash.
        """
        return f"{self.scheme}://{self.authority}{path}"

    # Required of every plugin.

    @abstractmethod
    def stat(self, path: str) -> FileStat:
        """Describe a file or directory as it is now, following links.

        Args:
            path: The file or directory. If it is both, as in a flat store, describe the file.

        Raises:
            NotFound: Nothing has that name.
        """

    @abstractmethod
    def list_dir(self, path: str) -> Iterable[Entry]:
        """List a directory, in any order.

        Args:
            path: The directory.

        Raises:
            NotFound: Nothing has that name.
            NotADirectory: It is a file.
        """

    @abstractmethod
    def open_read(self, path: str) -> RandomAccessFile:
        """Open the latest version of a file.

        Args:
            path: The file.

        Raises:
            NotFound: Nothing has that name.
            IsADirectory: It is a directory.
        """

    # Required with Capability.WRITE.

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        """Start a file that only `commit` publishes.

        Any of its errors may wait until `commit`.

        Args:
            path: The file.
            options: Whether to replace a file that is there, and whether `commit` is durable.

        Raises:
            NotFound: Its directory is missing, in a store with real directories.
            IsADirectory: It is a directory, in such a store.
            AlreadyExists: The mode is `CREATE`, and the file exists.
            Changed: The file lacks the version that `if_version` names, or is missing.
            Unimplemented: This part of the store cannot hold to a condition. The file stays.
        """
        raise Unimplemented("this store cannot write files", self.uri(path))

    def create_dir(self, path: str) -> None:
        """Make one directory.

        Args:
            path: The directory.

        Raises:
            AlreadyExists: A file or a directory has that name.
            NotFound: Its parent is missing, in a store with real directories.
        """
        raise Unimplemented("this store cannot make directories", self.uri(path))

    def delete_file(self, path: str) -> None:
        """Delete one file, or a link without its target.

        Args:
            path: The file.

        Raises:
            NotFound: Nothing has that name.
            IsADirectory: It is a directory.
        """
        raise Unimplemented("this store cannot delete files", self.uri(path))

    def delete_dir(self, path: str) -> None:
        """Delete one empty directory.

        Args:
            path: The directory.

        Raises:
            NotFound: Nothing has that name.
            NotADirectory: It is a file.
            DirectoryNotEmpty: Something is in it.
            FailedPrecondition: It is the root.
        """
        raise Unimplemented("this store cannot delete directories", self.uri(path))

    # Optional, each behind its capability.

    def open_append(self, path: str) -> WritableFile:
        """Start adding to a file, which `flush` or `commit` creates if it is missing.

        Args:
            path: The file.

        Raises:
            NotFound: Its directory is missing, in a store with real directories.
            IsADirectory: It is a directory, in such a store.
        """
        raise Unimplemented("this store cannot append", self.uri(path))

    def delete_version(self, path: str, version: Hashable) -> None:
        """Delete one file, or a link without its target, if it still has a version.

        Args:
            path: The file.
            version: The `FileStat.version` that it must have.

        Raises:
            Changed: It has another version, and stays.
            NotFound: Nothing has that name.
            IsADirectory: It is a directory.
            Unimplemented: This part of the store cannot hold to a condition. The file stays.
        """
        raise Unimplemented("this store cannot delete conditionally", self.uri(path))

    def clone(self, source_path: str, path: str) -> None:
        """Durably give a file's content a second name, replacing any file there.

        The two may share their storage and their date, as hard links do. Replacing or deleting
        either leaves the other as it was, but appending to one may change both.

        Args:
            source_path: The file.
            path: The second name, which is not the first.

        Raises:
            Unimplemented: This part of the store cannot clone. Nothing has changed.
            Error: Those of `open_read` for the first name, and of `open_write` for the second.
        """
        raise Unimplemented("this store cannot clone files", self.uri(path))

    def open_region(self, path: str, copy_on_write: bool) -> memoryview:
        """Map a whole file. The mapping lives as long as its views do.

        Args:
            path: The file.
            copy_on_write: Make the view writable, without effect on the store. Otherwise it is
                read-only.

        Raises:
            NotFound: Nothing has that name.
            IsADirectory: It is a directory.
            InvalidArgument: The file is empty.
        """
        raise Unimplemented("this store cannot map files", self.uri(path))

    # Optional, each with a default. An override may be faster, and never weaker.

    def confirm_capabilities(self, wanted: Capability, path: str) -> Capability:
        """Return those of `wanted` that are true of this store. The default trusts `capabilities`.

        Override this if only a request can tell, and remember the answer. It is asked just before
        one of them is relied on.

        Args:
            wanted: Differences, or those of `EXCLUSIVE_CREATE` and `CONDITIONAL_WRITE` that
                `capabilities` declares.
            path: What the call concerns. An account that is confined to a prefix may probe there.

        Raises:
            PermissionDenied: The account may not find out. A call that needs one of `wanted`
                raises this, and any other goes without them.
        """
        return wanted & self.capabilities

    def normalize(self, path: str) -> str:
        """Return the clean form of a path. The default resolves `//`, `.` and `..`.

        Args:
            path: As the caller spelt it, with a first slash.

        Raises:
            InvalidArgument: The store cannot hold that name.
        """
        return _uri.clean(path)

    def read_bytes(self, path: str, offset: int, length: int | None) -> bytes:
        """Return a range of the latest version of a file. Only its end makes the result short.

        The caller has seen nothing yet, so a file that is replaced meanwhile is read again. An
        override that meets `Changed` can fall back on this default.

        Args:
            path: The file.
            offset: Where to start. At or past the end, the result is empty.
            length: How many bytes to read. None takes all the rest.

        Raises:
            NotFound: Nothing has that name.
            IsADirectory: It is a directory.
            Changed: The file changed during each of 100 attempts.
        """
        cause = came_short = None
        for _ in range(_READ_ATTEMPTS):
            try:
                with closing(self.open_read(path)) as file:
                    rest = max(file.stat.size - offset, 0)
                    buffer = memoryview(bytearray(rest if length is None else min(length, rest)))
                    count = file.read_into(offset, buffer)
                    # A file that ends early has changed, unless the same version does so twice.
                    if count == len(buffer) or came_short == (file.stat.size, file.stat.version):
                        return bytes(buffer[:count])
                    came_short = file.stat.size, file.stat.version
            except Changed as error:
                cause = error.with_traceback(None)  # Its frames hold the buffer.
        raise Changed("the file changed every time that it was read", self.uri(path)) from cause

    def copy_from(
        self,
        source: FileSystem,
        source_path: str,
        path: str,
        options: WriteOptions,
        progress: Callable[[int], None],
    ) -> None:
        """Copy a file of any filesystem into this one. Only a whole copy is published.

        Args:
            source: The filesystem to read, which may be this one or another plugin's.
            source_path: The file there.
            path: The copy.
            options: As for `open_write`.
            progress: Call it with the size of each run of bytes that is copied. It may raise, to
                cancel.

        Raises:
            Changed: The source shrank, or the version that was being read is gone.
            Error: Those of `open_read` for the source, and of `open_write` for the copy.
        """
        with (
            closing(source.open_read(source_path)) as reader,
            self.open_write(path, options._replace(size_hint=reader.stat.size)) as writer,
        ):
            copy_rest(reader, writer, progress, source.uri(source_path))

    def rename(self, source_path: str, path: str, durable: bool) -> None:
        """Give one file a new name, replacing any file there. The two are not the same file.

        Args:
            source_path: The file.
            path: Its new name.
            durable: Once this returns, the new name survives a power loss.

        Raises:
            Error: Those of `open_read` for the old name, and of `open_write` for the new one.
        """
        # Always durable, since the only other copy goes next.
        options = WriteOptions(WriteMode.REPLACE, durable=True)
        self.copy_from(self, source_path, path, options, lambda count: None)
        self.delete_file(source_path)

    def rename_dir(self, source_path: str, path: str, durable: bool) -> None:
        """Give a directory an unused name in one step.

        Args:
            source_path: The directory.
            path: Its new name, which is not inside it.
            durable: Once this returns, the new name and all below it survive a power loss.

        Raises:
            Unimplemented: The store cannot, which is the default. Then `modfs.move` copies it.
        """
        raise Unimplemented("this store cannot rename directories", self.uri(source_path))

    def create_dirs(self, path: str, durable: bool) -> None:
        """Make a directory and its missing parents. It may exist already.

        Args:
            path: The directory.
            durable: Once this returns, the whole path survives a power loss, whoever made it. If
                what `create_dir` makes does not, override this method.

        Raises:
            NotADirectory: A file has that name.
        """
        try:
            try:
                self.create_dir(path)
            except NotFound:
                if path == "/":
                    raise
                # From the top down, so that each of these calls finds its own parent there.
                for parent in reversed(_missing_parents(self, path)):
                    self.create_dirs(parent, durable)
                self.create_dir(path)
        except AlreadyExists:
            if not self.stat(path).is_dir:
                raise NotADirectory("a file has that name", self.uri(path)) from None

    def list_tree(self, path: str) -> Iterable[Entry]:
        """List all below a directory, in any order, with names such as `a/b`. Enter no link.

        Args:
            path: The directory.

        Raises:
            NotFound: Nothing has that name.
            NotADirectory: It is a file.
        """
        pending = [""]
        while pending:
            prefix = pending.pop()
            try:
                entries = list(self.list_dir(_uri.join(path, prefix[:-1]) if prefix else path))
            except NotFound:
                if prefix:
                    continue  # It was deleted since its parent was listed.
                raise
            for entry in entries:
                yield Entry(prefix + entry.name, *entry[1:]) if prefix else entry
                if entry.is_dir and not entry.is_link and _uri.is_name(entry.name):
                    pending.append(f"{prefix}{entry.name}/")

    def delete_tree(self, path: str) -> None:
        """Delete a file or a whole directory, following no link. A root is emptied and stays.

        Args:
            path: The file or directory. If it is both, as in a flat store, delete both.

        Raises:
            NotFound: Nothing has that name.
            Error: Something is left, after all that could be deleted was. `partly_deleted` makes
                this error.
        """
        failures: list[tuple[Error, bool]] = []

        def delete(top: str, is_dir: bool) -> None:
            pending = [(top, is_dir, False)]
            while pending:
                path, is_dir, is_emptied = pending.pop()
                try:
                    if not is_dir:
                        self.delete_file(path)
                    elif not is_emptied:
                        entries = [e for e in self.list_dir(path) if _uri.is_name(e.name)]
                        pending.append((path, True, True))
                        pending += [
                            (_uri.join(path, e.name), e.is_dir and not e.is_link, False)
                            for e in reversed(entries)
                        ]
                    elif path != "/":
                        self.delete_dir(path)
                except NotFound:
                    pass
                except Error as error:
                    failures.append((error, is_dir))

        is_dir = self.stat(path).is_dir
        delete(path, is_dir)
        if not is_dir and Capability.IMPLICIT_DIRECTORIES in self.capabilities:
            with suppress(NotFound):
                if self.stat(path).is_dir:  # The name was a directory as well.
                    delete(path, is_dir=True)
        if failures:
            directories = sum(is_dir for _, is_dir in failures)
            raise self.partly_deleted(
                path, len(failures) - directories, directories, failures[0][0]
            )

    def partly_deleted(self, path: str, files: int, directories: int, first: Error) -> Error:
        """Return the error with which `delete_tree` reports what it left.

        Args:
            path: What `delete_tree` was given.
            files: How many files are left.
            directories: How many directories are left.
            first: The first failure. The result is of its class, and has it as its cause.
        """
        counts = (
            f"{files} {'file' if files == 1 else 'files'} and "
            f"{directories} {'directory' if directories == 1 else 'directories'}"
        )
        error = type(first)(f"{counts} could not be deleted; first: {first}", self.uri(path))
        error.__cause__ = first
        return error

    def sync_dir(self, path: str) -> None:  # noqa: B027
        """Make a directory's names survive a power loss as they are now, deletions included.

        The default does nothing, which is right for a store whose every change is durable.

        Args:
            path: The directory. Those below it are left alone.

        Raises:
            NotFound: Nothing has that name, in a store with real directories.
        """

    def sweep(self, path: str, min_age: float, dry_run: bool) -> Iterable[Entry]:
        """Delete and list the staging that killed writers left in one directory.

        An entry's name is the staging's own, and never that of the file which it was to become.

        Args:
            path: The directory. Those below it are left alone.
            min_age: Take only what was last touched this many seconds ago, or more.
            dry_run: Only list it.
        """
        return ()

    def flush_caches(self) -> None:  # noqa: B027
        """Forget whatever the plugin remembers of the store."""

    def close(self) -> None:  # noqa: B027
        """Release connections. Called once, when no file of this instance is open any more."""


def _missing_parents(fs: FileSystem, path: str) -> list[str]:
    """Return the parent of `path`, and those above it for as long as they are missing too."""
    parents = [_uri.parent(path)]
    while parents[-1] != "/":
        above = _uri.parent(parents[-1])
        try:
            fs.stat(above)
            break
        except NotFound:
            parents.append(above)
        except Error:
            break  # It need not be ours to look at. If it is in the way, `create_dir` will say so.
    return parents
