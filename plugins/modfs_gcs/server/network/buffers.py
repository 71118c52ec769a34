"""Memory for request bodies.

Faulting in fresh pages costs more than receiving into them, several times more in a virtual
machine. So large buffers use huge pages, and are used again once the objects in them are gone.
"""

import contextlib
import ctypes
import mmap
import threading
import weakref

_HUGE_PAGE = 2 << 20
_MAX_SPARE_BYTES = 1 << 30


class BufferPool:
    def __init__(self) -> None:
        self._spares: list[mmap.mmap] = []
        self._lock = threading.RLock()  # The collector may release a buffer at any point.

    def allocate(self, size: int) -> memoryview:
        """A writable buffer of arbitrary content. It returns to the pool with its last view."""
        if size < _HUGE_PAGE:
            return memoryview(bytearray(size))
        capacity = size + -size % _HUGE_PAGE
        mapping = self._take_spare(capacity) or _map(capacity)
        # Every view keeps the lease alive, slices included, so its end is the end of them all.
        lease = (ctypes.c_char * capacity).from_buffer(mapping)
        weakref.finalize(lease, self._release, mapping).atexit = False
        return memoryview(lease).cast("B")[:size]

    def _take_spare(self, capacity: int) -> mmap.mmap | None:
        with self._lock:
            for mapping in self._spares:
                if len(mapping) == capacity:
                    self._spares.remove(mapping)
                    return mapping
        return None

    def _release(self, mapping: mmap.mmap) -> None:
        with self._lock:
            self._spares.append(mapping)
            while sum(map(len, self._spares)) > _MAX_SPARE_BYTES:
                del self._spares[0]


def _map(size: int) -> mmap.mmap:
    # A bytearray would take its page faults at once, holding the GIL. These happen inside recv.
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every kernel has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
