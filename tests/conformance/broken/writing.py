"""Defects in writing, appending, copying and renaming."""

import os
import shutil
import threading
from contextlib import suppress

from modfs.abi import WriteMode, WriteOptions
from modfs.errors import AlreadyExists, NotFound
from tests.conformance.broken.sound import Disk, Flat, InPlace, Modest, Writer

REPLACE = WriteOptions(WriteMode.REPLACE)


class PublishesOnAbort(Flat):
    class Writer(Writer):
        def abort(self):
            self.file.commit()


class PublishesOnFlush(Flat):
    class Writer(Writer):
        def flush(self):
            self.fs.put(self.path[1:], memoryview(self.file._data), REPLACE)


class TruncatesOnOpen(Flat):
    def open_write(self, path, options):
        if options.mode is WriteMode.REPLACE:
            self.put(self.file_key(path), memoryview(b""), options)
        return super().open_write(path, options)


class LittersOnAbort(Disk):
    class Writer(Writer):
        def abort(self):
            os.rename(self.file._staging, f"{self.path}.part")
            self.file.abort()


class LeavesOldTail(Modest):
    class Writer(InPlace):
        flags = os.O_WRONLY | os.O_CREAT


class SkipsEmptyFiles(Flat):
    class Writer(Writer):
        def commit(self):
            if self.tell():
                super().commit()


class KeepsCallersBuffer(Flat):
    class Writer(Writer):
        parts = ()

        def write(self, data):
            self.parts += (data,)

        def tell(self):
            return sum(map(len, self.parts))

        def commit(self):
            self.file.write(b"".join(self.parts))
            super().commit()


class DropsLastChunk(Flat):
    """A large file is uploaded in whole chunks, and the remainder is forgotten."""

    def put(self, key, data, options):
        whole = len(data) - len(data) % (256 << 10)
        super().put(key, data[: whole or None], options)


class TrustsSizeHint(Flat):
    def open_write(self, path, options):
        file = super().open_write(path, options)
        file.size = options.size_hint
        return file

    class Writer(Writer):
        def commit(self):
            self.file.write(bytes(max((self.size or 0) - self.tell(), 0)))
            super().commit()


class TellsLastWrite(Flat):
    class Writer(Writer):
        position = 0

        def write(self, data):
            super().write(data)
            self.position = len(data)

        def tell(self):
            return self.position


class ReplacesInPlace(Disk):
    Writer = InPlace


class DeletesBeforeReplacing(Disk):
    class Writer(Writer):
        def commit(self):
            with suppress(NotFound):
                self.fs.delete_file(self.path)
            super().commit()


class CreateOverwrites(Flat):
    def put(self, key, data, options):
        super().put(key, data, REPLACE)


class CreateRaces(Disk):
    """Looks, then writes."""

    def open_write(self, path, options):
        file = super().open_write(path, REPLACE)
        file.exclusive = options.mode is WriteMode.CREATE
        return file

    class Writer(Writer):
        def commit(self):
            if self.exclusive and os.path.exists(self.path):
                raise AlreadyExists("the file exists")
            super().commit()


class CreateLocksOneProcess(CreateRaces):
    """Looks, then writes, under a lock that other processes know nothing of."""

    class Writer(CreateRaces.Writer):
        lock = threading.Lock()

        def commit(self):
            with self.lock:
                super().commit()


class FlipsBitWhenDurable(Flat):
    """The defect is on a path that only careful callers take."""

    def put(self, key, data, options):
        data = bytearray(data)
        if options.durable and data:
            data[-1] ^= 1
        super().put(key, data, options)


class MakesParents(Disk):
    def open_write(self, path, options):
        self.create_dirs(os.path.dirname(path), durable=False)
        return super().open_write(path, options)


class AppendTellsFromZero(Flat):
    class Appender(Writer):
        def __init__(self, fs, path, file):
            super().__init__(fs, path, file)
            self.start = file.tell()

        def tell(self):
            return super().tell() - self.start


class AppendTruncates(Flat):
    def open_append(self, path):
        return self.open_write(path, REPLACE)


class AppendIgnoresFlush(Flat):
    class Appender(Writer):
        def flush(self):
            pass


class AppendKeepsAborted(Flat):
    class Appender(Writer):
        def abort(self):
            self.file.commit()


class AppendRevivesRemoved(Flat):
    """A removal only hides the content, which the next append to that name builds on."""

    def __init__(self, *args):
        super().__init__(*args)
        self.hidden = {}

    def delete_file(self, path):
        self.hidden[path] = self.read_bytes(path, 0, None)
        super().delete_file(path)

    def open_append(self, path):
        file = super().open_append(path)
        if not file.tell():
            file.write(self.hidden.pop(path, b""))
        return file


class CopyClearsDestination(Flat):
    def copy_from(self, source, source_path, path, options, progress):
        self.put(self.file_key(path), memoryview(b""), options)
        super().copy_from(source, source_path, path, options, progress)


class CopyAssumesOwnScheme(Flat):
    """Copies on the server without asking whose the source is."""

    def copy_from(self, source, source_path, path, options, progress):
        super().copy_from(self, source_path, path, options, progress)


class RenameKeepsSource(Flat):
    def rename(self, source_path, path, durable):
        self.copy_from(self, source_path, path, REPLACE, lambda count: None)


class RenameByPrefix(Flat):
    def rename(self, source_path, path, durable):
        super().rename(source_path, path, durable)
        for entry in list(self.list_objects(source_path[1:], shallow=False)):
            name = f"/{entry.name}"
            super().rename(name, path + name.removeprefix(source_path), durable)


class RenameRefusesToReplace(Disk):
    def rename(self, source_path, path, durable):
        if os.path.isfile(path):
            raise AlreadyExists("the destination exists")
        super().rename(source_path, path, durable)


class RenameTakesTwoSteps(Disk):
    def rename(self, source_path, path, durable):
        self.copy_from(self, source_path, path, REPLACE, lambda count: None)
        self.delete_file(source_path)


class RenameMovesIntoDirectory(Disk):
    def rename(self, source_path, path, durable):
        if os.path.isdir(path):
            shutil.move(source_path, path)
        else:
            super().rename(source_path, path, durable)
