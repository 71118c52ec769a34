"""Defects in what one call leaves for a later one: stale answers, lost bytes and spent pools."""

import collections
import os
import shutil
import tempfile
import weakref
import zlib
from contextlib import suppress

from modfs.abi import Checksum, WriteMode
from modfs.errors import NotFound, ResourceExhausted
from tests.conformance.broken.sound import ConditionalFlat, Disk, Flat, Writer


class RenameKeepsOldChecksum(Flat):
    def __init__(self, *args):
        super().__init__(*args)
        self.sums = {}

    def put(self, key, data, options):
        super().put(key, data, options)
        self.sums[key] = Checksum("crc32", f"{zlib.crc32(data):08x}")

    def head(self, key):
        return super().head(key)._replace(checksum=self.sums.get(key))

    def read_range(self, key, stat, offset, buffer):
        return super().read_range(key, super().head(key), offset, buffer)


class ReusesOpenMap(Disk):
    def __init__(self, *args):
        super().__init__(*args)
        self.maps = weakref.WeakValueDictionary()

    def open_region(self, path, copy_on_write):
        return memoryview(self.maps.setdefault(path, super().open_region(path, copy_on_write).obj))


class TrustsSizeOfCachedFile(Disk):
    def __init__(self, *args):
        super().__init__(*args)
        self.cache = {}

    def read_bytes(self, path, offset, length):
        key = path, offset, length, self.stat(path).size
        return self.cache.setdefault(key, super().read_bytes(path, offset, length))

    def open_write(self, path, options):
        self.cache.clear()
        return super().open_write(path, options)


class RenameForgetsCounter(ConditionalFlat):
    abi_revision = 2

    def __init__(self, *args):
        super().__init__(*args)
        self.counters = collections.Counter()

    def _set(self, key, data):
        super()._set(key, data)
        self.counters[key] += 1
        self._objects[key] = data, self._objects[key][1]._replace(version=self.counters[key])

    def rename(self, source_path, path, durable):
        super().rename(source_path, path, durable)
        del self.counters[source_path[1:]]


class AbortDeletesNewLog(Disk):
    """Takes a log that was missing when it opened for its own."""

    class Appender(Writer):
        def abort(self):
            super().abort()
            if self.was_missing:
                with suppress(NotFound):
                    self.fs.delete_file(self.path)

    def open_append(self, path):
        was_missing = not os.path.exists(path)
        file = super().open_append(path)
        file.was_missing = was_missing
        return file


class RenameClearsWholeDestination(Flat):
    def rename(self, source_path, path, durable):
        with suppress(NotFound):
            self.delete_tree(path)
        super().rename(source_path, path, durable)


class RefusalKeepsConnection(Flat):
    connections = 100

    def put(self, key, data, options):
        if not self.connections:
            raise ResourceExhausted("the pool is empty")
        self.connections -= options.mode is WriteMode.CREATE and key in self._objects
        super().put(key, data, options)


class SpoolsUntilAnyExit(Disk):
    """Its finalizer also runs when a forked child exits."""

    class Writer(Writer):
        def __init__(self, *args):
            super().__init__(*args)
            self.spool = tempfile.mkdtemp()
            self.discard = weakref.finalize(self, shutil.rmtree, self.spool, ignore_errors=True)

        def commit(self):
            os.rmdir(self.spool)
            super().commit()


class CommitsAtExit(Disk):
    class Writer(Writer):
        def __init__(self, *args):
            super().__init__(*args)
            self.finish = weakref.finalize(self, self._finish, os.getpid(), self.file)

        @staticmethod
        def _finish(pid, file):
            if pid == os.getpid():
                file.commit()

        def commit(self):
            self.finish.detach()
            super().commit()

        def abort(self):
            self.finish.detach()
            super().abort()
