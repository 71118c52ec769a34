import itertools
import os
from contextlib import contextmanager
from unittest import mock

import numpy as np

import modfs
from modfs.checkpoint import Manager
from modfs_conformance import faults

RECORD = "modfs-step.json"
CLAIMS = ".modfs-claims"


def state(n):
    return {"a": np.full(9, n), "b": np.full(9, -n), "n": n}


def run(root, steps, **options):
    """Save each step with a new manager, as if the job restarted every time."""
    metrics = steps if isinstance(steps, dict) else dict.fromkeys(steps)
    for step, metric in metrics.items():
        Manager(root, **options).save(step, state(step), metric=metric)


def on_disk(root):
    return sorted(int(name.removeprefix("step-")) for name in modfs.listdir(root) if name != CLAIMS)


class Job:
    """A manager that passes for another process's, so that a test can say when it acts."""

    _pids = itertools.count(10_000_000)

    def __init__(self, root, **options):
        self.pid = next(self._pids)
        with self._acting():
            self._manager = Manager(root, **options)

    def _acting(self):
        return mock.patch.object(os, "getpid", return_value=self.pid)

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            with self._acting():
                return getattr(self._manager, name)(*arguments, **keywords)

        return call


@contextmanager
def meanwhile(root, moment, action):
    """Stall the caller for `action`, just before the first call that `moment(number, call)` picks.

    This yields a list, which holds that call once it has come.
    """
    step, met, numbers = faults.FaultyFileSystem._call, [], itertools.count(1)

    def stall(self, method, path, call):
        if not met and moment(next(numbers), faults.Call(method, path)):
            met.append((method, path))
            action()
        return step(self, method, path, call)

    with mock.patch.object(faults.FaultyFileSystem, "_call", stall), faults.inject(root):
        yield met


def before(method, suffix):
    return lambda _, call: call.method == method and call.path.endswith(suffix)


def stalls(root, prepare):
    """Stall an action at each of its calls in turn, in a new directory each time.

    `prepare(place)` returns the action, what happens during the stall, and what judges the end.
    """
    for at in itertools.count(1):
        action, rival, judge = prepare(f"{root}/{at}")
        with meanwhile(root, lambda number, _: number == at, rival) as met:  # noqa: B023
            try:
                outcome = action()
            except modfs.Error as error:
                outcome = error
        if not met:
            assert at > 3
            return
        try:
            judge(outcome)
        except BaseException as error:
            error.add_note(
                f"The stall came before call {at}, {met[0]}; the outcome was {outcome!r}"
            )
            raise
