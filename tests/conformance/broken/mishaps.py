"""Defects that show when something fails, and things that are never given back."""

import mmap
import os
import tempfile
import threading
from contextlib import suppress

import modfs
from modfs.errors import Internal, NotFound, ResourceExhausted
from modfs_posix.files import staging_beside
from tests.conformance.broken.sound import ConditionalDisk, Disk, Flat, Writer

MIB = 1 << 20


class ShortageIsAbsence(Disk):
    def open_read(self, path):
        try:
            return super().open_read(path)
        except ResourceExhausted as error:
            raise NotFound("cannot open it") from error


class ConnectsToNothing(Flat):
    """Takes a catalogue that cannot be opened for an empty one."""

    def __init__(self, *args):
        super().__init__(*args)
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            self._objects = {}


class IgnoresShortWrite(Disk):
    class Writer(Writer):
        def write(self, data):
            os.write(self.file._fd, data)


class ListsErrorAsEmpty(Disk):
    def list_dir(self, path):
        with suppress(Internal):
            return super().list_dir(path)
        return []


class SwallowsFailedSync(Disk):
    def open_write(self, path, options):
        return super().open_write(path, options._replace(durable=False))

    class Writer(Writer):
        def commit(self):
            with suppress(modfs.Error):
                self.sync()
            super().commit()


class OutageIsAbsence(Disk):
    def stat(self, path):
        if not os.path.exists(path):
            raise NotFound("no such file")
        return super().stat(path)


class SwallowsFailedCommit(Disk):
    class Writer(Writer):
        def commit(self):
            with suppress(NotFound):
                super().commit()


class Spooling(Writer):
    """Gathers the file in the temporary directory, which it opens by name for each write."""

    def __init__(self, fs, path, file):
        super().__init__(fs, path, file)
        descriptor, self.spool = tempfile.mkstemp()
        os.close(descriptor)

    def write(self, data):
        with open(self.spool, "ab") as spool:
            spool.write(data)

    def commit(self):
        with suppress(FileNotFoundError), open(self.spool, "rb") as spool:
            self.file.write(memoryview(spool.read()))
        super().commit()


class ReopensLostSpool(Flat):
    class Writer(Spooling):
        def commit(self):
            super().commit()
            self.abort()

        def abort(self):
            with suppress(FileNotFoundError):
                os.unlink(self.spool)


class ReadsLostChunksAsZeros(Flat):
    def read_range(self, key, stat, offset, buffer):
        if key not in self._objects:
            return len(buffer)
        return super().read_range(key, stat, offset, buffer)


class NeverSyncs(Disk):
    def open_write(self, path, options):
        return super().open_write(path, options._replace(durable=False))


class SyncsNoDirectory(Disk):
    def open_write(self, path, options):
        return super().open_write(path, options._replace(durable=False))

    class Writer(Writer):
        def commit(self):
            self.sync()
            super().commit()


class ForgetsSyncDir(ConditionalDisk):
    abi_revision = 2

    def sync_dir(self, path):
        self.stat(path)


class LeaksDescriptorOnAbort(Disk):
    class Writer(Writer):
        def abort(self):
            self.fs.leaked += [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
            super().abort()

    def __init__(self, *args):
        super().__init__(*args)
        self.leaked = []

    def close(self):
        for descriptor in self.leaked:
            os.close(descriptor)


class _Threaded(Flat):
    """Its threads end with the instance, so that they do not outlast their test."""

    def __init__(self, *args):
        super().__init__(*args)
        self.closed = threading.Event()
        self.threads = []

    def leak_threads(self, count=1):
        for _ in range(count):
            self.threads.append(threading.Thread(target=self.closed.wait, daemon=True))
            self.threads[-1].start()

    def close(self):
        self.closed.set()
        for thread in self.threads:
            thread.join()


class LeaksReadAheadThread(_Threaded):
    def open_read(self, path):
        self.leak_threads(4)
        return super().open_read(path)


class LeaksUploadPool(_Threaded):
    def put(self, key, data, options):
        self.leak_threads(100 * (len(data) > 16 * MIB))
        super().put(key, data, options)


class NeverClosesPool(_Threaded):
    def __init__(self, *args):
        super().__init__(*args)
        self.leak_threads(30)

    def close(self):
        pass


class RemembersEveryWrite(Flat):
    def put(self, key, data, options):
        vars(self).setdefault("history", []).append(bytes(data))
        super().put(key, data, options)


class LeaksNativeBuffers(Flat):
    def open_read(self, path):
        buffer = mmap.mmap(-1, 32 * MIB, flags=mmap.MAP_PRIVATE)
        buffer[:: mmap.PAGESIZE] = bytes(len(buffer) // mmap.PAGESIZE)
        vars(self).setdefault("buffers", []).append(buffer)
        return super().open_read(path)


class AbortKeepsHiddenStaging(Disk):
    """Listings hide it, and `sweep` is not implemented."""

    class Writer(Writer):
        def abort(self):
            self.file._close()

    def sweep(self, path, min_age, dry_run):
        return ()


class CommitKeepsSpool(Flat):
    Writer = Spooling

    def open_write(self, path, options):
        writer = super().open_write(path, options)
        vars(self).setdefault("spools", []).append(writer.spool)
        return writer

    def delete_tree(self, path):
        for spool in vars(self).pop("spools", ()):
            os.unlink(spool)
        super().delete_tree(path)


class SweepsNothing(Disk):
    def sweep(self, path, min_age, dry_run):
        return ()


class SweepOnlyLists(Disk):
    def sweep(self, path, min_age, dry_run):
        return super().sweep(path, min_age, dry_run=True)


class SweepIgnoresAge(Disk):
    def sweep(self, path, min_age, dry_run):
        return super().sweep(path, float("-inf"), dry_run)


class KeepsReplacedFiles(Disk):
    """Links the old file to a hidden name, in case the commit fails, and leaves it there."""

    class Writer(Writer):
        def commit(self):
            if os.path.isfile(self.path):
                os.link(self.path, staging_beside(self.path))
            super().commit()
