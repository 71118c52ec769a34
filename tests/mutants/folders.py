"""`folders://`: a sound store that takes the freedoms which the others leave unused.

It rolls up shallow listings and deletes in bulk, refuses the empty key, and has real folders
for markers.
"""

import modfs
from modfs.abi import Entry
from modfs.errors import DirectoryNotEmpty, InvalidArgument
from modfs_memory import MemoryFileSystem


class Folders(MemoryFileSystem):
    abi_revision = 2

    def head(self, key):
        return super().head(_named(key))

    def put(self, key, data, options):
        super().put(_named(key), data, options)

    def list_objects(self, prefix, shallow):
        entries = {}
        for entry in super().list_objects(prefix, shallow):
            name, slash, _ = entry.name.removeprefix(prefix).partition("/")
            if shallow and slash:
                entry = Entry(f"{prefix}{name}/", is_dir=True)
            entries[entry.name] = entry
        return entries.values()

    def delete(self, key):
        if key.endswith("/") and any(e.name != key for e in self.list_objects(key, shallow=True)):
            raise DirectoryNotEmpty("a folder must be emptied first")
        super().delete(key)

    def delete_many(self, keys):
        if any(key.endswith("/") for key in keys):
            raise InvalidArgument("a folder cannot be deleted in bulk")
        return keys


def _named(key):
    if not key:
        raise InvalidArgument("an object needs a name")
    return key


@modfs.hookimpl
def modfs_filesystems():
    return {"folders": Folders}
