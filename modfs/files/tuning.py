"""How much to ask of a store at once."""

from __future__ import annotations

import os

from modfs.files.location import Location

_MAX_LOCAL_THREADS = 8


def is_remote(location: Location) -> bool:
    return location.fs.concurrency > 1


def threads_for(location: Location) -> int:
    if is_remote(location):
        return location.fs.concurrency
    return local_threads()


def local_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(cores or 1, 2), _MAX_LOCAL_THREADS)
