"""What a newcomer would load from each place, found with public calls and without faults."""

import json
import re
from contextlib import suppress
from functools import partial

import numpy as np

import modfs
from modfs import checkpoint
from modfs.errors import NotFound
from tests.simulator.actors import state_of, uri_of
from tests.simulator.schedule import SOURCE

_STEP = re.compile(r"step-(\d+)")


class Auditor:
    """It gives a *finding*: `(step, state)`, None if nothing is there, or the error raised.

    A directory's finding is remembered until something in it changes.
    """

    def __init__(self, schedule, scheduler):
        self._schedule, self._scheduler = schedule, scheduler
        self._findings = {}
        self._resumes = {}

    def forget(self, path):
        """Drop what is known of the directories above a path and below it."""
        self._resumes = {}
        for known in list(self._findings):
            if f"{path}/".startswith(f"{known}/") or known.startswith(f"{path}/"):
                del self._findings[known]

    def latest(self, place):
        if not self._schedule.is_run:
            return self.step(place, 0)
        return self._find(place, lambda uri: checkpoint.Manager(uri).load_latest())

    def latest_on(self, host):
        """Return what a job with that local tier would resume from."""
        if host not in self._resumes:
            manager = partial(checkpoint.Manager, self._uri(SOURCE), local=self._uri(host))
            self._resumes[host] = self._try(lambda: manager().load_latest())
        return self._resumes[host]

    def origins(self, directory):
        """Return the origin of each of a checkpoint's shards that has one."""
        with self._scheduler.aside(), suppress(NotFound, ValueError, KeyError):
            index = json.loads(
                modfs.read_bytes(f"{self._uri(directory)}/model.safetensors.index.json")
            )
            return {r["name"]: r["origin"] for r in index["modfs"]["shards"] if "origin" in r}
        return {}

    def step(self, place, step):
        def load(uri):
            try:
                return step, checkpoint.load(uri)
            except NotFound:
                return None

        return self._find(self.directory(place, step), load)

    def directory(self, place, step):
        return f"{place}/step-{step}" if self._schedule.is_run else place

    def offered_steps(self, place):
        """Return the steps that a new manager calls good."""
        with self._scheduler.aside():
            return checkpoint.Manager(self._uri(place)).steps() if self._schedule.is_run else [0]

    def contents(self, place):
        """Return which save each directory loads, whatever a manager makes of it."""
        steps = [0]
        if self._schedule.is_run:
            with self._scheduler.aside():
                names = modfs.listdir(self._uri(place)) if modfs.exists(self._uri(place)) else []
            steps = sorted(int(match[1]) for name in names if (match := _STEP.match(name)))
        findings = {step: self.step(place, step) for step in steps}
        return {step: found[1]["save"] for step, found in findings.items() if is_loaded(found)}

    def _find(self, path, load):
        if path not in self._findings:
            self._findings[path] = self._try(lambda: load(self._uri(path)))
        return self._findings[path]

    def _try(self, load):
        with self._scheduler.aside():
            try:
                return load()
            except modfs.Error as error:
                return error

    def _uri(self, path):
        place, slash, rest = path[1:].partition("/")
        return uri_of(self._schedule, "auditor", f"/{place}") + slash + rest


def is_loaded(finding):
    return isinstance(finding, tuple)


def is_whole(state):
    wanted = state_of(state.get("save", 0), "frozen" in state)
    return state.keys() == wanted.keys() and all(np.array_equal(state[k], wanted[k]) for k in state)


def describe(finding):
    if is_loaded(finding):
        step, state = finding
        return f"save #{state['save']}" + (f" (step {step})" if step else "")
    return "nothing" if finding is None else type(finding).__name__
