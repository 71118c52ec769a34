"""Stores in a dictionary, which count their calls and fail where a test says."""

import itertools
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import contextmanager

from modfs.abi import Capability, Checksum, Entry, FileStat, WriteMode
from modfs.errors import AlreadyExists, Changed, NotFound
from modfs.object_store import FileRange, MultipartStore, ObjectStore, StoreOptions, Upload, crc32c

MIB = 1 << 20
QUICK = StoreOptions(retry_delay=0.001, retry_deadline=0.3, concurrency=4)


class FiveCalls(ObjectStore):
    abi_version = 1
    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.EXCLUSIVE_CREATE
        | Capability.PINNED_READ
        | Capability.IMPLICIT_DIRECTORIES
    )

    def __init__(self, scheme="kit", authority="test", options=QUICK):
        super().__init__(scheme, authority, options)
        self.objects, self.calls = {}, Counter()
        self.before, self.after = defaultdict(deque), defaultdict(deque)
        """By call: errors to raise, or functions to run, ahead of its effect or behind it."""
        self._versions, self._lock = itertools.count(1), threading.RLock()

    @contextmanager
    def call(self, name):
        with self._lock:
            self.calls[name] += 1
        self._play(self.before[name])
        yield
        self._play(self.after[name])

    def _play(self, script):
        with self._lock:
            step = script.popleft() if script else None
        if isinstance(step, BaseException):
            raise step
        if step:
            step()

    def store(self, key, data, options=None):
        with self._lock:
            if options and options.mode is WriteMode.CREATE and key in self.objects:
                raise AlreadyExists("the file exists")
            version = self.objects[key][1].version if key in self.objects else "none"
            if options and options.if_version not in (None, version):
                raise Changed("the file has changed")
            checksum = Checksum("crc32c", f"{crc32c.extend(0, data):08x}")
            stat = FileStat(len(data), time.time_ns(), False, next(self._versions), None, checksum)
            self.objects[key] = data, stat, options and options.write_id

    def find(self, key):
        if key not in self.objects:
            raise NotFound("no such file")
        return self.objects[key]

    def head(self, key):
        with self.call("head"):
            return self.find(key)[1]

    def list_objects(self, prefix, shallow):
        for key, (_, stat, _) in list(self.objects.items()):
            if key.startswith(prefix):
                with self.call("list"):
                    pass
                yield Entry(key, False, stat=stat)

    def read_range(self, key, stat, offset, buffer):
        with self.call("read"):
            data, now, _ = self.objects.get(key, (b"", None, None))
            if now != stat:
                raise Changed("the file was replaced")
            buffer[:] = memoryview(data)[offset : offset + len(buffer)]
            return len(buffer)

    def put(self, key, data, options):
        with self.call("put"):
            self.store(key, bytes(data), options)

    def delete(self, key):
        with self.call("delete"):
            self.find(key)
            del self.objects[key]


class NineCalls(FiveCalls, MultipartStore):
    in_order = False

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.uploads = set()

    def part_size(self, number, size_hint):
        return 1000

    def start_upload(self, key, options):
        with self.call("start"):
            upload = Parts(self, key, options)
            self.uploads.add(upload)
            return upload


class WithIds(NineCalls):
    def write_id_of(self, key):
        with self.call("id"):
            return self.find(key)[2]


class Parts(Upload):
    def __init__(self, store, key, options):
        self.store, self.key, self.options, self.parts = store, key, options, {}
        self.in_order = store.in_order

    def put_part(self, number, data):
        with self.store.call("part"):
            self._expect_open()
            self.parts[number] = b"".join(map(bytes, data if type(data) is FileRange else [data]))
            return number

    def finish(self, parts):
        with self.store.call("finish"):
            self._expect_open()
            self.store.store(self.key, b"".join(self.parts[n] for n in parts), self.options)
            self.store.uploads.remove(self)

    def abort(self):
        with self.store.call("abort"):
            self._expect_open()
            self.store.uploads.remove(self)

    def _expect_open(self):
        if self not in self.store.uploads:
            raise NotFound("no such upload")


def lost():
    return ConnectionResetError("the reply was lost")
