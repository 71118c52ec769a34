"""What the simulated processes do: the public calls, as a user would make them."""

import contextlib
import os

import numpy as np

import modfs
import modfs.cli.sync
from modfs import checkpoint
from tests.simulator.schedule import (
    SOURCE,
    Claim,
    Collect,
    Copy,
    CutPower,
    FillDisk,
    Link,
    Load,
    MakeDirectory,
    Outage,
    Rot,
    Save,
    Wait,
)
from tests.simulator.scheduler import Killed, Line
from tests.simulator.stores import flipped

MIN_AGE = 3600


def state_of(number, has_still_parts=False):
    """Return a state that shows in each of its parts which save wrote it, if they change."""
    state = {"save": number, "first": np.full(4, number), "second": np.full(4, -number)}
    still = {"frozen": np.arange(4), "thawing": np.full(4, number // 12)}
    return state | still if has_still_parts else state


def uri_of(schedule, process, place):
    return f"{schedule.store_of(place)}://{process}{place}"


class Actor:
    """One process. Like a training loop, it goes on after a failed save, but not a failed load."""

    def __init__(self, simulation, task):
        self._simulation, self._task = simulation, task
        self._schedule, self._scheduler = simulation.schedule, simulation.scheduler
        self._judge = simulation.judge
        self._manager = None
        self._step = 0

    def act(self):
        for operation in self._task.process.operations:
            self._scheduler.begin(operation)
            attempt = self._attempt(operation)
            if isinstance(operation, Load) and not attempt.has_returned:
                return

    def _attempt(self, operation):
        if isinstance(operation, Save) and self._schedule.is_run:
            self._step = self._next_step(operation.stride)
        attempt = self._task.attempt = self._judge.begin(operation, self._task.name, self._step)
        self._say(self._describe(operation))
        try:
            outcome = self._perform(operation)
        except (Exception, Killed) as error:
            outcome = error
        self._task.attempt = None
        if isinstance(operation, Save):
            self._task.room = None
        if self._task.is_dead:
            self._judge.note_death(attempt)
            raise Killed
        self._say(f"  {self._report(operation, outcome)}")
        self._judge.end(attempt, outcome)
        return attempt

    def _next_step(self, stride):
        if stride is None:
            return max([0, *(save.step for save in self._judge.history.saves)]) + 1
        return max(self._step + stride, 1)

    def _perform(self, operation):
        uri = self._uri(operation.place)
        if self._schedule.is_run and isinstance(operation, Save | Load | Claim | Wait):
            self._manager = self._manager or checkpoint.Manager(uri, **self._options())
        match operation:
            case Save():
                self._save(operation, uri)
            case Load():
                return self._load(uri)
            case Claim() if hasattr(self._manager, "claim"):
                self._manager.claim()
            case Wait():
                self._manager.wait()
            case Outage(calls=calls):
                self._task.outage = calls
            case FillDisk(files=files):
                self._task.room = files
            case Collect():
                checkpoint.gc(uri, min_age=MIN_AGE)
            case Copy():
                self._copy(operation.tool, self._uri(operation.origin), uri)
            case MakeDirectory():
                modfs.makedirs(uri)
            case Link():
                self._link(operation.place)
            case Rot():
                self._rot(operation)
            case CutPower():
                self._scheduler.cut_power()
        return None

    def _options(self):
        schedule, options = self._schedule, dict(self._schedule.retention)
        if schedule.incremental:
            options["incremental"] = True
        if schedule.is_tiered:
            options |= {"local": self._uri(self._task.process.host), "max_lag": schedule.max_lag}
        return options

    def _save(self, operation, uri):
        saver, where, options = checkpoint, uri, {}
        if self._manager:
            saver, where = self._manager, self._step
            options = {"metric": operation.metric, "rewind": operation.rewind}
        state = state_of(operation.number, self._schedule.incremental)
        # The processes share this interpreter's queue, where one would wait for another's save.
        if not operation.background or self._scheduler.has_background_save:
            saver.save(where, state, **options)
            return
        future = saver.save_async(where, state, **options)
        state["first"][:] = 0
        self._task.is_waiting.set()
        future.exception()
        self._task.is_waiting.clear()
        self._manager.wait() if self._manager else future.result()

    def _load(self, uri):
        if not self._manager:
            with contextlib.suppress(modfs.errors.NotFound):
                checkpoint.verify(uri)
                return 0, checkpoint.load(uri)
            return None
        found = self._manager.load_latest()
        self._step = found[0] if found else 0
        return found

    def _copy(self, tool, source, target):
        delete = tool == "sync --delete"
        if tool in ("copytree", "move"):
            getattr(modfs, tool)(source, target, durable=self._schedule.durable_copies)
        elif hasattr(modfs, "sync"):
            modfs.sync(source, target, delete=delete)
        else:  # Release 8cec030 has only the command, which does this.
            modfs.cli.sync.Sync(delete).run(source, target)

    def _link(self, place):
        source, target = self._simulation.root + SOURCE, self._simulation.root + place
        for directory, _, names in sorted(os.walk(source)):
            os.mkdir(copy := directory.replace(source, target, 1))
            for name in sorted(names):
                os.symlink(f"{directory}/{name}", f"{copy}/{name}")

    def _rot(self, operation):
        dice = self._scheduler.dice
        with self._scheduler.aside():
            if not (victim := self._judge.condemn(operation.place)):
                return
            directory = self._uri(operation.place) + victim.removeprefix(operation.place)
            index = modfs.read_bytes(f"{directory}/model.safetensors.index.json").decode()
            names = [name for name in modfs.listdir(directory) if name.endswith(operation.suffix)]
            name = dice.choice(sorted(n for n in names if n in index or n.endswith(".json")))
            uri = f"{directory}/{name}"
            data = modfs.read_bytes(uri)
            self._judge.condemn_sharers(operation.place, victim, name)
            if operation.harm == "delete":
                modfs.remove(uri)
            elif self._schedule.incremental and uri.startswith("disk:"):
                data = flipped(data, dice) if operation.harm == "flip" else data[:-1]
                self._simulation.rot_in_place(f"{victim}/{name}", data)
            else:
                data = flipped(data, dice) if operation.harm == "flip" else data[:-1]
                modfs.write_bytes(uri, data)
            self._simulation.drive.sync_all()
        self._say(f"  {operation.harm} {victim}/{name}")

    def _uri(self, place):
        return uri_of(self._schedule, self._task.name, place)

    # The trace.

    def _say(self, text):
        self._scheduler.trace.append(Line(self._task.name, text))

    def _describe(self, operation):
        place, is_run = operation.place, self._schedule.is_run
        match operation:
            case Save(number=number, metric=metric):
                words = [f"{'save_async' if operation.background else 'save'} #{number} to {place}"]
                words += [f"step {self._step}"] if is_run else []
                words += [f"metric {metric}"] if is_run and metric else []
                return ", ".join(words + (["rewind"] if operation.rewind else []))
            case Load():
                host = f" on {self._task.process.host}" * self._schedule.is_tiered
                return f"{'load_latest' if is_run else 'verify and load'} {place}{host}"
            case Copy():
                return f"{operation.tool} {operation.origin} {place}"
            case Link():
                return f"cp -rs {SOURCE} {place}"
            case CutPower():
                return "cut the power"
            case Outage(calls=calls):
                return f"the bucket is down for {calls} calls"
            case FillDisk(files=files):
                return f"the disk has room for {files} files"
            case Wait():
                return "wait"
        verbs = {Claim: "claim", Collect: "gc", MakeDirectory: "mkdir", Rot: "rot in"}
        return f"{verbs[type(operation)]} {place}"

    def _report(self, operation, outcome):
        if isinstance(outcome, Exception):
            return f"raises {type(outcome).__name__}: {outcome}".replace(self._simulation.root, "")
        if not isinstance(operation, Load):
            return "returns"
        return f"returns save #{outcome[1].get('save')}" if outcome else "finds nothing"
