"""How much to ask of a store at once."""

from __future__ import annotations

import os

from modfs.files.location import Location

_MAX_LOCAL_THREADS = 8


def is_remote(location: Location) -> bool:
    said: object = location.fs.is_remote  # A plugin may have its own use for the name.
    return bool(said) if isinstance(said, int) else location.fs.concurrency > 1


def threads_for(location: Location) -> int:
    """How many threads should move a checkpoint's bytes. A local store is bound by the cores."""
    return max(location.fs.concurrency, 1 if is_remote(location) else local_threads())


def local_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(cores or 1, 2), _MAX_LOCAL_THREADS)
