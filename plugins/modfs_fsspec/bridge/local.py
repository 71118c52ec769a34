"""fsspec's local back end.

It writes in place and cannot sync, so files are written by the plugin of `file://`. Each scheme
hides and sweeps what the other's killed writers left.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from modfs.abi import Capability, Entry, FileStat, RandomAccessFile, WritableFile, WriteOptions
from modfs.errors import FailedPrecondition, NotADirectory
from modfs_fsspec.bridge.filesystem import Bridge
from modfs_fsspec.bridge.readers import DescriptorReader
from modfs_posix import PosixFileSystem, file_stat, is_staging


class LocalBridge(Bridge):
    """The kernel gives the contract's errors here, so few calls need to look first."""

    abi_revision = 2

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
            | Capability.CONDITIONAL_WRITE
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
            self._refuse_stream(name)
            file = self.fs.open(name, "rb")
            return DescriptorReader(file_stat(os.fstat(file.fileno())), file)

    def open_write(self, path: str, options: WriteOptions) -> WritableFile:
        with self.at(path) as name:
            self._refuse_stream(name)
            if self.fs.auto_mkdir:
                self._disk.create_dirs(os.path.dirname(name), durable=False)
        return self._disk.open_write(path, options)

    def create_dir(self, path: str) -> None:
        self._disk.create_dir(path)

    def create_dirs(self, path: str, durable: bool) -> None:
        self._disk.create_dirs(path, durable)

    def delete_file(self, path: str) -> None:
        self._disk.delete_file(path)  # It knows what each kernel says of a directory.

    def delete_version(self, path: str, version: Hashable) -> None:
        self._disk.delete_version(path, version)

    def sync_dir(self, path: str) -> None:
        self._disk.sync_dir(path)

    def delete_dir(self, path: str) -> None:
        self._disk.delete_dir(path)

    def delete_tree(self, path: str) -> None:
        # fsspec's rm stops at the first failure.
        self._disk.delete_tree(path)

    def sweep(self, path: str, min_age: float, dry_run: bool) -> Iterable[Entry]:
        return list(self._disk.sweep(path, min_age, dry_run))

    def flush_caches(self) -> None:
        self._disk.flush_caches()

    def _refuse_stream(self, name: str) -> None:
        """Refuse a device or a pipe, whose opening may wait for its other end."""
        try:
            mode = os.stat(name).st_mode  # One look, since the file may be deleted meanwhile.
        except OSError:
            return  # Opening it will say what is wrong.
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise FailedPrecondition("is not a regular file; use file://", self.uri(name))
