"""Defects that threads and processes reveal, and plugins that hang or crash."""

import io
import os
import signal
import threading

from modfs.abi import Capability
from modfs.errors import Unavailable
from tests.conformance.broken.sound import Disk, Flat, Reader, Writer


class SharesFilePosition(Flat):
    """Seeks, then reads."""

    class Reader(Reader):
        def __init__(self, fs, path, file):
            super().__init__(fs, path, file)
            self.stream = io.BytesIO(fs.read_bytes(path, 0, None))

        def read_into(self, offset, buffer):
            self.stream.seek(offset)
            return self.stream.readinto(buffer)


class BoundToOneThread(Flat):
    """As an SQLite connection is by default."""

    def __init__(self, *args):
        super().__init__(*args)
        self.thread = threading.get_ident()

    def put(self, key, data, options):
        if threading.get_ident() != self.thread:
            raise RuntimeError("the connection belongs to another thread")
        super().put(key, data, options)


class SharesStagingName(Flat):
    """All writers of one file stage in the same place."""

    def __init__(self, *args):
        super().__init__(*args)
        self.staging = {}

    class Writer(Writer):
        def __init__(self, fs, path, file):
            super().__init__(fs, path, file)
            file._data = fs.staging.setdefault(path, bytearray())
            file._data.clear()


class FalselyCrossProcess(Flat):
    capabilities = Flat.capabilities | Capability.CROSS_PROCESS


class FalselyForkSafe(Disk):
    """Its client library has one connection, made on import."""

    owner = os.getpid()

    def __init__(self, *args):
        if os.getpid() != self.owner:
            raise Unavailable("the connection belongs to another process")
        super().__init__(*args)


class KilledWriterLeavesPart(Disk):
    """Writes in place and restores the old content on an abort, which a kill skips."""

    class Writer(Writer):
        def __init__(self, fs, path, file):
            super().__init__(fs, path, file)
            self.old = fs.read_bytes(path, 0, None) if os.path.isfile(path) else None

        def write(self, data):
            super().write(data)
            if self.old is not None:
                with open(self.path, "wb") as file:
                    file.write(data)

        def abort(self):
            super().abort()
            if self.old is not None:
                with open(self.path, "wb") as file:
                    file.write(self.old)


class Hangs(Flat):
    """Takes a lock that it holds already."""

    def rename(self, source_path, path, durable):
        lock = threading.Lock()
        with lock, lock:
            super().rename(source_path, path, durable)


class Crashes(Flat):
    """Takes its process down, as a fault in a native library does."""

    def rename(self, source_path, path, durable):
        os.kill(os.getpid(), signal.SIGKILL)
