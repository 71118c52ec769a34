"""A plugin's random-access files and memory regions."""

from __future__ import annotations

import bisect

from modfs.abi import FileStat, RandomAccessFile
from modfs.errors import Internal, InvalidArgument, IsADirectory
from modfs.native import ffi
from modfs_c.host import Call, call
from modfs_c.store import Store

_FARTHEST = 1 << 62  # No file reaches it, and no offset below it overflows in C.
_BYTES = ffi.typeof("char[]")


class Reader(RandomAccessFile):
    def __init__(self, store: Store, path: str) -> None:
        self._read = store.tables.reader.read
        self._file = store.handle_for(store.tables.reader)
        try:
            self.stat = self._open(store, path)
        except BaseException:
            self.close()
            raise

    def _open(self, store: Store, path: str) -> FileStat:
        if store.extension.stat_file:
            store.open(self._file, store.ops.new_random_access_file, path)
            call(store.extension.stat_file, self._file.pointer, found := ffi.new("modfs_stat*"))
            return _of_a_file(store.file_stat(found))
        stat = _of_a_file(store.stat(path))
        store.open(self._file, store.ops.new_random_access_file, path)
        return stat._replace(size=self._measure(stat.size))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        size = len(buffer)
        if offset + size > _FARTHEST:
            size = _FARTHEST - offset
        done = 0
        while (wanted := size - done) > 0:
            attempt = Call()
            count: int = attempt.run(
                self._read,
                self._file.pointer,
                offset + done,
                wanted,
                # In no variable, where a traceback would keep the caller's buffer exported.
                ffi.from_buffer(_BYTES, buffer[done:] if done else buffer, True),
                attempt.status,
            )
            if count == wanted and not attempt.failure:
                return size
            if not attempt.reached_the_end:
                attempt.check()
            if not 0 <= count <= wanted:
                raise Internal(f"the plugin's read of {wanted} bytes returned {count}")
            done += count
            if attempt.reached_the_end or not count:
                break
        return done

    def close(self) -> None:
        self._file.close()

    def _measure(self, guess: int) -> int:
        """Return the size of what was opened. It may have replaced what `stat` described."""
        room = memoryview(bytearray(2))
        if self.read_into(max(guess - 1, 0), room) == min(guess, 1):
            return guess
        beyond = guess + 1
        while self.read_into(beyond, room):
            beyond *= 2
        return bisect.bisect(range(beyond), False, key=lambda at: not self.read_into(at, room))


def _of_a_file(stat: FileStat) -> FileStat:
    if stat.is_dir:
        raise IsADirectory("is a directory")
    return stat


def open_region(store: Store, path: str) -> memoryview:
    """Map a file, until the last view of the result is gone."""
    ops = store.tables.region
    region = store.handle_for(ops)
    store.open(region, store.ops.new_read_only_memory_region_from_file, path)
    data, length = Call().run(ops.data, region.pointer), Call().run(ops.length, region.pointer)
    if not (data and length):
        region.close()
        raise InvalidArgument("an empty file cannot be mapped")
    # The "destructor" is there to hold the region. A built-in method cannot swallow a Ctrl-C.
    return memoryview(ffi.buffer(ffi.gc(data, [region].count), length)).toreadonly()
