"""Writers that publish only on success, over files that publish whenever they like."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from posixpath import dirname
from typing import Any

from modfs.abi import WritableFile, WriteMode, WriteOptions
from modfs.errors import (
    Changed,
    Error,
    FailedPrecondition,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
)
from modfs.native import ffi
from modfs_c.host import call
from modfs_c.store import Store, child, parents

_SPOOL_MEMORY = 8 << 20
# A plugin may start on the disk or the network between calls, and Ctrl-C is heard between them.
_APPEND_SIZE = 8 << 20


def staging_beside(path: str) -> str:
    """Return an unused path of the form that `modfs_posix.is_staging` knows."""
    return child(dirname(path), f".modfs-{os.urandom(8).hex()}.tmp")


def discard(store: Store, staging: str) -> None:
    with suppress(NotFound, NotADirectory), store.expecting_file(staging):
        store.call(store.ops.delete_file, staging)


def sync_path(store: Store, path: str) -> None:
    if store.extension.sync_path:
        store.call(store.extension.sync_path, path)


def sync_way_to(store: Store, path: str) -> None:
    """Make a name durable, and the names that lead to it, as far as they may be read."""
    sync_path(store, dirname(path))
    for directory in parents(dirname(path)):
        with suppress(PermissionDenied):
            sync_path(store, directory)


class _File:
    """A `TF_WritableFile`. It never gets two calls at once, or any but cleanup after its end."""

    def __init__(self, store: Store) -> None:
        self.ops = store.tables.writer
        self.handle = store.handle_for(self.ops)
        self.position = 0
        self._has_ended = False
        self._lock = threading.RLock()

    def call(self, slot: Any, *args: Any) -> None:
        with self._lock:
            if self._has_ended:
                raise FailedPrecondition("the file is closed")
            if slot:
                call(slot, self.handle.pointer, *args)

    def write(self, data: memoryview | bytes) -> None:
        with ffi.from_buffer(data) as start:
            for done in range(0, len(data), _APPEND_SIZE):
                self.call(self.ops.append, start + done, min(len(data) - done, _APPEND_SIZE))
        self.position += len(data)

    def commit(self, slot: Any) -> None:
        """End the file if this call succeeds."""
        with self._lock:
            self.call(slot)
            self._has_ended = True
            self.handle.close()

    def end(self, slot: Any) -> None:
        """End the file with this call, however that goes, unless it has ended or never opened."""
        with self._lock:
            is_due, self._has_ended = self.handle.is_open and not self._has_ended, True
            try:
                if is_due and slot:
                    call(slot, self.handle.pointer)
            finally:
                self.handle.close()


class _StreamingWriter(WritableFile):
    def __init__(self, store: Store, path: str, options: WriteOptions) -> None:
        self._store, self._path, self._options = store, path, options
        self._staging = staging_beside(path)
        self._file = _File(store)
        try:
            self._open()
        except Error:
            raise
        except BaseException:
            self.abort()
            raise

    def _open(self) -> None:
        raise NotImplementedError

    def write(self, data: memoryview) -> None:
        self._file.write(data)

    def tell(self) -> int:
        return self._file.position


class CommittedWriter(_StreamingWriter):
    """For a plugin whose extension has begin, commit and abort."""

    def _open(self) -> None:
        store, options = self._store, self._options
        staging = ffi.new("char[]", store.name(self._staging))
        version = ffi.NULL if options.if_version is None else version_text(options.if_version)
        fields = options.mode is WriteMode.CREATE, options.durable, version, staging
        with self._missing_as_changed():
            given = ffi.new("modfs_write_options*", fields)
            store.open(self._file.handle, store.extension.begin, self._path, given)

    def commit(self) -> None:
        with self._missing_as_changed(), self._store.expecting_file(self._path):
            self._file.commit(self._store.extension.commit)
        if self._options.durable:
            sync_way_to(self._store, self._path)

    def abort(self) -> None:
        self._file.end(self._store.extension.abort)

    @contextmanager
    def _missing_as_changed(self) -> Iterator[None]:
        try:
            yield
        except NotFound as error:
            if self._options.if_version is None:
                raise
            raise Changed("the file was deleted after its version was read") from error


def version_text(version: object) -> Any:
    """Return a version for C. One that this store never gave becomes one that no file has."""
    return ffi.new("char[]", version if isinstance(version, bytes) else b"?" * 128)


class StagedWriter(_StreamingWriter):
    """Writes under a hidden name, and renames. It is as atomic as the plugin's `rename_file`."""

    def _open(self) -> None:
        self._store.open(self._file.handle, self._store.ops.new_writable_file, self._staging)

    def commit(self) -> None:
        store, file = self._store, self._file
        file.call(file.ops.sync if self._options.durable else None)
        file.end(file.ops.close)
        with store.expecting_file(self._path):
            store.call(store.ops.rename_file, self._staging, store.name(self._path))
        if self._options.durable:
            sync_way_to(store, self._path)

    def abort(self) -> None:
        try:
            with suppress(Error):
                self._file.end(self._file.ops.close)
        finally:
            discard(self._store, self._staging)


class SpooledWriter(WritableFile):
    """Keeps the bytes on this machine until they are to be published, for want of a rename."""

    def __init__(self, store: Store, path: str, durable: bool) -> None:
        self._store, self._path, self._durable = store, path, durable
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY)  # noqa: SIM115
        self._position = 0

    def write(self, data: memoryview) -> None:
        with _spooling():
            if self._spool.tell() + len(data) > _SPOOL_MEMORY:
                self._spool.rollover()  # Or it would copy all of `data` into memory first.
            self._spool.write(data)
            self._spool.flush()  # Or a forked child would write the buffer again as it exits.
        self._position += len(data)

    def tell(self) -> int:
        return self._position

    def commit(self) -> None:
        self._publish(self._store.ops.new_writable_file, self._durable)
        self.abort()

    def abort(self) -> None:
        with suppress(OSError):
            self._spool.close()

    def _publish(self, opener: Any, durable: bool) -> None:
        """Open, write and close, since some plugins publish nothing before they close."""
        file = _File(self._store)
        try:
            self._store.open(file.handle, opener, self._path)
            with _spooling():
                self._spool.seek(0)
                while part := self._spool.read(_APPEND_SIZE):
                    file.write(part)
                self._spool.seek(0)
                self._spool.truncate()
            file.call(file.ops.sync if durable else None)
            file.end(file.ops.close)
        finally:
            file.end(None)
        if durable:
            sync_way_to(self._store, self._path)


class Appender(SpooledWriter):
    """Holds bytes back until `flush`, so that an abort can still discard them."""

    def __init__(self, store: Store, path: str, is_flat: bool) -> None:
        super().__init__(store, path, durable=False)
        self._published = None
        try:
            old = store.stat(path)
        except NotFound:
            if not is_flat:
                store.stat(dirname(path))
            return
        if not old.is_dir:
            self._published = self._position = old.size
        elif not is_flat:
            raise IsADirectory("is a directory")

    def flush(self) -> None:
        if self._published != self._position:
            self._append(durable=False)

    def sync(self) -> None:
        self._append(durable=True)

    def commit(self) -> None:
        self.flush()
        self.abort()

    def _append(self, durable: bool) -> None:
        self._publish(self._store.ops.new_appendable_file, durable)
        self._published = self._position


@contextmanager
def _spooling() -> Iterator[None]:
    """Report trouble with the temporary file, which must never pass for a missing file."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise ResourceExhausted(f"a temporary file failed: {error}") from error
