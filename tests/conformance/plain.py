"""A correct plugin as a stranger might write it, with `pathlib`, `tempfile` and Python's files.

It shares no code with the bundled ones, so it shows whether a check asks for their habits.
"""

import os
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import modfs
from modfs import errors
from modfs.abi import (
    Capability,
    Entry,
    FileStat,
    FileSystem,
    RandomAccessFile,
    WritableFile,
    WriteMode,
)

STAGING = ".plain-staging-"


@contextmanager
def translated():
    try:
        yield
    except modfs.Error:
        raise
    except OSError as error:
        raise errors.from_os_error(error) from error


def describe(status):
    is_dir = status.st_mode & 0o170000 == 0o040000
    return FileStat(
        status.st_size, status.st_mtime_ns, is_dir, None, (status.st_dev, status.st_ino)
    )


def sync(directory):
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Reader(RandomAccessFile):
    def __init__(self, path):
        self.file = Path(path).open("rb", buffering=0)  # noqa: SIM115
        self.stat = describe(os.fstat(self.file.fileno()))

    @translated()
    def read_into(self, offset, buffer):
        done = 0
        while data := os.pread(self.file.fileno(), min(len(buffer) - done, 1 << 20), offset + done):
            buffer[done : done + len(data)] = data
            done += len(data)
        return done

    def close(self):
        self.file.close()


class Writer(WritableFile):
    def __init__(self, path, options):
        self.path, self.options = Path(path), options
        if self.path.is_dir():
            raise errors.IsADirectory("is a directory")
        descriptor, self.staging = tempfile.mkstemp(prefix=STAGING, dir=self.path.parent)
        self.file = os.fdopen(descriptor, "wb")

    @translated()
    def write(self, data):
        self.file.write(data)

    def tell(self):
        return self.file.tell()

    @translated()
    def commit(self):
        self.file.flush()
        if self.options.durable:
            os.fsync(self.file)
        self.file.close()
        if self.options.mode is WriteMode.CREATE:
            os.link(self.staging, self.path)
            os.unlink(self.staging)
        else:
            os.replace(self.staging, self.path)
        if self.options.durable:
            sync(self.path.parent)

    def abort(self):
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            os.unlink(self.staging)


class Plain(FileSystem):
    abi_version = 1
    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.EXCLUSIVE_CREATE
        | Capability.PINNED_READ
        | Capability.CROSS_PROCESS
    )

    @translated()
    def stat(self, path):
        return describe(Path(path).stat())

    @translated()
    def list_dir(self, path):
        names = [name for name in os.listdir(path) if not name.startswith(STAGING)]
        return [Entry(name, os.path.isdir(os.path.join(path, name))) for name in names]

    @translated()
    def open_read(self, path):
        return Reader(path)

    @translated()
    def open_write(self, path, options):
        return Writer(path, options)

    @translated()
    def create_dir(self, path):
        Path(path).mkdir()
        sync(Path(path).parent)

    @translated()
    def delete_file(self, path):
        Path(path).unlink()

    @translated()
    def delete_dir(self, path):
        self.sweep(path, float("-inf"), dry_run=False)
        Path(path).rmdir()

    @translated()
    def sweep(self, path, min_age, dry_run):
        files = [file for file in Path(path).iterdir() if file.name.startswith(STAGING)]
        stale = [file for file in files if time.time() - file.stat().st_mtime >= min_age]
        for file in [] if dry_run else stale:
            file.unlink()
        return [Entry(file.name, is_dir=False) for file in stale]


@modfs.hookimpl
def modfs_filesystems():
    return {"plain": Plain}
