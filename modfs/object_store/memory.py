"""Memory for bytes on their way. Faulting in fresh pages costs more than filling them."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading

_HUGE_PAGE = 2 * 1024 * 1024
_MADV_HUGEPAGE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_LIBC = ctypes.CDLL(None)


def allocate(size: int) -> memoryview:
    """Return a buffer. A large one is not touched yet, and goes back to the system when freed."""
    if size < _HUGE_PAGE:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def prefer_huge_pages(buffer: memoryview) -> None:
    """Advise the kernel about a buffer that is about to be filled. It is free to refuse."""
    if _MADV_HUGEPAGE is None or len(buffer) < 2 * _HUGE_PAGE:
        return
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    skipped = -address % mmap.PAGESIZE
    size = (len(buffer) - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size), _MADV_HUGEPAGE)


def allocate_to_fill(size: int) -> memoryview:
    prefer_huge_pages(buffer := allocate(size))
    return buffer


class PartPool:
    """The memory that the parts of all uploads may hold while they are sent in the background."""

    BYTES = 80 * 1024 * 1024
    FEWEST_PARTS = 4  # Or the large parts of a huge file would go one by one.

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._lock = threading.Lock()
        self.lent = 0
        self.spares: list[memoryview] = []
        """Each was lent before, so these too are within the bound."""

    def has_room(self, size: int) -> bool:
        return self.lent + size <= max(self.BYTES, self.FEWEST_PARTS * size)

    def take(self, size: int) -> memoryview | None:
        """Return a buffer that holds anything, or None if there is no room for it."""
        fresh = allocate_to_fill(size)  # It costs next to nothing until it is touched.
        with self._lock:
            if not self.has_room(size):
                return None
            self.lent += size
            spare = self.spares.pop() if self.spares else fresh
        return spare if len(spare) == size else fresh

    def give_back(self, part: memoryview) -> None:
        """Accept a buffer that was taken, or another of its size."""
        with self._lock:
            self.lent -= len(part)
            self.spares.append(part)

    def trim(self) -> None:
        """Free the spares, unless an upload is under way."""
        with self._lock:
            if not self.lent:
                self.spares.clear()


part_pool = PartPool()
os.register_at_fork(after_in_child=part_pool.renew)
