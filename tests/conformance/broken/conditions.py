"""Defects in conditional writes and deletions."""

import threading
from contextlib import nullcontext, suppress

from modfs.errors import Changed, NotFound
from tests.conformance.broken.sound import ConditionalDisk, ConditionalFlat, Writer


class IgnoresCondition(ConditionalFlat):
    abi_revision = 2

    def put(self, key, data, options):
        super().put(key, data, options._replace(if_version=None))


class CopyDropsCondition(ConditionalFlat):
    abi_revision = 2

    def copy_from(self, source, source_path, path, options, progress):
        super().copy_from(source, source_path, path, options._replace(if_version=None), progress)


class DeletesAnyVersion(ConditionalFlat):
    abi_revision = 2

    def delete_version(self, path, version):
        self.delete_file(path)


class ConditionPassesMissingFile(ConditionalFlat):
    abi_revision = 2

    def put(self, key, data, options):
        super().put(
            key, data, options if key in self._objects else options._replace(if_version=None)
        )


class DeleteVersionMissesDirectory(ConditionalFlat):
    abi_revision = 2

    def delete_version(self, path, version):
        self.head(path[1:])
        super().delete_version(path, version)


class MissLeavesLitter(ConditionalDisk):
    abi_revision = 2

    class Writer(Writer):
        def abort(self):
            pass


class CountsVersionsPerFile(ConditionalFlat):
    """A file that is deleted starts again from 1."""

    abi_revision = 2

    def _set(self, key, data):
        version = self._objects[key][1].version + 1 if key in self._objects else 1
        super()._set(key, data)
        self._objects[key] = data, self._objects[key][1]._replace(version=version)


class ListsOtherVersions(ConditionalFlat):
    """As a store does that quotes its tags in one reply, and not in another."""

    abi_revision = 2

    def list_objects(self, prefix, shallow):
        for entry in super().list_objects(prefix, shallow):
            yield entry._replace(stat=entry.stat._replace(version=f'"{entry.stat.version}"'))


class SyncDirOpensAsFile(ConditionalDisk):
    abi_revision = 2

    def sync_dir(self, path):
        self.open_read(path).close()


class JudgesAtOpen(ConditionalDisk):
    abi_revision = 2

    def open_write(self, path, options):
        if options.if_version is not None:
            self.expect(path, options.if_version)
        return super().open_write(path, options._replace(if_version=None))

    def expect(self, path, version):
        with suppress(NotFound):
            if self.stat(path).version == version:
                return
        raise Changed("the file has another version")


class ConditionRaces(JudgesAtOpen):
    """Looks, then writes."""

    abi_revision = 2
    lock = nullcontext()

    def open_write(self, path, options):
        file = super().open_write(path, options)
        file.version = options.if_version
        return file

    def delete_version(self, path, version):
        with self.lock:
            self.expect(path, version)
            self.delete_file(path)

    class Writer(Writer):
        def commit(self):
            with self.fs.lock:
                if self.version is not None:
                    self.fs.expect(self.path, self.version)
                super().commit()


class ConditionLocksOneProcess(ConditionRaces):
    abi_revision = 2
    lock = threading.Lock()
