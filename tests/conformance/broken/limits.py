"""Defects that show only past some size, length or count."""

import gzip
import hashlib
import io
import os
import zlib

from modfs.abi import WriteMode
from tests.conformance.broken.sound import ConditionalFlat, Disk, Flat, Reader, Writer

MIB = 1 << 20


class CapsOneRead(Disk):
    class Reader(Reader):
        def read_into(self, offset, buffer):
            return super().read_into(offset, buffer[: 64 * MIB])


class CapsOneWrite(Disk):
    """Ignores the count that the system call returns."""

    class Writer(Writer):
        def write(self, data):
            super().write(data[: 64 * MIB])


class SortsPartsAsText(Flat):
    """Part 10 comes before part 2."""

    def put(self, key, data, options):
        parts = {str(at // (8 * MIB)): data[at:][: 8 * MIB] for at in range(0, len(data), 8 * MIB)}
        super().put(key, b"".join(parts[name] for name in sorted(parts)), options)


class SpillsIntoPlace(Flat):
    """Publishes what it has whenever its buffer is full."""

    def open_write(self, path, options):
        writer = super().open_write(path, options)
        writer.options = options._replace(mode=WriteMode.REPLACE)
        return writer

    class Writer(Writer):
        def write(self, data):
            super().write(data)
            if self.tell() > 32 * MIB:
                self.fs.put(self.path[1:], self.file._data, self.options)


class LosesFullChunk(Flat):
    """Sends a chunk when the next begins, and at the end only one that is partly filled."""

    def put(self, key, data, options):
        super().put(key, data[:0] if len(data) == 4 * MIB else data, options)


class SkipsByteAtChunk(Flat):
    """A range that starts on a chunk, and crosses the next, is off by one."""

    def read_bytes(self, path, offset, length):
        is_odd = offset % MIB == MIB - 1 and length and length > MIB
        return super().read_bytes(path, offset + bool(is_odd), length)


class PreallocatesLargeFiles(Disk):
    """Reserves what a large hint announces, and never cuts the file back."""

    def open_write(self, path, options):
        writer = super().open_write(path, options)
        if (options.size_hint or 0) > 16 * MIB:
            os.ftruncate(writer.file._fd, options.size_hint)
        return writer


class NamesPartsByPath(Flat):
    """Past its first part, every upload to one name goes to the same place."""

    class Writer(Writer):
        def write(self, data):
            if self.tell() < 8 * MIB:
                super().write(data)
            else:
                vars(self.fs).setdefault("parts", {})[self.path] = bytes(data)

        def commit(self):
            super().write(vars(self.fs).get("parts", {}).get(self.path, b""))
            super().commit()


class KeepsTenThousandParts(Flat):
    class Writer(Writer):
        parts = 0

        def write(self, data):
            self.parts += 1
            if self.parts <= 10_000:
                super().write(data)


class DropsFinalHole(Flat):
    """Seeks over zeros, and never sets the length."""

    def put(self, key, data, options):
        super().put(key, data[:-MIB] if bytes(data[-MIB:]) == bytes(MIB) else data, options)


class UnpacksArchives(Flat):
    def read_bytes(self, path, offset, length):
        data = super().read_bytes(path, offset, length)
        return gzip.decompress(data) if path.endswith(".gz") else data


class LargeReadsSharePosition(Flat):
    class Reader(Reader):
        def __init__(self, fs, path, file):
            super().__init__(fs, path, file)
            self.stream = io.BytesIO(fs.read_bytes(path, 0, None))

        def read_into(self, offset, buffer):
            if len(buffer) < 4 * MIB:
                return super().read_into(offset, buffer)
            self.stream.seek(offset)
            return self.stream.readinto(buffer)


class PinsOnlySmallFiles(Flat):
    def read_range(self, key, stat, offset, buffer):
        return super().read_range(
            key, self.head(key) if stat.size > 16 * MIB else stat, offset, buffer
        )


class PartsDropConditions(ConditionalFlat):
    abi_revision = 2

    def put(self, key, data, options):
        if len(data) > 16 * MIB:
            options = options._replace(mode=WriteMode.REPLACE, if_version=None)
        super().put(key, data, options)


class LargeAppendJumpsQueue(Flat):
    """A large write goes around the buffer, ahead of what waits there."""

    class Appender(Writer):
        def write(self, data):
            if len(data) < 8 * MIB:
                return super().write(data)
            with super(Flat, self.fs).open_append(self.path).file as direct:
                direct.write(data)
            return None


class JoinsThirtyTwoParts(Flat):
    class Appender(Writer):
        parts = 0

        def write(self, data):
            self.parts += 1
            if self.parts != 33:
                super().write(data)


class CopiesOneRound(Flat):
    """Takes the first reply of a server-side copy for the last."""

    def copy_from(self, source, source_path, path, options, progress):
        data = source.read_bytes(source_path, 0, 32 * MIB)
        self.put(path[1:], memoryview(data), options)
        progress(len(data))


class DurableWritesShareBuffer(Disk):
    """Large durable files pass through one buffer, as a checkpoint's shards do at once."""

    def open_write(self, path, options):
        writer = super().open_write(path, options)
        writer.is_durable = options.durable
        return writer

    class Writer(Writer):
        last = None

        def write(self, data):
            if self.is_durable and self.tell() > 16 * MIB:
                shared = type(self)
                data, shared.last = (shared.last or data), bytes(data)
            super().write(data)


class WrapsOffsets(Disk):
    class Reader(Reader):
        def read_into(self, offset, buffer):
            return super().read_into(offset % (1 << 32), buffer)


class ReadsWithOneSystemCall(Disk):
    class Reader(Reader):
        def read_into(self, offset, buffer):
            return super().read_into(offset, buffer[:0x7FFFF000])


class ListsTenThousand(Flat):
    def pages(self, prefix):
        return list(super().pages(prefix))[:10]


class DropsFullLastPage(Flat):
    page_size = 500

    def pages(self, prefix):
        pages = list(super().pages(prefix))
        return pages[:-1] if pages and len(pages[-1]) == self.page_size else pages


class MangledPageToken(Flat):
    """The token is the last key, and its plus signs come back as spaces."""

    def pages(self, prefix):
        entries = [entry for page in super().pages(prefix) for entry in page]
        yield entries[:1000]
        if len(entries) > 1000:
            token = entries[999].name.replace("+", " ")
            yield [entry for entry in entries if entry.name > token]


class CutsLongKeys(Flat):
    def normalize(self, path):
        return super().normalize(path)[:1024]


class HashesLongNames(Flat):
    """Keeps them apart, and lists them under their hashes."""

    def normalize(self, path):
        return "/".join(
            hashlib.sha256(name.encode()).hexdigest() if len(name) > 255 else name
            for name in super().normalize(path).split("/")
        )


class KeysByChecksum(Flat):
    def __init__(self, *args):
        super().__init__(*args)
        self.known = {}

    def normalize(self, path):
        path = super().normalize(path)
        return self.known.setdefault(zlib.crc32(path.encode(errors="replace")), path)


class OverwritesSideFile(Flat):
    """Keeps a lock beside each file that it writes."""

    def put(self, key, data, options):
        super().put(key, data, options)
        if key.endswith(".lock"):
            self._objects.pop(key)


class StopsAtPageWithoutFiles(Flat):
    def list_dir(self, path):
        entries = sorted(super().list_dir(path))
        for start in range(0, len(entries), self.page_size):
            yield from (page := entries[start : start + self.page_size])
            if all(entry.is_dir for entry in page):
                return


class FetchesPiecesUnpinned(Flat):
    def read_bytes(self, path, offset, length):
        fetch, step = super().read_bytes, 16 * MIB
        if length is not None:
            return fetch(path, offset, length)
        starts = range(offset, self.stat(path).size, step)
        return b"".join([fetch(path, start, step) for start in starts])
