"""Races that are lost only now and then, on a path that few calls take."""

import itertools
import os
import threading
import time
from contextlib import suppress

from modfs.abi import WriteMode
from modfs.errors import AlreadyExists, Changed, NotFound
from tests.conformance.broken.sound import ConditionalFlat, Disk, Flat, Writer

_calls = itertools.count()


def _now_and_then():

    return next(_calls) % 7 == 0


def _gap():
    time.sleep(0.02)


class CreateRacesRarely(Flat):
    def put(self, key, data, options):
        if options.mode is WriteMode.CREATE and _now_and_then():
            if key in self._objects:
                raise AlreadyExists("the file exists")
            _gap()
            options = options._replace(mode=WriteMode.REPLACE)
        super().put(key, data, options)


class CreateRacesRarelyOnDisk(Disk):
    def open_write(self, path, options):
        if options.mode is WriteMode.CREATE and _now_and_then():
            with suppress(NotFound):
                self.stat(path)
                raise AlreadyExists("the file exists")
            _gap()
            options = options._replace(mode=WriteMode.REPLACE)
        return super().open_write(path, options)


class ConditionRacesRarely(ConditionalFlat):
    abi_revision = 2

    def put(self, key, data, options):
        if options.if_version is not None and _now_and_then():
            if self.head(key).version != options.if_version:
                raise Changed("the file changed")
            _gap()
            options = options._replace(if_version=None)
        super().put(key, data, options)


class CompactsByDeleting(Flat):
    def put(self, key, data, options):
        if _now_and_then() and self._objects.pop(key, None):
            _gap()
        super().put(key, data, options)


class ReplacesUnderOwnLock(Disk):
    """Deletes and then renames. Its lock hides that from this process, and from no other."""

    lock = threading.RLock()

    def read_bytes(self, path, offset, length):
        with self.lock:
            return super().read_bytes(path, offset, length)

    class Writer(Writer):
        def commit(self):
            with self.fs.lock:
                with suppress(NotFound):
                    self.fs.delete_file(self.path)
                _gap()
                super().commit()


class KillFallsBetweenSteps(ReplacesUnderOwnLock):
    """The same two steps, as the check for kills finds them."""


class StatsBeforeOpening(Disk):
    def open_read(self, path):
        stat = self.stat(path)
        time.sleep(0.002)
        reader = super().open_read(path)
        reader.stat = stat
        return reader


class ListingStatsVanishedFile(Disk):
    def list_dir(self, path):
        entries = super().list_dir(path)
        time.sleep(0.002)
        return [entry._replace(stat=self.stat(f"{path}/{entry.name}")) for entry in entries]


class ReusesBufferEarly(Flat):
    def put(self, key, data, options):
        self.buffer = data = bytes(data)
        if _now_and_then():
            _gap()
            data = self.buffer
        super().put(key, data, options)


class AppendRacesRarely(Flat):
    class Appender(Writer):
        def commit(self):
            if not _now_and_then():
                return super().commit()
            content = self.file._content() + self.file._pending
            _gap()
            return self.fs._set(self.path[1:], content)


class MakedirsStopsAtRivalsParent(Disk):
    def create_dirs(self, path, durable):
        if not os.path.isdir(path):
            with suppress(AlreadyExists):
                if not os.path.isdir(parent := os.path.dirname(path)):
                    super().create_dirs(os.path.dirname(parent), durable)
                    self.create_dir(parent)
                self.create_dir(path)
