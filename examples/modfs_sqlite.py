"""A filesystem in a SQLite database: `sqlite://NAME/path` lives in the file `NAME.sqlite`."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import modfs
from modfs import errors
from modfs.abi import Capability, Entry, FileStat, FileSystem, WriteMode, WriteOptions
from modfs.object_store import ObjectStore

CHUNK = 1 << 20  # A blob holds under a gigabyte, so a file is a run of them.
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS files (
    version INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, size INTEGER, mtime_ns INTEGER);
CREATE TABLE IF NOT EXISTS chunks (
    version INTEGER REFERENCES files ON DELETE CASCADE, start INTEGER, data BLOB,
    PRIMARY KEY (version, start));
"""
ERRORS: dict[int, type[errors.Error]] = {
    sqlite3.SQLITE_BUSY: errors.Unavailable,
    sqlite3.SQLITE_CANTOPEN: errors.Unavailable,  # Not absence: descriptors may have run out.
    sqlite3.SQLITE_CORRUPT: errors.DataLoss,
    sqlite3.SQLITE_FULL: errors.ResourceExhausted,
    sqlite3.SQLITE_NOTADB: errors.DataLoss,
    sqlite3.SQLITE_READONLY: errors.PermissionDenied,
}


class SQLiteFileSystem(ObjectStore):
    """One database. The option `directory` says where its file is."""

    abi_version = 1
    # Not FORK_SAFE: SQLite's locks go wrong in the child of a process that has a database open.
    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.EXCLUSIVE_CREATE
        | Capability.PINNED_READ
        | Capability.IMPLICIT_DIRECTORIES
        | Capability.CROSS_PROCESS
    )

    @dataclass(frozen=True)
    class Options:
        directory: str = "."

    def __init__(self, scheme: str, authority: str, options: Options) -> None:
        super().__init__(scheme, authority, options)
        self._file = os.path.realpath(os.path.join(options.directory, f"{authority}.sqlite"))
        if not os.path.isdir(os.path.dirname(self._file)):
            raise errors.NotFound(f"{self._file}: its directory does not exist")
        self._lock = threading.Lock()
        with self._alone():
            self._db = sqlite3.connect(self._file, timeout=60, check_same_thread=False)
            self._db.executescript(SCHEMA)

    def normalize(self, path: str) -> str:
        if any("\ud800" <= character <= "\udfff" for character in path):
            raise errors.InvalidArgument("a name must be valid Unicode")
        return super().normalize(path)

    def head(self, key: str) -> FileStat:
        for entry in self._files("key = ?1", key):
            assert entry.stat is not None
            return entry.stat
        raise errors.NotFound("no such file")

    def list_objects(self, prefix: str, shallow: bool) -> list[Entry]:
        return self._files("key >= ?1 AND key < ?1 || x'ff'", prefix)

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        start = offset - offset % CHUNK
        query = "SELECT substr(data, ?, ?) FROM chunks WHERE version = ? AND start = ?"
        with self._alone():
            wanted = offset - start + 1, min(len(buffer), CHUNK), stat.version, start
            rows = self._db.execute(query, wanted).fetchall()
        if not rows:
            raise errors.Changed("the file was replaced or deleted after it was opened")
        ((data,),) = rows
        buffer[: len(data)] = data
        return len(data)  # One chunk at most; the base asks again for the rest.

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        with self._alone(), self._db:  # One transaction, which is what makes it atomic.
            self._db.execute(f"PRAGMA synchronous = {'FULL' if options.durable else 'NORMAL'}")
            if options.mode is WriteMode.REPLACE:
                self._db.execute("DELETE FROM files WHERE key = ?", [key])
            try:
                row = key, len(data), time.time_ns()
                version = self._db.execute(
                    "INSERT INTO files VALUES (NULL, ?, ?, ?)", row
                ).lastrowid
            except sqlite3.IntegrityError as error:
                raise errors.AlreadyExists("the file exists") from error
            chunks = ((version, at, data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))
            self._db.executemany("INSERT INTO chunks VALUES (?, ?, ?)", chunks)

    def delete(self, key: str) -> None:
        with self._alone(), self._db:
            if not self._db.execute("DELETE FROM files WHERE key = ?", [key]).rowcount:
                raise errors.NotFound("no such file")

    def close(self) -> None:
        self._db.close()

    def _files(self, condition: str, value: str) -> list[Entry]:
        query = f"SELECT key, size, mtime_ns, version FROM files WHERE {condition}"
        with self._alone():
            return [
                Entry(key, False, stat=FileStat(size, mtime_ns, False, version, (self._file, key)))
                for key, size, mtime_ns, version in self._db.execute(query, [value])
            ]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Use the connection, one thread at a time, and speak modfs's errors."""
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            kind = ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, errors.Internal)
            raise kind(f"{self._file}: {error}") from error


@modfs.hookimpl
def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
    return {"sqlite": SQLiteFileSystem}
