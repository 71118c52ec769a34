"""Copying a state out of the caller's way, into memory that is reused between saves."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from modfs.checkpoint.format.tensors import OutgoingPiece, bytes_of
from modfs.checkpoint.frameworks.lookup import kind_named
from modfs.dtypes import Array
from modfs.errors import ResourceExhausted
from modfs.files.tuning import local_threads
from modfs.threads import map_in_threads

_ALIGNMENT = 64
_SMALL = 64 << 10  # Below this, threads would spend longer passing the GIL than copying.
_MIN_SPAN = 1 << 20
_MADV_WIPEONFORK = 18


class Stage:
    """Room for one state. It grows to the largest that it has held."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        self._pinned: Any = None  # The same memory as a tensor, if CUDA has pinned it.

    def fill(self, pieces: Sequence[OutgoingPiece]) -> None:
        """Replace the data of each piece by a copy of its bytes, in the stored order."""
        on_cuda = [piece.spec.kind == "torch" and piece.data.is_cuda for piece in pieces]
        self._reserve(sum(_padded(piece.spec.nbytes) for piece in pieces), pinned=any(on_cuda))
        copies: list[tuple[Array, Array]] = []
        downloads: list[tuple[int, Any]] = []
        memory, start = self._memory.data, 0
        for piece, is_cuda in zip(pieces, on_cuda, strict=True):
            nbytes = piece.spec.nbytes
            room = memory[start : start + nbytes]
            if nbytes and is_cuda:
                downloads.append((start, piece.data))
            elif nbytes:
                array = kind_named(piece.spec.kind).to_numpy(piece.data)
                if nbytes < _SMALL and array.dtype.isnative:
                    room[:] = array.tobytes()
                else:
                    copies.append((self._memory[start : start + nbytes], array))
            piece.data = room
            start += _padded(nbytes)
        if downloads:
            _download(self._pinned, downloads)
        _copy(copies)

    def _reserve(self, size: int, *, pinned: bool) -> None:
        if size <= len(self._memory) and (self._pinned is not None or not pinned):
            return
        self._memory, self._pinned = np.empty(0, np.uint8), None  # The old goes first.
        try:
            if pinned:
                import torch

                self._pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
                self._memory = self._pinned.numpy()
            else:
                self._memory = _allocate(size)
        except (MemoryError, OSError, RuntimeError) as error:
            raise ResourceExhausted(
                f"there is no memory for a copy of the state's {size} bytes ({error}); "
                "a synchronous save needs none"
            ) from error


def staged_chunks(pieces: Sequence[OutgoingPiece]) -> Iterator[bytes | memoryview]:
    """The feed for pieces that a stage holds."""
    return (piece.data for piece in pieces if piece.spec.nbytes)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _allocate(size: int) -> Array:
    if sys.platform != "linux":
        return np.empty(size, np.uint8)
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Without the second, each fork of a data loader would make these pages fault again.
    for advice in mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK:
        with suppress(OSError):
            region.madvise(advice)
    return np.frombuffer(region, np.uint8)


def _copy(copies: Sequence[tuple[Array, Array]]) -> None:
    """Copy arrays to their flat bytes. Spans are long, since memcpy is fastest on those."""
    threads = local_threads()
    span = max(sum(len(room) for room, _ in copies) // (2 * threads) + 1, _MIN_SPAN)
    jobs = []
    for room, array in copies:
        if array.dtype.isnative and array.flags.c_contiguous:
            source = bytes_of(array)
            jobs += [(room[i : i + span], source[i : i + span]) for i in range(0, len(room), span)]
        else:
            dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
            jobs.append((room.view(dtype).reshape(array.shape), array))
    jobs.sort(key=lambda job: -job[0].nbytes)  # So that the threads finish together.
    map_in_threads(lambda job: np.copyto(*job), jobs, threads)


def _download(pinned: Any, tensors: Sequence[tuple[int, Any]]) -> None:
    """Copy on the caller's streams, which puts the copies after the work that it has queued."""
    import torch

    try:
        for start, tensor in tensors:
            room = pinned[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            room.copy_(tensor.detach().resolve_conj().resolve_neg(), non_blocking=True)
    finally:
        for device in {tensor.device for _, tensor in tensors}:
            torch.cuda.current_stream(device).synchronize()
