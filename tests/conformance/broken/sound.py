"""Correct plugins, with the seams at which the broken ones go wrong."""

import os
import re

from modfs.abi import Capability, RandomAccessFile, WritableFile
from modfs.errors import InvalidArgument, Unavailable
from modfs.object_store.publishing import is_conditional
from modfs_memory import MemoryFileSystem
from modfs_posix import PosixFileSystem


class Reader(RandomAccessFile):
    """Passes every call on to a correct reader."""

    def __init__(self, fs, path, file):
        self.fs, self.path, self.file, self.stat = fs, path, file, file.stat

    def read_into(self, offset, buffer):
        return self.file.read_into(offset, buffer)

    def close(self):
        self.file.close()


class Writer(WritableFile):
    """Passes every call on to a correct writer."""

    def __init__(self, fs, path, file):
        self.fs, self.path, self.file = fs, path, file

    def write(self, data):
        self.file.write(data)

    def tell(self):
        return self.file.tell()

    def flush(self):
        self.file.flush()

    def sync(self):
        self.file.sync()

    def commit(self):
        self.file.commit()

    def abort(self):
        self.file.abort()


class Seams:
    """Opens files through classes that a subclass can replace."""

    Reader = Reader
    Writer = Writer
    Appender = Writer

    def open_read(self, path):
        return self.Reader(self, path, super().open_read(path))

    def open_write(self, path, options):
        return self.Writer(self, path, super().open_write(path, options))

    def open_append(self, path):
        return self.Appender(self, path, super().open_append(path))


class Disk(Seams, PosixFileSystem):
    """Real directories, shared between processes."""


class Flat(Seams, MemoryFileSystem):
    """An object store whose listings come in pages."""

    page_size = 1000

    def pages(self, prefix):
        entries = sorted(super().list_objects(prefix, shallow=False))
        for start in range(0, len(entries), self.page_size):
            yield entries[start : start + self.page_size]

    def list_objects(self, prefix, shallow):
        for page in self.pages(prefix):
            yield from page


class ConditionalDisk(Disk):
    abi_revision = 2


class ConditionalFlat(Flat):
    abi_revision = 2


class ReadOnly(Disk):
    capabilities = Capability.MEMORY_MAP | Capability.CROSS_PROCESS | Capability.FORK_SAFE


class InPlace(Writer):
    """Commits by writing over the old file, as stores without a rename do."""

    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC

    def __init__(self, fs, path, file):
        super().__init__(fs, path, file)
        self.data = bytearray()

    def write(self, data):
        super().write(data)
        self.data += data

    def commit(self):
        self.file.abort()
        with open(os.open(self.path, self.flags, 0o666), "wb", buffering=0) as file:
            for start in range(0, len(self.data), 4096):
                file.write(self.data[start : start + 4096])


class Modest(Disk):
    """Overwrites in place, and so declares little."""

    capabilities = Capability.WRITE | Capability.CROSS_PROCESS | Capability.FORK_SAFE
    Writer = InPlace


class Hiding(Flat):
    """As MinIO, whose listings do not go on below an object."""

    capabilities = Flat.capabilities | Capability.FILES_HIDE_DIRECTORIES

    def list_objects(self, prefix, shallow):
        for entry in super().list_objects(prefix, shallow):
            key = entry.name
            above = [key[:end] for end in range(len(prefix) - 1, len(key) - 1) if key[end] == "/"]
            if not any(name in self._objects for name in above):
                yield entry


class Lasting(Flat):
    """As a bucket with a hierarchical namespace, where a write makes folders."""

    capabilities = Flat.capabilities | Capability.LASTING_DIRECTORIES

    def _set(self, key, data):
        for folder in (key[: end + 1] for end, char in enumerate(key[:-1]) if char == "/"):
            super()._set(folder, b"")
        super()._set(key, data)


class Restricted(Flat):
    capabilities = Flat.capabilities | Capability.RESTRICTED_NAMES
    refused = re.compile(r"[\\\x00-\x1f]|\.(/|$)")

    def normalize(self, path):
        if self.refused.search(path := super().normalize(path)):
            raise InvalidArgument("the store cannot hold this name")
        return path


class Discardable(Writer):
    def __init__(self, fs, path, file):
        super().__init__(fs, path, file)
        self.before = fs._objects.get(path[1:])

    def is_discarded(self):
        return self.tell() > 8 << 20 and self.fs._objects.get(self.path[1:]) is not self.before

    def commit(self):
        if self.is_discarded() and not is_conditional(self.file._options):
            raise Unavailable("the upload was discarded")
        super().commit()


class Discarding(Flat):
    """As Azure, which stages blocks under the name of their file."""

    abi_revision = 2
    capabilities = Flat.capabilities | Capability.COMMITS_DISCARD_UPLOADS
    Writer = Discardable


class ReplacesOnly(Flat):
    """As a server that ignores the condition of a deletion."""

    abi_revision = 2
    capabilities = Flat.capabilities & ~Capability.CONDITIONAL_DELETE

    def delete_version(self, path, version):
        self.delete_file(path)


class Serial(Flat):
    """As a bucket whose user has set `concurrency=1`."""

    is_remote = True
    concurrency = 1
