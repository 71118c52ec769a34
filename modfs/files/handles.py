"""A plugin's open files, behind the rules that hold for every plugin.

Errors are translated as in `Location`, a writer ends exactly once, and a forked child never
touches what its parent opened.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from modfs.abi import RandomAccessFile, WritableFile
from modfs.errors import Changed, FailedPrecondition
from modfs.files import mounts

if TYPE_CHECKING:
    from modfs.files.location import Location


class GuardedReader(RandomAccessFile):
    def __init__(self, location: Location, file: RandomAccessFile) -> None:
        self._location = location
        self._file = file
        self._closed = False
        self._reopening = threading.Lock()
        self.stat = location.call(lambda: file.stat)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if self._location.mount.inherited:
            self._reopen()
        return self._location.call(self._file.read_into, offset, buffer)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._location.mount.inherited:
            mounts.inherited.append(self._file)
        else:
            self._location.call(self._file.close)

    def _reopen(self) -> None:
        """Go on in a forked child, on a connection of its own."""
        with self._reopening:
            if not self._location.mount.inherited:
                return
            location = self._location.remounted()
            file = location.open_read()
            if file.stat.version != self.stat.version:
                file.close()
                raise Changed("the file changed after the parent process opened it", location.uri)
            mounts.inherited.append(self._file)
            self._file, self._location = file, location


class GuardedWriter(WritableFile):
    def __init__(
        self,
        location: Location,
        file: WritableFile,
        *,
        appending: bool = False,
        sync_on_commit: bool = False,
    ) -> None:
        self._location = location
        self._file = file
        self._appending = appending
        self._sync_on_commit = sync_on_commit
        self._ended = False

    def write(self, data: memoryview) -> None:
        self._check_owner()
        self._location.call(self._file.write, data)

    def tell(self) -> int:
        self._check_owner()
        return self._location.call(self._file.tell)

    def flush(self) -> None:
        self._check_owner()
        (self._location.change if self._appending else self._location.call)(self._file.flush)

    def sync(self) -> None:
        self._check_owner()
        (self._location.change if self._appending else self._location.call)(self._file.sync)

    def commit(self) -> None:
        self._check_owner()
        if self._sync_on_commit:
            self.sync()
        self._location.change(self._file.commit)
        self._ended = True

    def abort(self) -> None:
        if self._ended:
            return
        self._ended = True
        if self._location.mount.inherited:
            mounts.inherited.append(self._file)
        else:
            self._location.call(self._file.abort)

    def _check_owner(self) -> None:
        if self._location.mount.inherited:
            raise FailedPrecondition(
                "the parent process opened this file, and only it can write it", self._location.uri
            )
