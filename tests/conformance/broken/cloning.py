"""Defects in cloning."""

import os
from contextlib import suppress

from modfs.errors import NotFound
from modfs_posix.files import staging_beside
from tests.conformance.broken.sound import ConditionalDisk, ConditionalFlat


class CloneIsSymbolicLink(ConditionalDisk):
    abi_revision = 2

    def clone(self, source_path, path):
        os.symlink(source_path, path)


class CloneTakesSource(ConditionalDisk):
    abi_revision = 2

    def clone(self, source_path, path):
        self.rename(source_path, path, True)


class CloneKeepsOldFile(ConditionalDisk):
    abi_revision = 2

    def clone(self, source_path, path):
        with suppress(FileExistsError):
            os.link(source_path, path)


class CloneClearsDestination(ConditionalFlat):
    abi_revision = 2

    def clone(self, source_path, path):
        with suppress(NotFound):
            self.delete_file(path)
        super().clone(source_path, path)


class CloneLeavesStaging(ConditionalDisk):
    abi_revision = 2

    def clone(self, source_path, path):
        os.link(source_path, staging := staging_beside(path))
        os.rename(staging, path)
