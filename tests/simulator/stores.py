"""`flat://` and `disk://`: the memory and POSIX plugins, with each call put to the scheduler.

The authority names the calling process, so each has a mount and a queue of saves to itself.
"""

import inspect
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import modfs
from modfs.abi import FileSystem, RandomAccessFile, WritableFile
from modfs.errors import NotFound, ResourceExhausted, Unavailable
from modfs_memory import MemoryFileSystem
from modfs_posix import PosixFileSystem
from tests.simulator.schedule import HOSTS, SOURCE, Fault
from tests.simulator.scheduler import ANYWHERE

LOOKING = ANYWHERE | {Fault.ERROR}
READING = LOOKING | {Fault.FLIP}
LISTING = LOOKING | {Fault.TORN_LISTING}
CHANGING = LOOKING | {Fault.LOST_REPLY}
REPEATABLE = CHANGING | {Fault.REPEAT}

_HOUSEKEEPING = frozenset({"create_dir", "create_dirs", "sweep", "sync_dir"})
"""These change no file that anybody can load."""


class Stores:
    """What the mounts of one simulation share."""

    active = None

    def __init__(self, scheduler, schedule, root):
        self.scheduler = scheduler
        self.native_copies = schedule.native_copies
        self.listing_order = schedule.seed
        self.after_change = lambda call, paths: None
        self.plugins = {
            "flat": MemoryFileSystem("memory", "simulator", MemoryFileSystem.Options()),
            "disk": PosixFileSystem("file", "", PosixFileSystem.Options()),
        }
        self.roots = {"flat": "", "disk": root}

    @contextmanager
    def mounted(self):
        """Serve both schemes, and empty the flat store afterwards."""
        Stores.active = self
        try:
            yield
        finally:
            self.plugins["flat"].delete_tree("/")

    def rank(self, name):
        """Return where a name comes in a listing."""
        return zlib.crc32(name.encode()) * (2 * self.listing_order + 1) * 0x9E3779B1 % 2**32

    def request(self, call, path, send, possible, repeat=None):
        """Make a call, by `send`, and do to it whatever the schedule says."""
        is_change = Fault.LOST_REPLY in possible and call not in _HOUSEKEEPING
        line, event = self.scheduler.reach(call, path, possible, is_minor=not is_change)
        fault = event and event.fault
        if fault is Fault.ERROR:
            raise Unavailable("the simulator failed this call")
        try:
            self._meet_conditions(call, path)
            result = send()
            if fault is Fault.REPEAT:
                self.after_change(call, path)
                self.scheduler.switch(event)
                call += " again"
                line, _ = self.scheduler.reach(call, path, ())
                result = (repeat or send)()
            elif fault is Fault.TORN_LISTING:
                self.scheduler.switch(event)
                line, _ = self.scheduler.reach(f"{call} goes on", path, ())
                result = self._spliced(result, send)
        except modfs.Error as error:
            line.outcome = type(error).__name__
            raise
        finally:
            if is_change:
                self.after_change(call, path)
        if fault is Fault.LOST_REPLY:
            raise Unavailable("the simulator lost the reply")
        if fault is Fault.FLIP and result:
            return flipped(result, self.scheduler.dice)
        return result

    def _meet_conditions(self, call, path):
        if not (task := self.scheduler.current):
            return
        if task.outage and path.startswith(SOURCE):
            task.outage -= 1
            task.attempt.is_faulted = True
            raise Unavailable("the bucket is down")
        if task.room is not None and call == "write" and path.startswith(HOSTS):
            if not task.room:
                raise ResourceExhausted("the disk is full")
            task.room -= 1

    def _spliced(self, earlier, list_again):
        """Take a listing's first page from one moment, and its second from another."""
        try:
            later = list_again()
        except NotFound:
            later = []
        edge = self.scheduler.dice.getrandbits(32)
        first = [entry for entry in earlier if self.rank(entry.name) < edge]
        return first + [entry for entry in later if self.rank(entry.name) >= edge]


def flipped(data, dice):
    changed = bytearray(data)
    changed[dice.randrange(len(changed))] ^= 1
    return bytes(changed)


class Simulated(FileSystem):
    """Its `list_tree` and `delete_tree` are the defaults, so others can act in the middle."""

    abi_version = 1
    changing = CHANGING

    @property
    def plugin(self):
        return Stores.active.plugins[self.scheme]

    def real(self, path):
        return Stores.active.roots[self.scheme] + path

    def list_dir(self, path):
        def send():
            entries = self.plugin.list_dir(self.real(path))
            return sorted(entries, key=lambda entry: Stores.active.rank(entry.name))

        return Stores.active.request("list_dir", path, send, LISTING)

    def open_read(self, path):
        return _Reader(path, self.forward("open_read", LOOKING, [path]))

    def forward(self, call, possible, paths, *arguments, **keywords):
        def send():
            result = getattr(self.plugin, call)(*map(self.real, paths), *arguments, **keywords)
            return list(result) if isinstance(result, Iterator) else result

        return Stores.active.request(call, " ".join(paths), send, possible)


def _forwarder(call, count):
    """Return a method that passes on a call whose first `count` arguments are paths."""
    looks = {"stat": LOOKING, "read_bytes": READING, "open_region": LOOKING}

    def method(self, *arguments, **keywords):
        possible = looks.get(call, self.changing)
        return self.forward(call, possible, arguments[:count], *arguments[count:], **keywords)

    return method


def _forward_the_rest(cls):
    """Pass on each other method that takes a path, including any that the ABI gains."""
    inherited = {"uri", "normalize", "partly_deleted", "list_tree", "delete_tree", "copy_from"}
    inherited.add("confirm_capabilities")  # It asks nothing of these stores.
    for call, function in inspect.getmembers(FileSystem, inspect.isfunction):
        count = sum(name.endswith("path") for name in inspect.signature(function).parameters)
        is_written = getattr(cls, call) is not function
        if count and not (is_written or call in inherited or call.startswith("_")):
            setattr(cls, call, _forwarder(call, count))
    cls.__abstractmethods__ = frozenset()
    return cls


@_forward_the_rest
class Flat(Simulated):
    abi_revision = getattr(MemoryFileSystem, "abi_revision", 1)
    capabilities = MemoryFileSystem.capabilities
    concurrency = 2
    changing = REPEATABLE

    def open_write(self, path, options):
        return _Upload(self.plugin, path, options)


@_forward_the_rest
class Disk(Simulated):
    abi_revision = getattr(PosixFileSystem, "abi_revision", 1)
    capabilities = PosixFileSystem.capabilities

    def open_write(self, path, options):
        return _Writer(path, self.forward("open_write", LOOKING, [path], options))

    def copy_from(self, source, source_path, path, options, progress):
        if not (Stores.active.native_copies and isinstance(source, Disk)):
            return super().copy_from(source, source_path, path, options, progress)
        arguments = self.plugin, self.real(source_path), self.real(path), options, progress
        return Stores.active.request(
            "copy_from", path, lambda: self.plugin.copy_from(*arguments), CHANGING
        )


class _Reader(RandomAccessFile):
    def __init__(self, path, file):
        self._path, self._file, self.stat = path, file, file.stat

    def read_into(self, offset, buffer):
        def send():
            return buffer[: self._file.read_into(offset, buffer)]

        data = Stores.active.request("read", self._path, send, READING)
        buffer[: len(data)] = data
        return len(data)

    def close(self):
        self._file.close()


class _Writer(WritableFile):
    def __init__(self, path, file):
        self._path, self._file = path, file

    def write(self, data):
        Stores.active.request("write", self._path, lambda: self._file.write(data), LOOKING)

    def tell(self):
        return self._file.tell()

    def sync(self):
        Stores.active.request("sync", self._path, self._file.sync, LOOKING)

    def commit(self):
        Stores.active.request("commit", self._path, self._file.commit, CHANGING)

    def abort(self):
        self._file.abort()


class _Upload(WritableFile):
    """One request. As on `gs://`, it is sent again unless the object shows that it has landed."""

    def __init__(self, plugin, path, options):
        self._plugin, self._path, self._options = plugin, path, options
        self._data = bytearray()
        self._version = None

    def write(self, data):
        self._data += data

    def tell(self):
        return len(self._data)

    def commit(self):
        Stores.active.request("commit", self._path, self._send, REPEATABLE, self._send_again)

    def abort(self):
        self._data.clear()

    def _send(self):
        with self._plugin.open_write(self._path, self._options) as file:
            file.write(memoryview(bytes(self._data)))
        self._version = self._version_now()

    def _send_again(self):
        if self._version_now() != self._version:
            self._send()

    def _version_now(self):
        try:
            return self._plugin.stat(self._path).version
        except NotFound:
            return None


@modfs.hookimpl
def modfs_filesystems():
    return {"flat": Flat, "disk": Disk}
