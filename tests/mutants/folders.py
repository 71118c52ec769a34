"""`folders://`: a sound store that takes the freedoms which the others leave unused.

It rolls up shallow listings and deletes in bulk, refuses the empty key, and has real folders
for markers. It leaves reads, clones and renames to the base, as a cloud does. Every other listing
breaks off, and every deletion loses first its request and then its reply.
"""

import threading
from contextlib import nullcontext
from dataclasses import dataclass

import modfs
from modfs.abi import Capability, Entry
from modfs.errors import DirectoryNotEmpty, InvalidArgument
from modfs.object_store import ObjectStore, StoreOptions, Transient
from modfs_memory import MemoryFileSystem

_turn = threading.local()


class Folders(MemoryFileSystem):
    abi_revision = 2
    capabilities = MemoryFileSystem.capabilities & ~Capability.ATOMIC_RENAME
    read_bytes, clone, rename = ObjectStore.read_bytes, ObjectStore.clone, ObjectStore.rename

    @dataclass(frozen=True)
    class Options(StoreOptions):
        retry_delay: float = 1e-6
        concurrency: int = 1

    def head(self, key):
        return super().head(_named(key))

    def open_latest(self, key, offset, length):
        data, stat = self._get(_named(key))

        def receive(buffer):
            buffer[:] = memoryview(data)[offset : offset + len(buffer)]
            return len(buffer)

        return nullcontext((stat, receive) if offset < stat.size else None)

    def put(self, key, data, options):
        super().put(_named(key), data, options)

    def list_objects(self, prefix, shallow):
        entries = {}
        for entry in super().list_objects(prefix, shallow):
            name, slash, _ = entry.name.removeprefix(prefix).partition("/")
            if shallow and slash:
                entry = Entry(f"{prefix}{name}/", is_dir=True)
            entries[entry.name] = entry
        for number, entry in enumerate(entries.values()):
            if number == 1:
                _fail_in_turn("the listing broke off")
            yield entry

    def delete(self, key):
        if key.endswith("/") and any(e.name != key for e in super().list_objects(key, True)):
            raise DirectoryNotEmpty("a folder must be emptied first")
        _fail_in_turn("the request was lost")
        super().delete(key)
        raise Transient("the reply was lost")

    def delete_version(self, path, version):
        def attempt(key):
            _fail_in_turn("the request was lost")
            MemoryFileSystem.delete_version(self, path, version)
            raise Transient("the reply was lost")

        self.delete_once(path, attempt)

    def delete_many(self, keys):
        if any(key.endswith("/") for key in keys):
            raise InvalidArgument("a folder cannot be deleted in bulk")
        return keys


def _fail_in_turn(reason):
    """Fail every other time that a thread comes here for this reason."""
    is_due = vars(_turn)[reason] = not vars(_turn).get(reason)
    if is_due:
        raise Transient(reason)


def _named(key):
    if not key:
        raise InvalidArgument("an object needs a name")
    return key


@modfs.hookimpl
def modfs_filesystems():
    return {"folders": Folders}
