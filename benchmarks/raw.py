"""The floor for a checkpoint: two threads that move the arrays' bytes, with no format or check."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.models import State, size_of

THREADS = 2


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
