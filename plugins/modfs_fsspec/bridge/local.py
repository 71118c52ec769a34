"""fsspec's local back end.

It writes in place and cannot sync, so files are staged and published in the way of `file://`, and
under the same hidden names: each scheme hides and sweeps what the other's killed writers left.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from modfs.abi import (
    Capability,
    Entry,
    FileStat,
    RandomAccessFile,
    WritableFile,
    WriteMode,
    WriteOptions,
)
from modfs.errors import FailedPrecondition, InvalidArgument, NotADirectory
from modfs_fsspec.bridge.filesystem import Bridge
from modfs_fsspec.bridge.readers import DescriptorReader
from modfs_posix import PosixFileSystem, system
from modfs_posix.files import destination, is_staging, is_stream, staging_beside


class LocalBridge(Bridge):
    """The kernel gives the contract's errors here, so few calls need to look first."""

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        self._disk = PosixFileSystem(scheme, authority, None)
        super().__init__(scheme, authority, options)

    def guarantees(self) -> Capability:
        return (
            Capability.WRITE
            | Capability.ATOMIC_REPLACE
            | Capability.EXCLUSIVE_CREATE
            | Capability.PINNED_READ
            | Capability.CROSS_PROCESS
            | Capability.FORK_SAFE
        )

    def normalize(self, path: str) -> str:
        # After a link, only the kernel knows where ".." leads, and file:// leaves it so.
        return path if ".." in path.split("/") else super().normalize(path)

    def native(self, path: str) -> str:
        return path

    def describe(self, path: str, info: Mapping[str, Any]) -> FileStat:
        # fsspec leaves out the device, without which no identity could equal one of file://.
        return self._disk.stat(path)

    def list_dir(self, path: str) -> list[Entry]:
        with self.at(path) as name:
            if self.fs.info(name)["type"] != "directory":
                raise NotADirectory("not a directory", self.uri(path))
            return [
                Entry(os.path.basename(child), self.fs.isdir(child), os.path.islink(child))
                for child in self.fs.ls(name, detail=False)
                if not is_staging(os.path.basename(child))
            ]

    def open_read(self, path: str) -> RandomAccessFile:
        with self.at(path) as name:
            if self.fs.info(name)["type"] == "other":  # Opening a pipe would wait for a writer.
                raise FailedPrecondition("is not a regular file; use file://", self.uri(path))
            file = self.fs.open(name, "rb")
            return DescriptorReader(system.file_stat(os.fstat(file.fileno())), file)

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        with self.at(path) as name:
            if is_staging(os.path.basename(name)):
                raise InvalidArgument("names of this form are kept for unfinished files")
            name, old = destination(name)
            if old is not None:
                if is_stream(old):
                    raise FailedPrecondition("is not a regular file; use file://")
                if options.mode is WriteMode.REPLACE or os.path.isdir(name):
                    system.check_replaceable(name, old)
            return _StagedWriter(self, name, old, options)

    def create_dir(self, path: str) -> None:
        with self.at(path) as name:
            self.fs.mkdir(name, create_parents=False)

    def create_dirs(self, path: str, durable: bool) -> None:
        if durable:
            self._disk.create_dirs(path, durable)
        else:
            super().create_dirs(path, durable)

    def delete_file(self, path: str) -> None:
        with self.at(path) as name:
            self.fs.rm_file(name)

    def delete_dir(self, path: str) -> None:
        with self.at(path) as name:
            self.fs.rmdir(name)

    def delete_tree(self, path: str) -> None:
        # fsspec's rm stops at the first failure.
        self._disk.delete_tree(path)

    def sweep(self, path: str, min_age: float, dry_run: bool) -> Iterable[Entry]:
        return list(self._disk.sweep(path, min_age, dry_run))


class _StagedWriter(WritableFile):
    def __init__(
        self, bridge: Bridge, name: str, old: os.stat_result | None, options: WriteOptions
    ) -> None:
        self._bridge = bridge
        self._name = name
        self._options = options
        self._size = 0
        self._staging = staging_beside(name)
        # Written by its descriptor, so that a forked child has no buffer to flush.
        self._file = bridge.fs.open(self._staging, "wb")
        if old is not None:
            with suppress(OSError):  # Some mounts have no modes.
                os.fchmod(self._file.fileno(), old.st_mode & 0o777)

    def write(self, data: memoryview) -> None:
        with self._bridge.backend.translating():
            system.write_all(self._file.fileno(), data)
        self._size += len(data)

    def tell(self) -> int:
        return self._size

    def commit(self) -> None:
        with self._bridge.backend.translating():
            if self._options.durable:
                system.sync_file(self._file.fileno())
            self._file.close()
            # Not fsspec's mv, which copies when a rename fails.
            if self._options.mode is WriteMode.CREATE:
                system.rename_exclusively(self._staging, self._name)
            else:
                os.replace(self._staging, self._name)
            if self._options.durable:
                system.sync_path(os.path.dirname(self._name))

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
        with self._bridge.backend.translating(), suppress(FileNotFoundError):
            self._bridge.fs.rm_file(self._staging)
