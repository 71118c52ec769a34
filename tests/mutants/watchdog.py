"""Telling a hang from a busy machine. Time spent waiting for a core or a disk never counts."""

import contextlib
import os
import resource
import time
from pathlib import Path

_TICKS = os.sysconf("SC_CLK_TCK")


class Watchdog:
    """Follows a process and all below it, from now on.

    Args:
        cpu: The CPU seconds that they may use.
        idle: The seconds for which they may all be asleep.
    """

    def __init__(self, pid, cpu, idle):
        self._pid, self._cpu, self._idle = pid, cpu, idle
        self._cpu_at_start = None

    def complaint(self, waited):
        """Say which limit has been passed, if any. Call this after each short wait."""
        cpu, is_busy = _usage(self._pid)
        if self._cpu_at_start is None:
            self._cpu_at_start = cpu
        self._idle -= 0 if is_busy else waited
        if cpu - self._cpu_at_start > self._cpu:
            return "It hung, in a loop."
        return "It hung, asleep." if self._idle < 0 else ""


def cpu_seconds():
    """Return what this process and its finished children have used."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _usage(pid):
    cpu, is_busy = 0.0, False
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        cpu = sum(map(int, _fields(Path(f"/proc/{pid}"))[11:15])) / _TICKS
        for thread in Path(f"/proc/{pid}/task").iterdir():
            is_busy |= _fields(thread)[0] in "RD"
            for child in (thread / "children").read_text().split():
                more, is_child_busy = _usage(child)
                cpu, is_busy = cpu + more, is_busy or is_child_busy
        return cpu, is_busy
    return cpu, True  # Something has just ended, so it was running.


def _fields(task):
    return (task / "stat").read_text().rpartition(")")[2].split()
