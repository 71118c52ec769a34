"""modfs as an fsspec filesystem: `modfs+SCHEME://` is `SCHEME://`, by fsspec's conventions."""

from __future__ import annotations

import datetime
import importlib.util
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.utils import isfilelike, stringify_path

from modfs import uri as uris
from modfs.abi import Capability, Entry, FileStat
from modfs.errors import (
    AlreadyExists,
    DirectoryNotEmpty,
    InvalidArgument,
    IsADirectory,
    NotADirectory,
    NotFound,
)
from modfs.files.copying.one import copy_file, is_same, rename_with, stat_file
from modfs.files.location import Location, locate
from modfs.files.travel import Setup
from modfs.registry import plugins
from modfs_fsspec.adapter.files import InputFile, OutputFile, TextOutputFile, describe
from modfs_fsspec.adapter.stores import Stores, configured

__all__ = ["register"]

Info = dict[str, Any]

# fsspec and its clients may pass these to any filesystem. No listing is cached here.
_GENERIC_OPTIONS = {"use_listings_cache", "listings_expiry_time", "max_paths", "asynchronous"}


class Adapter(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """One modfs scheme. A path is its URI without `scheme://`; keywords are its options."""

    scheme: ClassVar[str]

    def __init__(self, *, _sent: bytes | None = None, **options: Any) -> None:
        super().__init__()
        own = {name: value for name, value in options.items() if name not in _GENERIC_OPTIONS}
        self._stores = Stores(self.scheme, own, _sent)

    def __reduce__(self) -> tuple[Any, ...]:
        setup, sent = self._stores.pack()
        own = {name: value for name, value in self.storage_options.items() if name != "_sent"}
        # Pickled apart, since the classes of options may come from the plugins.
        return _rebuild, (self.scheme, setup, pickle.dumps(own), sent)

    # Names.

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        text = stringify_path(path).removeprefix(f"{cls.protocol}://")
        text = text.removeprefix(f"{cls.scheme}://")
        if cls.scheme == uris.LOCAL_SCHEME:
            return os.path.abspath(os.path.expanduser(text))
        return text.rstrip("/") or text[:1]

    @classmethod
    def _parent(cls, path: str) -> str:
        head, slash, _ = str(cls._strip_protocol(path)).rpartition("/")
        return head or slash

    def _locate(self, path: str) -> Location:
        return self._stores.locate(f"{self.scheme}://{self._strip_protocol(path)}")

    def _locate_for_writing(self, path: str) -> Location:
        location = self._locate(path)
        location.require(Capability.WRITE)
        self._stores.locate(uris.parent(location.uri)).prepare_dir()
        return location

    # Looking. The defaults take any error for absence; these raise if the store cannot tell.

    def info(self, path: str, **_: Any) -> Info:
        return describe(self._strip_protocol(path), self._locate(path).stat())

    def exists(self, path: str, **_: Any) -> bool:
        return self._locate(path).stat_if_any() is not None

    def isdir(self, path: str) -> bool:
        stat = self._locate(path).stat_if_any()
        return stat is not None and stat.is_dir

    def isfile(self, path: str) -> bool:
        stat = self._locate(path).stat_if_any()
        return stat is not None and not stat.is_dir

    def modified(self, path: str) -> datetime.datetime:
        seconds = self._locate(path).stat().mtime_ns / 1e9
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            entries = sorted(self._locate(path).list_dir(), key=lambda entry: entry.name)
        except NotADirectory:
            return [self.info(path) if detail else self.info(path)["name"]]
        if detail:
            return [self._describe(path, entry) for entry in entries]
        return [uris.join(path, entry.name) for entry in entries]

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> Any:
        if maxdepth is not None and maxdepth < 1:
            raise InvalidArgument("maxdepth must be at least 1")
        path = self._strip_protocol(path)
        stat = self._locate(path).stat_if_any()
        rows = [] if stat is None else [describe(path, stat)]
        if stat is not None and stat.is_dir:
            rows += self._below(path, maxdepth)
        found = {row["name"]: row for row in rows if withdirs or row["type"] != "directory"}
        return dict(sorted(found.items())) if detail else sorted(found)

    def _below(self, path: str, maxdepth: int | None) -> Iterator[Info]:
        with suppress(NotFound):  # It went after its parent was listed.
            if maxdepth is None:
                for entry in self._locate(path).list_tree():
                    if uris.are_names(entry.name.split("/")):
                        yield self._describe(path, entry)
                return
            for row in self.ls(path):
                yield row
                if maxdepth > 1 and row["type"] == "directory":
                    yield from self._below(row["name"], maxdepth - 1)

    def _describe(self, directory: str, entry: Entry) -> Info:
        name = uris.join(directory, entry.name)
        stat = FileStat(0, 0, True) if entry.is_dir else entry.stat
        stat = stat or self._locate(name).stat_if_any()
        if stat is None or (entry.is_link and entry.is_dir):
            # fsspec enters whatever is called a directory, and links can form a loop.
            return {"name": name, "type": "other", "size": 0, "islink": entry.is_link}
        return describe(name, stat)

    # Content.

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: dict[str, Any] | None = None,
        compression: str | None = None,
        **keywords: Any,
    ) -> Any:
        if "b" in mode or "r" in mode or compression:
            return super().open(path, mode, block_size, cache_options, compression, **keywords)
        text = {name: keywords.pop(name, None) for name in ("encoding", "errors", "newline")}
        file = super().open(path, mode.replace("t", "") + "b", **keywords)
        try:
            return TextOutputFile(file, **text, write_through=True)
        except BaseException:
            file.discard()
            raise

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **keywords: Any) -> Any:
        if mode == "rb":
            return InputFile(self, path, self._locate(path), **keywords)
        if mode not in ("wb", "xb", "ab"):
            raise InvalidArgument(f"{mode!r} is not a mode: use r, w, x or a", path)
        return OutputFile(self, path, self._locate_for_writing(path), mode, autocommit)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        if min(start or 0, end or 0) >= 0:
            length = None if end is None else max(end - (start or 0), 0)
            return self._locate(path).read_bytes(start or 0, length)
        with self.open(path, cache_type="none") as file:
            start, end, _step = slice(start, end).indices(file.size)
            file.seek(start)
            return bytes(file.read(max(end - start, 0)))

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def put_file(
        self,
        lpath: str,
        rpath: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **_: Any,
    ) -> None:
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        with open(lpath, "rb") as source, self.open(rpath, "xb" if mode == "create" else "wb") as f:
            callback.set_size(os.fstat(source.fileno()).st_size)
            while data := source.read(self.blocksize):
                callback.relative_update(f.write(data))

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **keywords: Any,
    ) -> None:
        source = self._locate(rpath)
        if outfile is not None or isfilelike(lpath) or (stat := source.stat()).is_dir:
            super().get_file(rpath, lpath, callback, outfile, **keywords)
            return
        # The default writes in place, so a failed download would destroy the old file.
        target = locate(os.path.abspath(lpath))
        target.parent.prepare_dir()
        callback.set_size(stat.size)
        copy_file(source, target, stat.size, False, callback.relative_update)

    # Directories, copying, moving and deleting.

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        (self._locate_for_writing(path) if create_parents else self._locate(path)).create_dir()

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        location = self._locate(path)
        stat = location.stat_if_any()
        if stat is None:
            location.create_dirs()
        elif not (exist_ok and stat.is_dir):
            raise AlreadyExists("something has that name already", location.uri)

    def rmdir(self, path: str) -> None:
        self._locate(path).delete_dir()

    def cp_file(self, path1: str, path2: str, _plan: Any = None, **_: Any) -> None:
        if _plan is not None:
            _plan.append((self._strip_protocol(path1), self._strip_protocol(path2)))
            return
        source = self._locate(path1)
        stat = source.stat()
        if stat.is_dir:
            self.makedirs(path2, exist_ok=True)
        elif self._intrans:
            with self.open(path1) as reader, self.open(path2, "wb") as writer:
                shutil.copyfileobj(reader, writer, self.blocksize)
        elif not is_same(source, stat, target := self._locate_for_writing(path2)):
            copy_file(source, target, stat.size, False, lambda count: None)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        # The default copies and then deletes `path1`, even what it did not copy or copied onto
        # itself. So `copy` only chooses the names here.
        if self._strip_protocol(path1) == self._strip_protocol(path2):
            return
        if not recursive and isinstance(path1, str) and self.isdir(path1):
            raise IsADirectory("is a directory; pass recursive=True", self._locate(path1).uri)
        plan: list[tuple[str, str]] = []
        self.copy(path1, path2, recursive=recursive, maxdepth=maxdepth, _plan=plan)
        for old, new in plan:
            if new.startswith(f"{old}/"):
                raise InvalidArgument(f"cannot move into itself, as {new}", self._locate(old).uri)
        directories = []
        for old, new in plan:
            if not self.isdir(old):
                self._move_file(old, new)
            elif old != new:
                self.makedirs(new, exist_ok=True)
                directories.append(old)
        self._prune(directories)

    def _move_file(self, old: str, new: str) -> None:
        source = self._locate(old)
        stat = stat_file(source)
        target = self._locate_for_writing(new)
        if is_same(source, stat, target):
            return
        if source.mount.key == target.mount.key:
            rename_with(target.fs.rename, source, target, False)
        else:
            copy_file(source, target, stat.size, True, lambda count: None)
            source.delete_file()

    def rm_file(self, path: str) -> None:
        self._locate(path).delete_file()

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if path == "":
            raise InvalidArgument("the path is empty")
        if path == []:
            return
        if recursive and maxdepth is not None:
            names = self.expand_path(path, recursive=True, maxdepth=maxdepth)
            directories = set(filter(self.isdir, names))
            for name in set(names) - directories:
                self.rm_file(name)
            self._prune(list(directories))
            return
        deleted: set[str] = set()
        for name in self.expand_path(path, maxdepth=maxdepth):
            if not recursive:
                self.rm_file(name)
            elif deleted.isdisjoint(name[:at] for at, c in enumerate(name) if c == "/"):
                self._locate(name).delete_tree()
                deleted.add(name)

    def _prune(self, directories: list[str]) -> None:
        """Delete those that are empty. In a flat store they may have gone with their files."""
        for directory in sorted(directories, reverse=True):
            with suppress(NotFound, DirectoryNotEmpty):
                self.rmdir(directory)


class FileAdapter(Adapter):
    scheme, protocol, root_marker = "file", "modfs+file", "/"


class GSAdapter(Adapter):
    scheme, protocol = "gs", "modfs+gs"


class MemoryAdapter(Adapter):
    scheme, protocol = "memory", "modfs+memory"


_classes: dict[str, type[Adapter]] = {
    cls.scheme: cls for cls in (FileAdapter, GSAdapter, MemoryAdapter)
}


def register(scheme: str) -> str:
    """Offer a modfs scheme to fsspec in this process, and return its protocol, `modfs+SCHEME`."""
    if not (isinstance(scheme, str) and uris.SCHEME.fullmatch(scheme)):
        raise InvalidArgument(f"{scheme!r} is not a scheme: give a bare name, such as 'gs'")
    scheme = scheme.lower()
    plugins.owner_of(scheme)
    protocol = f"modfs+{scheme}"
    made = type("Adapter", (Adapter,), {"scheme": scheme, "protocol": protocol})
    fsspec.register_implementation(protocol, _classes.setdefault(scheme, made))
    if importlib.util.find_spec("upath"):
        from modfs_fsspec.adapter.upath import register_path

        register_path(protocol)
    return protocol


def _rebuild(scheme: str, setup: Setup, own: bytes, sent: bytes | None) -> Any:
    setup.apply()
    options = pickle.loads(own)
    if sent is not None and pickle.loads(sent) != configured(scheme):
        options["_sent"] = sent
    return fsspec.filesystem(register(scheme), **options)
