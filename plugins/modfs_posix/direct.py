"""Reads that go from a disk straight to their buffer, for what the page cache lacks. Linux only."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from modfs.abi import RandomAccessFile
from modfs_posix.system import MAX_TRANSFER

_PAGE = mmap.PAGESIZE
_SAMPLES = 8
# ext4, XFS, Btrfs, F2FS and overlayfs. Others may accept O_DIRECT, but keep a cache that `mincore`
# cannot see, as ZFS does, or rely on reading ahead, as mounts of a network or of FUSE do.
_ON_DISK = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x794C7630}


class DirectReader(RandomAccessFile):
    """Whatever the kernel refuses, such as a buffer that is out of line, is read the usual way."""

    def __init__(self, path: str, open_ordinary: Callable[[str], RandomAccessFile]) -> None:
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            self._ordinary = open_ordinary(path)
        except BaseException:
            os.close(self._fd)
            raise
        self.stat = self._ordinary.stat

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done, size = 0, min(len(buffer), self.stat.size - offset)
        with suppress(OSError):
            while done < size:
                part = buffer[done : min(size, done + MAX_TRANSFER)]
                if not self._fill(offset + done, part):
                    break
                done += len(part)
        if done < len(buffer):  # This also finds where the file ends now, and reports any error.
            done += self._ordinary.read_into(offset + done, buffer[done:])
        return done

    def _fill(self, offset: int, buffer: memoryview) -> bool:
        """Read whole pages in one call. Those that the buffer holds only in part go to the side."""
        skipped = offset % _PAGE
        head = min(-offset % _PAGE, len(buffer))
        tail = len(buffer) - (len(buffer) - head) % _PAGE
        room = memoryview(bytearray(3 * _PAGE))
        start = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % _PAGE
        first, last = room[start : start + _PAGE], room[start + _PAGE : start + 2 * _PAGE]
        parts = [first if head else None, buffer[head:tail], last if tail < len(buffer) else None]
        if os.preadv(self._fd, [*filter(None, parts)], offset - skipped) < skipped + len(buffer):
            return False
        buffer[:head], buffer[tail:] = first[skipped : skipped + head], last[: len(buffer) - tail]
        return True

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
            self._ordinary.close()


def is_worthwhile(fd: int, offset: int, length: int) -> bool:
    """Whether most of a range would come from a local disk."""
    on_disk = sys.platform == "linux" and length > 0 and _is_on_disk(fd)
    return on_disk and _is_cold(fd, offset, length)


def _is_on_disk(fd: int) -> bool:
    description = (ctypes.c_ulong * 32)()  # Room for a `struct statfs`, which starts with the type.
    return _libc().fstatfs(fd, description) == 0 and description[0] in _ON_DISK


def _is_cold(fd: int, offset: int, length: int) -> bool:
    """Ask about a few pages, and load none.

    To a user who neither owns the file nor may write it, the kernel says that all are cached.
    """
    libc, start = _libc(), offset - offset % _PAGE
    size = offset + length - start
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)
    if address == ctypes.c_void_p(-1).value:
        return False
    try:
        state, missing = ctypes.c_ubyte(), 0
        for sample in range(_SAMPLES):
            at = size * (2 * sample + 1) // (2 * _SAMPLES) // _PAGE * _PAGE
            is_known = libc.mincore(address + at, 1, ctypes.byref(state)) == 0
            missing += is_known and not state.value & 1
        return missing > _SAMPLES // 2
    finally:
        libc.munmap(address, size)


@functools.cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap` gives no address for a mapping that is read-only."""
    libc = ctypes.CDLL(None)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mmap.restype = pointer
    libc.mincore.argtypes = pointer, size, pointer
    libc.munmap.argtypes = pointer, size
    return libc
