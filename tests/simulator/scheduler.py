"""Simulated processes, of which one runs at a time. The turn passes only where an event says so."""

import functools
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

from tests.simulator.schedule import DELAYS, Event, Fault, Point

MILLISECOND = 10**6
STALL = 25 * 3600 * 10**9
"""In nanoseconds: longer than the age at which a save collects other saves' files."""
MAX_CALLS = 20_000
PATIENCE = 60
"""The real seconds after which a wave counts as deadlocked."""

ANYWHERE = frozenset({Fault.PAUSE, Fault.STALL, Fault.KILL, Fault.POWER_CUT})
_RANDOM_DIGITS = re.compile(r"[0-9a-f]{16,}")


class Killed(BaseException):
    """Unwinds a dead process. Every call that it tries on the way out raises this again."""


@dataclass
class Line:
    """One line of a trace: a call, or the start or the end of an operation."""

    process: str
    text: str
    fault: Fault | None = None
    outcome: str = ""
    is_minor: bool = False


class Task:
    """A process while it runs."""

    def __init__(self, process, pid):
        self.process, self.name, self.pid = process, process.name, pid
        self.turn = threading.Lock()
        self.turn.acquire()
        self.thread = None
        self.is_waiting = threading.Event()
        """Set while the process leaves its turn to a background save."""
        self.is_dead = False
        self.attempt = None
        self.dice = None
        self.calls = Counter()
        self.outage = 0
        """How many more of its calls to the source will fail."""
        self.room = None
        """For how many more files its host's disk has room, if it is nearly full."""


class Scheduler:
    def __init__(self, seed, choose):
        self.seed = seed
        self.choose = choose
        self.events = {}
        """Those that took place."""
        self.trace = []
        self.now = 1_700_000_000 * 10**9
        self.current = None
        """The task whose turn it is. With None, calls pass straight to the stores."""
        self.failure = None
        self.is_power_off = False
        self.before_switch = lambda: None
        self._own_dice = random.Random(seed)
        self._queue = []
        self._pid = 1

    @property
    def dice(self):
        """Each operation has its own, so that removing one changes no other's ids."""
        return self.current.dice if self.current else self._own_dice

    @property
    def has_background_save(self):
        return any(task.is_waiting.is_set() for task in self._queue)

    def run(self, processes, act):
        """Call `act` with a task for each process, and return when all have ended."""
        tasks = [Task(process, self._pid + n) for n, process in enumerate(processes, 1)]
        self._pid += len(tasks)
        self._queue = list(tasks)
        for task in tasks:
            task.thread = threading.Thread(target=self._live, args=(task, act), daemon=True)
            task.thread.start()
        self._give_turn()
        for task in tasks:
            task.thread.join(PATIENCE)
            if task.thread.is_alive():
                raise TimeoutError(f"seed {self.seed}: {self.current.name} is deadlocked")
        if self.failure:
            raise self.failure

    def begin(self, operation):
        """Let others run, perhaps, before the current process starts an operation."""
        task = self.current
        task.attempt, task.dice = None, random.Random(self.seed * 1000 + operation.number)
        task.calls.clear()
        if event := self._event_at(Point(operation.number, "begin", "", 0), {Fault.PAUSE}):
            self.switch(event)

    def reach(self, call, path, possible, is_minor=False):
        """Announce a call. Return its line of the trace, and the event that is left to apply."""
        task = self.current
        if task is None:
            return Line("", ""), None
        if threading.current_thread() is not task.thread:
            task.is_waiting.wait()
        self.check_alive()
        self.now += MILLISECOND
        key = call, _without_digits(path)
        task.calls[key] += 1
        if task.calls[key] > MAX_CALLS:
            self.stop(RuntimeError(f"{task.name} calls {call} on {path} without end"))
        event = self._event_at(Point(task.attempt.number, *key, task.calls[key]), possible)
        line = Line(task.name, f"  {call} {path}", is_minor=is_minor)
        if event and event.fault in ANYWHERE:
            self.trace.append(Line(task.name, line.text, event.fault))
            self._apply(event)
            event = None
        elif event:
            line.fault = event.fault
            task.attempt.is_faulted |= event.fault not in DELAYS
        self.trace.append(line)
        return line, event

    def switch(self, event: Event):
        """Send the current process to the back of the queue, and return on its next turn."""
        task = self.current
        self.before_switch()
        self._queue.remove(task)
        self._queue.append(task)
        self._queue.sort(key=lambda other: other.name != event.successor)
        self._give_turn()
        task.turn.acquire()
        self.check_alive()

    def check_alive(self):
        if self.current and self.current.is_dead:
            raise Killed

    def cut_power(self):
        self.is_power_off = True
        self._kill_all()

    def stop(self, failure):
        """End the simulation. The code under test never sees the failure, so cannot swallow it."""
        self.failure = self.failure or failure
        self._kill_all()

    @contextmanager
    def aside(self):
        """Within this, time stands still, and calls meet no events and leave no trace."""
        task, self.current = self.current, None
        try:
            yield
        finally:
            self.current = task

    def _event_at(self, point, possible):
        others = [task.name for task in self._queue if task is not self.current]
        event = self.choose(point, self.current.name, possible, others)
        if event is None or event.fault not in possible:
            return None
        self.events[point] = event
        return event

    def _apply(self, event):
        if event.fault is Fault.POWER_CUT:
            self.cut_power()
        if event.fault is Fault.KILL:
            self.current.is_dead = True
            raise Killed
        if event.fault is Fault.STALL:
            self.now += STALL
            for task in self._queue:  # There is one clock, so all that are under way are as late.
                if task.attempt:
                    task.attempt.is_stalled = True
        self.switch(event)

    def _kill_all(self):
        for task in self._queue:
            task.is_dead = True
        raise Killed

    def _live(self, task, act):
        task.turn.acquire()
        try:
            self.check_alive()
            try:
                act(task)
            except Exception as failure:
                self.stop(failure)
        except Killed:
            pass
        finally:
            self._queue.remove(task)
            self._give_turn()

    def _give_turn(self):
        self.current = self._queue[0] if self._queue else None
        if self.current:
            self.current.turn.release()


@functools.lru_cache(maxsize=1024)
def _without_digits(path):
    return _RANDOM_DIGITS.sub("*", path)
