"""Cutting a failing schedule down until no single part of it can go."""

import itertools
from dataclasses import replace

from tests.simulator.schedule import Event, Fault, Save
from tests.simulator.simulation import replay

_PLAINEST_SAVE = {"background": False, "metric": None}


def shrink(result, root):
    """Return the result of the simplest schedule found that breaks the same invariant."""
    invariant, position, has_shrunk = result.violation.invariant, 0, False
    while True:
        candidates = list(_simplifications(result.schedule))
        if position >= len(candidates):
            if not has_shrunk:
                return result
            position, has_shrunk = 0, False
            continue
        trial = replay(candidates[position], root)
        if trial.violation and trial.violation.invariant is invariant:
            result, has_shrunk = trial, True
        else:
            position += 1


def _simplifications(schedule):
    """Yield the schedules that are one step simpler, the boldest first."""
    processes, events = schedule.processes, schedule.events
    if events:
        yield replace(schedule, events={})
    for process in reversed(processes):
        yield replace(schedule, processes=tuple(p for p in processes if p is not process))
    for process in processes:
        for operations in _simpler_programs(process.operations):
            simpler = process._replace(operations=operations)
            yield replace(
                schedule, processes=tuple(simpler if p is process else p for p in processes)
            )
    for point, event in events.items():
        yield replace(schedule, events={p: e for p, e in events.items() if p != point})
        if event.fault in (Fault.STALL, Fault.TORN_LISTING, Fault.REPEAT):
            yield replace(schedule, events={**events, point: Event(Fault.PAUSE, event.successor)})
    for pair in itertools.pairwise(
        events
    ):  # One may hand over the turn, and the next hand it back.
        yield replace(schedule, events={p: e for p, e in events.items() if p not in pair})
    if schedule.retention:
        yield replace(schedule, retention={})
    if schedule.incremental:
        yield replace(schedule, incremental=False)


def _simpler_programs(operations):
    for index, operation in enumerate(operations):
        before, after = operations[:index], operations[index + 1 :]
        if before or after:
            yield before + after
        for name, value in _PLAINEST_SAVE.items() if isinstance(operation, Save) else ():
            if getattr(operation, name) != value:
                yield (*before, replace(operation, **{name: value}), *after)
