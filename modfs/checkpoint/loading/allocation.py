"""Memory for loaded arrays. From a warm cache, faulting it in costs more than the reading does."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from modfs.checkpoint.format.tensors import StoredSpec
from modfs.dtypes import DTYPES, Array

_HUGE_PAGE = 2 << 20
_MAX_MAPPINGS = 2048  # Each uses up to three of the 65,530 areas that Linux allows a process.


def allocate(specs: Sequence[StoredSpec]) -> list[Array]:
    """Return uninitialized arrays, each of which is freed on its own."""
    large = sum(spec.nbytes >= _HUGE_PAGE for spec in specs)
    align = hasattr(mmap, "MADV_HUGEPAGE") and large <= _MAX_MAPPINGS
    return [
        _on_huge_pages(spec)
        if align and spec.nbytes >= _HUGE_PAGE
        else np.empty(spec.shape, DTYPES[spec.dtype])
        for spec in specs
    ]


def _on_huge_pages(spec: StoredSpec) -> Array:
    """Start an array on a huge page. Its tail stays on small ones, so that none is wasted."""
    try:
        region = mmap.mmap(-1, spec.nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {spec.nbytes} bytes") from error
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # The kernel was built without huge pages.
        region.madvise(mmap.MADV_HUGEPAGE, start, spec.nbytes - spec.nbytes % _HUGE_PAGE)
    return memory[start : start + spec.nbytes].view(DTYPES[spec.dtype]).reshape(spec.shape)
