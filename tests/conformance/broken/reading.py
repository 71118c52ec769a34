"""Defects in reading, mapping and describing files."""

import functools
import mmap
import zlib
from contextlib import closing

from modfs.abi import Checksum, FileSystem
from modfs.errors import NotFound
from tests.conformance.broken.sound import Disk, Flat, Reader, ReadOnly


class TakesShortReadForEnd(Flat):
    """Asks once, of a server whose replies hold 1 MiB at most."""

    read_bytes = FileSystem.read_bytes

    class Reader(Reader):
        def read_into(self, offset, buffer):
            return super().read_into(offset, buffer[: 1 << 20])


class RoundsDirectReads(Flat):
    """Starts a direct read where its page does."""

    abi_revision = 2

    class Reader(Reader):
        def open_direct(self, offset, length):
            return self.fs.Direct(self.fs, self.path, self.fs.open_read(self.path))

    class Direct(Reader):
        def read_into(self, offset, buffer):
            return super().read_into(offset - offset % mmap.PAGESIZE, buffer)


class RangeEndIsInclusive(Flat):
    def read_bytes(self, path, offset, length):
        return super().read_bytes(path, offset, None if length is None else length + 1)


class ZeroLengthMeansAll(Flat):
    def read_bytes(self, path, offset, length):
        return super().read_bytes(path, offset, length or None)


class PadsPastEnd(Flat):
    def read_bytes(self, path, offset, length):
        return super().read_bytes(path, offset, length).ljust(length or 0, b"\0")


class IgnoresSeekBack(Flat):
    """Streams forward only."""

    class Reader(Reader):
        position = 0

        def read_into(self, offset, buffer):
            self.position = max(self.position, offset)
            count = super().read_into(self.position, buffer)
            self.position += count
            return count


class TranslatesNewlines(Flat):
    def put(self, key, data, options):
        super().put(key, bytes(data).replace(b"\r\n", b"\n"), options)


class TearsReads(Flat):
    """Each range comes from whichever version is the latest."""

    def read_range(self, key, stat, offset, buffer):
        data = self.read_bytes(f"/{key}", offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)


class MapsWritable(Flat):
    def open_region(self, path, copy_on_write):
        return super().open_region(path, copy_on_write=True)


class MapsEmptyFiles(Flat):
    def open_region(self, path, copy_on_write):
        data = self.read_bytes(path, 0, None)
        return memoryview(bytearray(data) if copy_on_write else data)


class CopyOnWriteWritesThrough(Disk):
    def open_region(self, path, copy_on_write):
        region = super().open_region(path, copy_on_write)
        if not copy_on_write:
            return region
        with open(path, "r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), 0))


class WrongChecksum(Disk):
    """Calls a CRC-32 a CRC-32C."""

    def stat(self, path):
        stat = super().stat(path)
        if stat.is_dir:
            return stat
        value = zlib.crc32(self.read_bytes(path, 0, None))
        return stat._replace(checksum=Checksum("crc32c", f"{value:08x}"))


class VersionIsSize(Disk):
    def stat(self, path):
        stat = super().stat(path)
        return stat._replace(version=stat.size)


class IdentityIsContent(Disk):
    """Takes an ETag for the identity, so that two equal files are one."""

    def stat(self, path):
        stat = super().stat(path)
        return stat if stat.is_dir else stat._replace(identity=self.read_bytes(path, 0, None))


class MtimeInSeconds(Disk):
    def stat(self, path):
        stat = super().stat(path)
        return stat._replace(mtime_ns=stat.mtime_ns // 10**9)


class RemembersAbsence(Disk):
    """Forgets a missing name when it writes it, but cannot know that another process has."""

    def __init__(self, *args):
        super().__init__(*args)
        self.missing = set()

    def stat(self, path):
        if path in self.missing:
            raise NotFound("no such file")
        try:
            return super().stat(path)
        except NotFound:
            self.missing.add(path)
            raise

    def open_write(self, path, options):
        self.missing.clear()
        return super().open_write(path, options)


class KeepsOwnStatCache(Flat):
    def __init__(self, *args):
        super().__init__(*args)
        self.stat = functools.cache(self.stat)


class StrayKeyError(Flat):
    def read_bytes(self, path, offset, length):
        return self._objects[path[1:]][0][offset:][:length]


class DirectoryReadsAsEmpty(Disk):
    def read_bytes(self, path, offset, length):
        return b"" if self.stat(path).is_dir else super().read_bytes(path, offset, length)


class ReportsPackedSize(ReadOnly):
    """An archive whose `stat` gives the size before decompression."""

    def stat(self, path):
        stat = super().stat(path)
        if stat.is_dir:
            return stat
        return stat._replace(size=len(zlib.compress(self.read_bytes(path, 0, None))))


class IgnoresOffset(ReadOnly):
    """A web server that answers a range with the whole file."""

    def read_bytes(self, path, offset, length):
        return super().read_bytes(path, 0, length)


class StaleAfterRename(Flat):
    """Caches content, and invalidates it on every change but a rename onto the file."""

    def __init__(self, *args):
        super().__init__(*args)
        self.contents = {}

    def read_bytes(self, path, offset, length):
        with closing(self.open_read(path)):
            if path not in self.contents:
                self.contents[path] = super().read_bytes(path, 0, None)
            return self.contents[path][offset:][:length]

    def put(self, key, data, options):
        super().put(key, data, options)
        self.contents.pop(f"/{key}", None)

    def open_append(self, path):
        self.contents.pop(path, None)
        return super().open_append(path)
