"""A resolved URI and the files that it opens: how the rest of modfs calls a plugin.

Every call here checks capabilities, turns stray exceptions into `Internal`, names errors by the
caller's spelling, and keeps the stat cache true. None of them answers from that cache.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from modfs import uri as uris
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
    Changed,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotADirectory,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unimplemented,
)
from modfs.files.mounts import Mount, inherited, mount_for, mounts
from modfs.files.scopes import BoundURI, FindMount, bind
from modfs.redaction import redact_uri
from modfs.registry.capabilities import CONDITIONS, DIFFERENCES, TAKEN_ON_TRUST, names
from modfs.registry.plugins import is_scheme
from modfs.registry.revisions import is_revised

_P = ParamSpec("_P")
_T = TypeVar("_T")
_EVERY = ~Capability(0)


def locate(uri: uris.URILike) -> Location:
    """Resolve a URI, loading its scheme's plugin if this is its first use."""
    find_mount: FindMount
    if type(uri) is str:
        text, find_mount = uri, mount_for
    else:
        text, find_mount = uri if type(uri) is BoundURI else bind(uri)
    scheme, authority, path = uris.parse(text)
    return Location(find_mount(scheme, authority, text), path, text, find_mount)


class Location:
    """A clean path in a mounted filesystem, and the URI by which the caller knows it."""

    __slots__ = ("_find_mount", "fs", "given", "mount", "path", "uri")

    def __init__(
        self, mount: Mount, path: str, uri: str, find_mount: FindMount = mount_for
    ) -> None:
        self._find_mount = find_mount
        self.mount = mount
        self.fs = mount.fs
        self.given = uri
        has_secret = ("?" in uri or "@" in uri) and (self.is_web or "@" in mount.key[1])
        self.uri = redact_uri(uri) if has_secret else uri
        """For showing: `given`, without a password or a web address's query."""
        self.path = path
        try:  # As `call` does. Every path comes this way, so the frame is worth saving.
            self.path = self.fs.normalize(path)
        except Error as error:
            self.relabel(error)
            raise
        except Exception as error:
            raise self.wrap_unexpected(error) from error

    def __repr__(self) -> str:
        return f"Location({self.uri!r})"

    @property
    def is_web(self) -> bool:
        return self.mount.key[0] in uris.WEB_SCHEMES

    @property
    def is_portable(self) -> bool:
        """Whether another process, with this one's options, would find the same files here."""
        return self.has(Capability.CROSS_PROCESS) and self._find_mount is mount_for

    @property
    def address(self) -> uris.URILike:
        """What `locate` takes to come here again, with the same secrets and options."""
        is_plain = self._find_mount is mount_for
        return self.given if is_plain else BoundURI(self.given, self._find_mount)

    def child(self, name: str) -> Location:
        if self.is_web:
            return self._at(uris.join(self.given, name.replace("?", "%3F")))
        path, uri = uris.join(self.path, name), uris.join(self.given, name)
        return Location(self.mount, path, uri, self._find_mount)

    @property
    def parent(self) -> Location:
        uri = uris.parent(self.given)
        if self.is_web:
            return self._at(uri)
        return Location(self.mount, uris.parent(self.path), uri, self._find_mount)

    def _at(self, uri: str) -> Location:
        return Location(self.mount, uris.parse(uri)[2], uri, self._find_mount)

    @property
    def name(self) -> str:
        path = self.path.partition("?")[0] if self.is_web else self.path
        return path.rstrip("/").rpartition("/")[2]

    def remounted(self) -> Location:
        """Return this place in the current instance of its filesystem, as after a fork."""
        mount = self._find_mount(*self.mount.key, self.uri)
        return Location(mount, self.path, self.given, self._find_mount)

    def capabilities(self, among: Capability = _EVERY) -> Capability:
        """Return which of some capabilities the store has, once it has confirmed them."""
        found = among & self.fs.capabilities & TAKEN_ON_TRUST
        for kind in CONDITIONS, DIFFERENCES:
            with suppress(PermissionDenied):
                found |= self._confirmed(among & kind)
        return found

    def _confirmed(self, wanted: Capability) -> Capability:
        wanted &= (self.fs.capabilities & CONDITIONS) | DIFFERENCES
        return wanted and wanted & self.call(self.fs.confirm_capabilities, wanted, self.path)

    def has(self, capability: Capability) -> bool:
        if capability in TAKEN_ON_TRUST:
            return capability in self.fs.capabilities
        return capability == self.capabilities(capability)

    def require(self, capability: Capability) -> None:
        if capability in TAKEN_ON_TRUST and capability in self.fs.capabilities:
            return
        found = (self.fs.capabilities & TAKEN_ON_TRUST) | self._confirmed(capability)
        if missing := "|".join(names(capability & ~found)):
            raise Unimplemented(
                f"this needs the {missing} capability, which {self.mount.key[0]}:// lacks", self.uri
            )

    # Calling the plugin.

    def call(self, method: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call plugin code that concerns this location."""
        try:
            return method(*args, **kwargs)
        except Error as error:
            self.relabel(error)
            raise
        except Exception as error:
            raise self.wrap_unexpected(error) from error

    def change(self, method: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call plugin code that may change this location, even if it fails."""
        self.require(Capability.WRITE)
        try:
            return self.call(method, *args, **kwargs)
        finally:
            self.forget()

    def relabel(self, error: Error) -> None:
        """Make an error that is about this location name it as the caller did."""
        if error.uri is None or error.uri == redact_uri(self.fs.uri(self.path)):
            error.uri = self.uri
        if error.__context__ and redact_uri(self.given) != self.given:
            error.__cause__ = error.__context__ = None  # Those would show what the error hides.

    def wrap_unexpected(self, error: Exception) -> Error:
        """Return the error that stands for an exception which a plugin should not have raised."""
        if isinstance(error, MemoryError):
            return ResourceExhausted("out of memory", self.uri)
        return Internal(
            f"the {self.mount.key[0]}:// plugin raised {type(error).__name__}: {error}", self.uri
        )

    def forget(self) -> None:
        """Drop what the stat cache knows of this location."""
        # `modfs.stat` asks the live mount's, and this mount may be a scope's or a replaced one.
        if (live := mounts.get(self.mount.key)) and live.cache:
            live.cache.invalidate(self.path)

    # Looking.

    def stat(self) -> FileStat:
        return self.call(self.fs.stat, self.path)

    def stat_if_any(self) -> FileStat | None:
        try:
            return self.stat()
        except (NotFound, NotADirectory):
            return None

    def list_dir(self) -> list[Entry]:
        """List this directory, in any order, without the names that no URI can address."""
        entries = self._listed(self.fs.list_dir)
        if uris.are_names([entry.name for entry in entries]):
            return entries
        return [entry for entry in entries if uris.is_name(entry.name)]

    def list_tree(self) -> list[Entry]:
        """List all below this directory, in any order. A name may hold steps such as `..`."""
        return self._listed(self.fs.list_tree)

    def _listed(self, listing: Callable[[str], Iterable[Entry]]) -> list[Entry]:
        entries = self.call(lambda: list(listing(self.path)))
        # A hidden directory's marker still shows, and must not pass it off as empty.
        may_be_hidden = not entries and self.has(Capability.FILES_HIDE_DIRECTORIES)
        if may_be_hidden and (stat := self.stat_if_any()) and not stat.is_dir:
            raise NotADirectory("a file has that name, and hides the directory", self.uri)
        return entries

    # Reading.

    def open_read(self) -> RandomAccessFile:
        """Open the latest version, for reads by offset from any thread. The caller closes it."""
        cache = self.mount.cache
        if not cache:
            return GuardedReader(self, self.call(self.fs.open_read, self.path))
        ticket = cache.discard(self.path)
        file = GuardedReader(self, self.call(self.fs.open_read, self.path))
        cache.store(self.path, file.stat, ticket)
        return file

    def read_bytes(self, offset: int = 0, length: int | None = None) -> bytes:
        """Read the latest version. The result is short only at the end of the file."""
        if self.mount.cache:
            self.mount.cache.discard(self.path)
        return self.call(self.fs.read_bytes, self.path, offset, length)

    def open_region(self, *, copy_on_write: bool = False) -> memoryview:
        self.require(Capability.MEMORY_MAP)
        if self.mount.cache:
            self.mount.cache.discard(self.path)
        return self.call(self.fs.open_region, self.path, copy_on_write)

    # Writing.

    def open_write(
        self,
        mode: WriteMode = WriteMode.REPLACE,
        *,
        durable: bool = False,
        size_hint: int | None = None,
        if_version: Hashable | None = None,
    ) -> WritableFile:
        """Start a file. As a context manager, the result commits on success and aborts if not."""
        self.require(Capability.WRITE)
        if mode is WriteMode.CREATE:
            self.require(Capability.EXCLUSIVE_CREATE)
        if if_version is not None:
            self.require(Capability.CONDITIONAL_REPLACE)
            if mode is WriteMode.CREATE:
                raise InvalidArgument("a file that must be new can have no version", self.uri)
        options = WriteOptions(mode, durable, size_hint, if_version)
        try:
            return GuardedWriter(self, self.call(self.fs.open_write, self.path, options))
        except Changed:
            self.forget()  # Or the caller's next look would find the version that has just missed.
            raise

    def open_append(self, *, durable: bool = False) -> WritableFile:
        self.require(Capability.WRITE | Capability.APPEND)
        file = self.call(self.fs.open_append, self.path)
        return GuardedWriter(self, file, appending=True, sync_on_commit=durable)

    def write_bytes(self, data: bytes | memoryview, *, durable: bool = False) -> None:
        with self.open_write(durable=durable, size_hint=len(data)) as file:
            file.write(memoryview(data))

    def clone_from(self, source: Location) -> None:
        """Durably become a second name for the content of another file of this filesystem."""
        self.require(Capability.CLONE)
        if source.mount.key != self.mount.key or source.path == self.path:
            raise InvalidArgument(f"{source.uri} is not another file of this store", self.uri)
        self.change(self.fs.clone, source.path, self.path)

    def create_dir(self) -> None:
        self.refuse_mangled_uri()
        self.change(self.fs.create_dir, self.path)

    def create_dirs(self, *, durable: bool = False, is_copy: bool = False) -> None:
        """Make this directory and its parents. A copy has its source's name, whatever that is."""
        if not is_copy:
            self.refuse_mangled_uri()
        self.change(self.fs.create_dirs, self.path, durable)

    def refuse_mangled_uri(self) -> None:
        """Refuse to make a local directory such as `gs:`, as a URI that passed for a path asks."""
        if ":" not in self.path or self.mount.key[0] != uris.LOCAL_SCHEME:
            return
        for step in re.finditer(f"(?i)/({uris.SCHEME.pattern}):(?=/|\\Z)", self.path):
            scheme, rest = step[1], self.path[step.end() :].lstrip("/")
            is_meant = self.path.endswith("/.", 0, step.start()) and f"{scheme}://" not in self.path
            directory = Location(self.mount, self.path[: step.end()], self.given)
            if not is_meant and is_scheme(scheme.lower()) and not directory.stat_if_any():
                raise InvalidArgument(
                    f"this would make a local directory named '{scheme}:'; it looks like "
                    f"{scheme}://{rest} after abspath(), pathlib or a join took it for a path; "
                    f"pass a URI as it is, or write ./{scheme}: for such a directory",
                    self.uri,
                )

    def prepare_dir(self, *, durable: bool = False) -> None:
        """Make sure that files can be written in this directory. A flat store needs nothing."""
        if not self.has(Capability.IMPLICIT_DIRECTORIES):
            self.create_dirs(durable=durable)

    def delete_file(self) -> None:
        self.change(self.fs.delete_file, self.path)

    def delete_version(self, version: Hashable) -> None:
        self.require(Capability.CONDITIONAL_DELETE)
        self.change(self.fs.delete_version, self.path, version)

    def sync_dir(self) -> None:
        if is_revised(self.fs):
            self.call(self.fs.sync_dir, self.path)

    def delete_dir(self) -> None:
        self.change(self.fs.delete_dir, self.path)

    def delete_tree(self) -> None:
        # Whoever deletes `~` is after a directory that was made by mistake, and may be too late.
        if (name := self.given.rstrip("/.")) != uris.expand_home(name) and "/" not in name:
            raise InvalidArgument("to delete a whole home directory, spell out its path", self.uri)
        self.change(self.fs.delete_tree, self.path)
        if self.has(Capability.FILES_HIDE_DIRECTORIES):
            with suppress(NotFound):
                # Deleting a file uncovers what it hid, so go on until nothing is found.
                while self.path != "/" or self.list_tree():
                    self.change(self.fs.delete_tree, self.path)

    def sweep(self, min_age: float, *, dry_run: bool = False) -> list[Entry]:
        """Delete and list the old staging that killed writers left in this directory."""
        return self.change(lambda: list(self.fs.sweep(self.path, min_age, dry_run)))


class GuardedReader(RandomAccessFile):
    """A plugin's reader, with its errors translated. A forked child reopens the same version."""

    def __init__(self, location: Location, file: RandomAccessFile) -> None:
        self._location = location
        self._file = file
        self._closed = False
        self._reopening = threading.Lock()
        self.stat = location.call(lambda: file.stat)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if self._location.mount.inherited:
            self._reopen()
        try:  # As `call` does. Every read comes this way, so the frame is worth saving.
            return self._file.read_into(offset, buffer)
        except Error as error:
            self._location.relabel(error)
            raise
        except Exception as error:
            raise self._location.wrap_unexpected(error) from error

    def open_direct(self, offset: int, length: int) -> RandomAccessFile | None:
        if self._location.mount.inherited:
            self._reopen()
        if not (is_revised(self._location.fs) and isinstance(self._file, RandomAccessFile)):
            return None  # It may have the method from a reader whose reads it changes.
        file = self._location.call(self._file.open_direct, offset, length)
        return None if file is None else GuardedReader(self._location, file)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._location.mount.inherited:
            inherited.append(self._file)
        else:
            self._location.call(self._file.close)

    def _reopen(self) -> None:
        """Go on in a forked child, on a connection of its own."""
        with self._reopening:
            if not self._location.mount.inherited:
                return
            location = self._location.remounted()
            file = location.open_read()
            if file.stat.version != self.stat.version:
                file.close()
                raise Changed("the file changed after the parent process opened it", location.uri)
            inherited.append(self._file)
            self._file, self._location = file, location


class GuardedWriter(WritableFile):
    """A plugin's writer, with its errors translated. Only its own process ends it, and once."""

    def __init__(
        self,
        location: Location,
        file: WritableFile,
        *,
        appending: bool = False,
        sync_on_commit: bool = False,
    ) -> None:
        self._location = location
        self._file = file
        self._appending = appending
        self._sync_on_commit = sync_on_commit
        self._ended = False

    def write(self, data: memoryview) -> None:
        self._check_owner()
        self._location.call(self._file.write, data)

    def tell(self) -> int:
        self._check_owner()
        return self._location.call(self._file.tell)

    def flush(self) -> None:
        self._check_owner()
        (self._location.change if self._appending else self._location.call)(self._file.flush)

    def sync(self) -> None:
        self._check_owner()
        (self._location.change if self._appending else self._location.call)(self._file.sync)

    def commit(self) -> None:
        self._check_owner()
        if self._sync_on_commit:
            self.sync()
        self._location.change(self._file.commit)
        self._ended = True

    def abort(self) -> None:
        if self._ended:
            return
        self._ended = True
        if self._location.mount.inherited:
            inherited.append(self._file)
        else:
            self._location.call(self._file.abort)

    def _check_owner(self) -> None:
        if self._location.mount.inherited:
            raise FailedPrecondition(
                "the parent process opened this file, and only it can write it", self._location.uri
            )
