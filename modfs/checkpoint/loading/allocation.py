"""Memory for loaded arrays. From a warm cache, faulting it in costs more than the reading does."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from modfs.checkpoint.format.tensors import StoredSpec, StoredTensor
from modfs.dtypes import DTYPES, Array

_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 << 20
_LARGE = _HUGE_PAGE
"""A smaller array owns its data, and so can be resized."""
_REGION_SIZE = 128 << 20
_ALIGNMENT = 64
"""What JAX needs to take an array without a copy, and what PyTorch gives its own."""


def allocate(
    tensors: Sequence[StoredTensor], specs: Sequence[StoredSpec] | None = None
) -> list[Array]:
    """Return uninitialized arrays, each of which is freed on its own.

    `specs` describes them, if some are to take only a box of their tensor.
    """
    specs = specs or [tensor.spec for tensor in tensors]
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return [np.empty(spec.shape, DTYPES[spec.dtype]) for spec in specs]
    groups: list[list[tuple[StoredSpec, int]]] = []
    room = 0
    for tensor, spec in zip(tensors, specs, strict=True):
        if spec.nbytes >= _LARGE:
            if spec.nbytes > room:
                groups.append([])
                room = _REGION_SIZE
            groups[-1].append((spec, _place_in_page(tensor)))
            room -= spec.nbytes
    large = (array for group in groups for array in _on_huge_pages(group))
    return [
        next(large) if nbytes >= _LARGE else np.empty(shape, DTYPES[dtype])
        for _, dtype, shape, nbytes in specs
    ]


def _place_in_page(tensor: StoredTensor) -> int:
    """Match the tensor's place in its file, if that is aligned, so that a disk can fill it."""
    start = tensor.pieces[0].start if tensor.pieces else 0
    return 0 if start % _ALIGNMENT else start % _PAGE


def _on_huge_pages(group: list[tuple[StoredSpec, int]]) -> list[Array]:
    """Lay arrays side by side in one region. Its tail stays on small pages, so none is wasted."""
    sizes = [-(-(place + spec.nbytes) // _PAGE) * _PAGE for spec, place in group]
    total = sum(sizes)
    try:
        region = mmap.mmap(-1, total + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {total} bytes") from error
    start = -np.frombuffer(region, np.uint8).ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # The kernel was built without huge pages.
        region.madvise(mmap.MADV_HUGEPAGE, start, total - total % _HUGE_PAGE)
    arrays = []
    for (spec, place), size in zip(group, sizes, strict=True):
        memory = np.frombuffer(region, np.uint8, spec.nbytes, start + place)
        weakref.finalize(memory, _release, region, start, size).atexit = False
        arrays.append(memory.view(DTYPES[spec.dtype]).reshape(spec.shape))
        start += size
    return arrays


def _release(region: mmap.mmap, start: int, size: int) -> None:
    """Give back the pages of an array that has no view left, while its neighbours keep theirs."""
    with suppress(OSError):  # Or the kernel would in time fill the hole, to make a huge page again.
        region.madvise(mmap.MADV_NOHUGEPAGE)
    with suppress(OSError):  # The process has locked its memory.
        region.madvise(mmap.MADV_DONTNEED, start, size)
