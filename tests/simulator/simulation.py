"""Playing one schedule, from empty stores to a verdict."""

import itertools
import os
from dataclasses import replace
from typing import NamedTuple

from tests.simulator.actors import Actor
from tests.simulator.auditor import Auditor
from tests.simulator.chance import WITH_OPTIONS, Chance, ChanceWithOptions
from tests.simulator.environment import governed_by
from tests.simulator.invariants import Judge, Violation
from tests.simulator.power import Drive
from tests.simulator.schedule import BACKUP, SOURCE, Load, Process, Save, Schedule, Wait
from tests.simulator.scheduler import Line, Scheduler
from tests.simulator.stores import Stores
from tests.simulator.tiers import TieredJudge

_LAST_NUMBERS = {SOURCE: 900, BACKUP: 910}


class Result(NamedTuple):
    schedule: Schedule
    """With the events that took place, so that it can be played again."""
    trace: list[Line]
    violation: Violation | None


def explore(seed, root):
    """Play the schedule that a seed draws. `root` comes from `laboratory`."""
    chance = Chance(seed) if seed < WITH_OPTIONS else ChanceWithOptions(seed)
    return Simulation(chance.schedule, chance.event_at, root).play()


def replay(schedule, root):
    return Simulation(schedule, lambda point, *_: schedule.events.get(point), root).play()


class Simulation:
    def __init__(self, schedule, choose, root):
        self.schedule, self.root = schedule, root
        self.scheduler = Scheduler(schedule.seed, choose)
        self.drive = Drive(root, self.scheduler)
        self._auditor = Auditor(schedule, self.scheduler)
        self.judge = (TieredJudge if schedule.is_tiered else Judge)(schedule, self._auditor)
        self._stores = Stores(self.scheduler, schedule, root)
        self._is_audited = True
        self._stores.after_change = self._after_change
        self.scheduler.before_switch = self._audit_in_mid_call

    def play(self):
        violation = None
        with self._stores.mounted(), self.drive.attached(), governed_by(self.scheduler):
            try:
                for _, wave in itertools.groupby(self.schedule.processes, lambda p: p.wave):
                    self._run(list(wave))
                self.scheduler.choose = lambda *_: None
                for place in sorted(self.judge.watched):
                    self._recover(place)
            except Violation as found:
                violation = found
        played = replace(self.schedule, events=self.scheduler.events)
        return Result(played, self.scheduler.trace, violation)

    def rot_in_place(self, path, data):
        """Change a file on the disk under all its names, and leave its date as it was."""
        before = os.stat(self.root + path)
        with open(self.root + path, "wb") as file:
            file.write(data)
        os.utime(self.root + path, ns=(before.st_atime_ns, before.st_mtime_ns))
        self._auditor.forget("")

    def _run(self, processes):
        self.scheduler.run(processes, lambda task: Actor(self, task).act())
        if self.scheduler.is_power_off:
            self.scheduler.is_power_off = False
            self.scheduler.trace += (Line("power", loss) for loss in self.drive.lose_power())
            self._auditor.forget("")
            self.judge.note_power_cut()
        self.judge.audit()
        self._is_audited = True

    def _recover(self, place):
        """See that a place is what it seems, and that a job can carry on there."""
        if place == BACKUP and self._auditor.latest(place) is None:
            return
        opinion = self.judge.opinion_of(place)
        self._stores.listing_order = ~self._stores.listing_order
        self._auditor.forget(place)
        self.judge.check_same_opinion(place, opinion)
        if place == SOURCE:
            self.judge.check_no_false_damage()
        metrics = self.judge.metrics_of(place)
        number = _LAST_NUMBERS[place]
        if self.schedule.is_tiered:
            operations = Load(number=number + 1), Save(number=number), Wait(number=number + 2)
        elif place == SOURCE:
            operations = (Save(number=number, stride=None),)
        else:
            self.judge.watched.remove(BACKUP)
            operations = Load(number=number + 1, place=place), Save(number=number, place=place)
        self._run([Process(f"{place[1:]}-heir", 0, operations)])
        self.judge.check_recovery(place, metrics)

    def _after_change(self, call, paths):
        task = self.scheduler.current
        is_shard = call == "commit" and paths.endswith(".safetensors")
        if is_shard and task and isinstance(task.attempt.operation, Save):
            return  # A save's new shard counts only once an index names it.
        self._is_audited = False
        for path in paths.split():
            self._auditor.forget(path)
        if self.judge.has_links:
            self._auditor.forget(SOURCE)
        if self.schedule.watchful and task and not task.is_dead:
            self._audit_in_mid_call()

    def _audit_in_mid_call(self):
        if self._is_audited:
            return
        self._is_audited = True
        try:
            self.judge.audit()
        except Exception as failure:
            self.scheduler.stop(failure)
