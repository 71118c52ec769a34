"""The floor for a checkpoint: threads that move the arrays' bytes, with no format or check."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from benchmarks.models import State, size_of

THREADS = 2
_HUGE_PAGE = 2 << 20


def save(directory: Path, state: State) -> None:
    def write(path: Path, views: list[memoryview]) -> None:
        with path.open("wb", buffering=0) as file:
            for view in views:
                while view:
                    view = view[file.write(view) :]
            os.fsync(file.fileno())

    _in_threads(write, directory, state)


def load(directory: Path, like: State) -> State:
    """Read into fresh arrays, as any loader must, so that the page faults are counted."""

    def read(path: Path, views: list[memoryview]) -> None:
        with path.open("rb", buffering=0) as file:
            for view in views:
                while view:
                    if not (count := file.readinto(view)):
                        raise EOFError(path)
                    view = view[count:]

    state = {name: np.empty_like(array) for name, array in like.items()}
    _in_threads(read, directory, state)
    return state


def load_direct(directory: Path, threads: int, size: int) -> list[memoryview]:
    """Read each file around the cache, into fresh huge pages, in requests of this size."""
    contents, requests = [], []
    with ExitStack() as stack, ThreadPoolExecutor(threads) as pool:
        for path in sorted(directory.iterdir()):
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECT))
            length = path.stat().st_size
            memory = _huge_pages(length + -length % mmap.PAGESIZE)
            contents.append(memory[:length])
            for at in range(0, length, size):
                requests.append(pool.submit(os.preadv, descriptor, [memory[at : at + size]], at))
    if sum(request.result() for request in requests) != sum(map(len, contents)):
        raise EOFError(directory)
    return contents


def _huge_pages(size: int) -> memoryview:
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(region, np.uint8).ctypes.data % _HUGE_PAGE
    return memoryview(region)[start : start + size]


def _in_threads(
    transfer: Callable[[Path, list[memoryview]], None], directory: Path, state: State
) -> None:
    """Give each thread a file and an equal share of the bytes, cutting an array if need be."""
    share = -(-size_of(state) // THREADS)
    shares: list[list[memoryview]] = [[] for _ in range(THREADS)]
    position = 0
    for array in state.values():
        view = array.data.cast("B")
        while view:
            thread, used = divmod(position, share)
            piece, view = view[: share - used], view[share - used :]
            shares[thread].append(piece)
            position += len(piece)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(transfer, [directory / f"{n}.raw" for n in range(THREADS)], shares))
