"""A filesystem in a SQLite database: `sqlite://NAME/path` lives in the file `NAME.sqlite`."""

from __future__ import annotations

import os
import posixpath
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import modfs
from modfs import errors
from modfs.abi import Capability, Entry, FileStat, FileSystem, WriteMode, WriteOptions
from modfs.object_store import MultipartStore, Upload

CHUNK = 1 << 20  # A blob holds under a gigabyte, so a file is a run of them.
PART = 8 * CHUNK
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS files (
    version INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, size INTEGER, mtime_ns INTEGER);
CREATE TABLE IF NOT EXISTS chunks (
    version INTEGER REFERENCES files ON DELETE CASCADE, start INTEGER, data BLOB,
    PRIMARY KEY (version, start));
CREATE TABLE IF NOT EXISTS uploads (
    version INTEGER PRIMARY KEY REFERENCES files ON DELETE CASCADE, target TEXT);
"""
ERRORS: dict[int, type[errors.Error]] = {
    sqlite3.SQLITE_BUSY: errors.Unavailable,
    sqlite3.SQLITE_CANTOPEN: errors.Unavailable,  # Not absence: descriptors may have run out.
    sqlite3.SQLITE_CORRUPT: errors.DataLoss,
    sqlite3.SQLITE_FULL: errors.ResourceExhausted,
    sqlite3.SQLITE_NOTADB: errors.DataLoss,
    sqlite3.SQLITE_READONLY: errors.PermissionDenied,
}


class SQLiteFileSystem(MultipartStore):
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
        with self.transaction(options.durable) as db:
            version = _begin(db)
            _add(db, version, 0, data)
            _publish(db, version, key, len(data), options.mode)

    def delete(self, key: str) -> None:
        with self.transaction() as db:
            db.execute("DELETE FROM files WHERE key = ?", [key])

    def start_upload(self, key: str, options: WriteOptions) -> Upload:
        with self.transaction() as db:
            version = _begin(db)
            db.execute("INSERT INTO uploads VALUES (?, ?)", (version, key))
        return SQLiteUpload(self, version, key, options)

    def part_size(self, number: int, size_hint: int | None) -> int:
        return PART  # A table takes any number of parts, so they need not grow.

    def sweep(self, path: str, min_age: float, dry_run: bool) -> list[Entry]:
        query = "SELECT version, target FROM uploads JOIN files USING (version) WHERE mtime_ns <= ?"
        found = []
        with self.transaction() as db:
            for version, key in db.execute(query, [time.time_ns() - min_age * 1e9]).fetchall():
                if posixpath.dirname(f"/{key}") == path and (dry_run or _discard(db, version)):
                    found.append(Entry(f"upload-{version}", is_dir=False))
        return found

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Make changes that take effect together or not at all."""
        with self._alone(), self._db:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            yield self._db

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


@dataclass
class SQLiteUpload(Upload):
    """A file whose row has no key yet, so that nobody sees it."""

    store: SQLiteFileSystem
    version: int
    key: str
    options: WriteOptions

    def put_part(self, number: int, data: memoryview) -> int:
        with self.store.transaction() as db:
            _add(db, self.version, number * PART, data)
        return len(data)

    def finish(self, parts: list[int]) -> None:
        with self.store.transaction(self.options.durable) as db:
            if not db.execute("DELETE FROM uploads WHERE version = ?", [self.version]).rowcount:
                raise errors.NotFound("no such upload")
            _publish(db, self.version, self.key, sum(parts), self.options.mode)

    def abort(self) -> None:
        with self.store.transaction() as db:
            if not _discard(db, self.version):
                raise errors.NotFound("no such upload")


def _begin(db: sqlite3.Connection) -> int:
    query = "INSERT INTO files (mtime_ns) VALUES (?) RETURNING version"
    ((version,),) = db.execute(query, [time.time_ns()])
    return int(version)


def _add(db: sqlite3.Connection, version: int, start: int, data: memoryview) -> None:
    touch = "UPDATE files SET mtime_ns = ? WHERE version = ?"
    if not db.execute(touch, (time.time_ns(), version)).rowcount:
        raise errors.NotFound("no such upload")
    chunks = ((version, start + at, data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))
    db.executemany("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?)", chunks)


def _publish(db: sqlite3.Connection, version: int, key: str, size: int, mode: WriteMode) -> None:
    if mode is WriteMode.REPLACE:
        db.execute("DELETE FROM files WHERE key = ?", [key])
    try:
        db.execute("UPDATE files SET key = ?, size = ? WHERE version = ?", (key, size, version))
    except sqlite3.IntegrityError as error:
        raise errors.AlreadyExists("the file exists") from error


def _discard(db: sqlite3.Connection, version: int) -> bool:
    return db.execute("DELETE FROM files WHERE version = ? AND key IS NULL", [version]).rowcount > 0


@modfs.hookimpl
def modfs_filesystems() -> Mapping[str, type[FileSystem]]:
    return {"sqlite": SQLiteFileSystem}
