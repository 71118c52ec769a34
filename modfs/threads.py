"""Concurrent calls that also work while the interpreter exits, when thread pools refuse work."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

__all__ = ["map_in_threads"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> list[_Result]:
    """Return `function(item)` for each item, in order, using up to `threads` threads.

    The calling thread is one of them. After a failure or Ctrl-C no further item starts; the
    calls under way are waited for, and then the first failure is raised.

    Args:
        function: Called once for each item, from any of the threads.
        items: They are all taken before the first call.
        threads: The most calls to run at once. With 1 or less, no thread is started.

    Raises:
        BaseException: Whatever `function` raised first, unchanged.
    """
    work = list(items)
    if threads <= 1 or len(work) <= 1:
        return [function(item) for item in work]

    results: dict[int, _Result] = {}
    failures: list[BaseException] = []
    pending = enumerate(work)
    lock = threading.Lock()

    def drain() -> None:
        try:
            while not failures:
                with lock:
                    numbered = next(pending, None)
                if numbered is None:
                    return
                results[numbered[0]] = function(numbered[1])
        except BaseException as error:
            failures.append(error)

    workers = []
    try:
        for _ in range(min(threads, len(work)) - 1):
            worker = threading.Thread(target=drain, name="modfs-worker")
            try:
                worker.start()
            except RuntimeError:
                break  # No more threads are to be had, so those that exist do it all.
            workers.append(worker)
        drain()
        for worker in workers:
            worker.join()
    except BaseException as error:
        failures.insert(0, error)
        for worker in workers:
            worker.join()
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # The traceback refers to this frame; a cycle would pin the buffers.
    return [results[index] for index in range(len(work))]
