"""Making calls overlap."""

from __future__ import annotations

import itertools
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import modfs
from modfs.errors import AlreadyExists

_T = TypeVar("_T")

RACERS = 3
MEETING_TIMEOUT = 1.0
"""Racers wait no longer for one another, since a store may admit one writer at a time."""


def at_once(count: int, function: Callable[[int], _T]) -> list[_T]:
    """Return `function(0)`, `function(1)` and so on, called by threads that start together."""
    start = threading.Barrier(count)

    def run(number: int) -> _T:
        start.wait()
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def meet_at(place: Path, racer: int, timeout: float) -> None:
    """Wait until each of the racing processes has come to this local directory."""
    place.mkdir(exist_ok=True)
    (place / str(racer)).touch()
    deadline = time.monotonic() + timeout
    while len(list(place.iterdir())) < RACERS and time.monotonic() < deadline:
        time.sleep(0.0002)


def watched(action: Callable[[], object], look: Callable[[], object]) -> None:
    """Call `look` over and over while another thread runs `action`, and once more after."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(action)
        while not running.done():
            look()
            time.sleep(0.0002)
        running.result()
    look()


@contextmanager
def _profiled(hook: Callable[[Any, str, Any], None]) -> Iterator[None]:
    previous = sys.getprofile()
    _set_profile(hook)
    try:
        yield
    finally:
        _set_profile(previous)


def _set_profile(hook: Any) -> None:
    while True:
        try:
            return sys.setprofile(hook)
        except RuntimeError:  # Python 3.11 refuses while another thread is setting its own.
            time.sleep(0)


@contextmanager
def slow_motion(calls: int = 300) -> Iterator[None]:
    """Pause this thread before each of its next function calls.

    The gap between two steps that should be one is often a microsecond. This makes it wide enough
    that a rival falls into it nearly every time, and changes nothing for code that has no gap.
    """

    def pause(frame: object, event: str, argument: object) -> None:
        nonlocal calls
        if calls and event in ("call", "c_call"):
            calls -= 1
            time.sleep(0.0005)

    with _profiled(pause):
        yield


@contextmanager
def jostled() -> Iterator[None]:
    """Give way to other threads at random function calls: `slow_motion`, cheap enough to repeat."""
    chance = random.Random().random

    def give_way(frame: object, event: str, argument: object) -> None:
        if event in ("call", "c_call") and chance() < odds:
            time.sleep(0)

    odds = 0.3 * chance() ** 3  # Some runs dawdle and most hurry, so that one overtakes another.
    with _profiled(give_way):
        yield


def in_step(function: Callable[[int], object], calls: int = 300) -> None:
    """Call `function(0)` and `function(1)` in threads that meet before each of their next calls.

    So both take the first of two steps before either takes the second, however busy the machine is.
    Once one is kept waiting, as by a lock that the other holds, they go their own ways.
    """
    meeting = threading.Barrier(2, timeout=MEETING_TIMEOUT / 2)

    def run(number: int) -> None:
        made = itertools.count()

        def meet(frame: object, event: str, argument: object) -> None:
            if event in ("call", "c_call") and not meeting.broken and next(made) < calls:
                with suppress(threading.BrokenBarrierError):
                    meeting.wait()

        try:
            with _profiled(meet):
                function(number)
        finally:
            meeting.abort()

    at_once(2, run)


def interrupt_evenly(call: Callable[[], object], rival: Callable[[], object], times: int) -> None:
    """Repeat `call`, and have `rival` pass it at points that are spread from its start to its end.

    A point is a function call, in this thread or in any that the plugin starts meanwhile.
    """
    steps, stop = itertools.count(), -1
    run_thread = threading.Thread.run
    reached, passed = threading.Event(), threading.Event()

    def step(frame: object, event: str, argument: object) -> None:
        if event == "call" and next(steps) == stop:
            reached.set()
            passed.wait(MEETING_TIMEOUT)

    def run_in_steps(thread: threading.Thread) -> None:
        with _profiled(step):
            run_thread(thread)

    def overtake() -> None:
        reached.wait()
        try:
            rival()
        finally:
            passed.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(rival).result()  # Its thread starts now, and so takes no steps.
        with mock.patch.object(threading.Thread, "run", run_in_steps):
            with _profiled(step):
                call()
            length = next(steps)
            for number in range(1, times + 1):
                reached.clear()
                passed.clear()
                overtaking = pool.submit(overtake)
                steps, stop = itertools.count(), length * number // (times + 1)
                try:
                    with _profiled(step):
                        call()
                finally:
                    stop = -1
                    reached.set()
                overtaking.result()


def try_to_create(uri: str, data: bytes, meet: Callable[[], object]) -> bool:
    """Create a file, meeting the rivals just before the commit. Return whether this one won."""
    try:
        file = modfs.open(uri, "xb")
    except AlreadyExists:
        meet()
        return False
    try:
        file.write(data)
        meet()
        with slow_motion():
            file.close()
    except AlreadyExists:
        file.close()
        return False
    return True
