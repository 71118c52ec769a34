"""Drawing a schedule from a seed: the cast beforehand, and the events as the calls are made."""

import itertools
import random
from dataclasses import replace

from tests.simulator.schedule import (
    BACKUP,
    HOSTS,
    LINKED,
    SOURCE,
    Claim,
    Collect,
    Copy,
    CutPower,
    Event,
    Fault,
    FillDisk,
    Link,
    Load,
    MakeDirectory,
    Outage,
    Process,
    Rot,
    Save,
    Schedule,
    Wait,
)

RETENTIONS = (
    None,
    None,
    None,
    {},
    {"keep_last": 1},
    {"keep_last": 1},
    {"keep_last": 2},
    {"keep_every": 2},
    {"keep_best": 1},
    {"keep_last": 1, "keep_every": 3, "keep_best": 1},
)
HARMS = (
    ("flip", ".safetensors"),
    ("truncate", ".safetensors"),
    ("delete", ".safetensors"),
    ("flip", ".index.json"),
)
WITH_OPTIONS = 1_000_000
"""From this seed on, managers save incrementally, or have a local tier, or both."""
COPY_TOOLS = ("sync", "sync --delete", "copytree")
MISHAPS = tuple(fault for fault in Fault if fault is not Fault.PAUSE)


class Chance:
    """The choices of one seed.

    Each seed takes only some kinds of fault and of actor. With all of them at once, few operations
    would get far enough to meet one another.
    """

    retentions = RETENTIONS

    def __init__(self, seed):
        self._random = dice = random.Random(seed)
        self._numbers = itertools.count(1)
        self._mishaps = dice.sample(MISHAPS, dice.randint(1, 3))
        self._mishap_rate = dice.choice([0.02, 0.05, 0.1])
        self._pause_rate = dice.choice([0.01, 0.04, 0.15])
        self._has_flipped = set()
        self._retention = dice.choice(self.retentions)
        self._strides = dice.choice([(1,), (1, 1, 2, 0), (1, 1, 0, -1), (2, 0, -1, -2)])
        self._stores = dice.choices(["flat", "disk"], k=2)
        self._has_power_cuts = Fault.POWER_CUT in self._mishaps and "disk" in self._stores
        if not self._has_power_cuts and Fault.POWER_CUT in self._mishaps:
            self._mishaps[self._mishaps.index(Fault.POWER_CUT)] = Fault.KILL
        processes = [
            Process(f"{role}{wave}{letter}", wave, tuple(operations))
            for wave, cast in enumerate(self._waves(), 1)
            for letter, (role, operations) in zip("abcdefgh", cast, strict=False)
        ]
        self.schedule = Schedule(
            seed,
            *self._stores,
            self._retention,
            tuple(processes),
            durable_copies=self._has_power_cuts or self._happens(0.5),
            native_copies=self._happens(0.3),
            watchful=self._happens(0.08),
        )

    def event_at(self, point, process, possible, others):
        """Say what befalls a call, if anything. `others` are the processes that could run."""
        fault = self._random.choice(self._mishaps)
        # Most calls only look, and the moments around a change are those that matter.
        weight = 2 if Fault.LOST_REPLY in possible or fault is Fault.FLIP else 0.4
        if fault not in possible or not self._happens(self._mishap_rate * weight):
            fault = Fault.PAUSE
            rate = 0.3 if point.call == "begin" else self._pause_rate * weight
            if not (others and fault in possible and self._happens(rate)):
                return None
        if fault is Fault.FLIP:
            if process in self._has_flipped:  # Two bad reads are fair evidence of damage.
                return None
            self._has_flipped.add(process)
        return Event(fault, self._random.choice(others) if others else None)

    # The cast.

    def _waves(self):
        has_backup = self._happens(0.45)
        if self._happens(0.1):
            yield [("user", [self._new(MakeDirectory)])]
        if self._happens(0.85):
            yield [("job", self._job())]
        for _ in range(1 + self._happens(0.25)):
            if has_backup and self._happens(0.6):
                yield [("copier", self._copier())]
            yield self._crowd(has_backup)
            if self._has_power_cuts and self._happens(0.5):
                yield [("world", [self._new(CutPower)])]
        if self._happens(0.3 if has_backup else 0.05):
            harm, suffix = self._random.choice(HARMS)
            yield [("world", [self._new(Rot, harm=harm, suffix=suffix)])]
        if self._stores[0] == "disk" and self._happens(0.15):
            yield [("user", self._work_on_links(has_backup))]
        if has_backup:
            yield [("copier", self._copier((*COPY_TOOLS, "move")))]
        if self._has_power_cuts:
            yield [("world", [self._new(CutPower)])]

    def _crowd(self, has_backup):
        jobs = [self._job()]
        if self._happens(0.15):  # Ranks that forgot `group=` all do the same.
            jobs.append([self._twin(operation) for operation in jobs[0]])
        elif self._happens(0.5):
            jobs.append(self._job())
        cast = [("job", job) for job in jobs]
        if self._happens(0.4):
            cast.append(("reader", [self._new(Load) for _ in range(self._random.randint(1, 2))]))
        if self._happens(0.7 if Fault.STALL in self._mishaps else 0.15):
            place = BACKUP if has_backup and self._happens(0.3) else SOURCE
            cast.append(("gc", [self._new(Collect, place=place)]))
        if has_backup and self._happens(0.5):
            cast.append(("copier", self._copier()))
        self._random.shuffle(cast)
        return cast

    def _job(self):
        if self._retention is None:
            return [self._save() for _ in range(self._random.randint(1, 2))]
        operations = [self._new(Load)] if self._happens(0.9) else []
        for _ in range(self._random.choice([1, 1, 2, 2, 3])):
            if self._happens(0.15):
                operations.append(self._new(self._random.choice([Claim, Claim, Load])))
            operations.append(self._save())
        return operations

    def _save(self, place=SOURCE):
        stride = self._random.choice(self._strides)
        return self._new(
            Save,
            place=place,
            stride=stride,
            metric=self._random.choice([None, 1, 2, 3, 4]),
            rewind=stride < 0 and self._retention is not None,
            background=self._happens(0.1),
        )

    def _copier(self, tools=COPY_TOOLS):
        return [self._new(Copy, tool=self._random.choice(tools))]

    def _work_on_links(self, has_backup):
        work = [self._save(LINKED), self._save(LINKED), self._new(Collect, place=LINKED)]
        if has_backup:
            tool = self._random.choice(COPY_TOOLS)
            work.append(self._new(Copy, tool=tool, origin=BACKUP, place=LINKED))
        return [self._new(Link), self._new(Load, place=LINKED), *self._random.sample(work, 2)]

    def _twin(self, operation):
        return type(operation)(**vars(operation) | {"number": next(self._numbers)})

    def _new(self, kind, **fields):
        return kind(number=next(self._numbers), **fields)

    def _happens(self, probability):
        return self._random.random() < probability


class ChanceWithOptions(Chance):
    retentions = (*RETENTIONS[3:], {"keep_last": 2}, {"keep_last": 3})

    def __init__(self, seed):
        dice = random.Random(f"options {seed}")
        self._is_incremental, self._is_tiered = dice.choice(
            [(1, 0), (1, 0), (0, 1), (0, 1), (1, 1)]
        )
        super().__init__(seed)
        processes = self.schedule.processes
        self.schedule = replace(
            self.schedule,
            processes=tuple(p._replace(host=dice.choices(HOSTS, [3, 1])[0]) for p in processes),
            incremental=bool(self._is_incremental),
            max_lag=dice.choice([0, 1, 2, 2, 2]) if self._is_tiered else None,
        )

    def _waves(self):
        if self._is_incremental:  # Only a run's fourth save can clone.
            yield [("job", [self._new(Save) for _ in range(3)])]
        if not self._is_tiered:
            yield from super()._waves()
            return
        for _ in range(self._random.randint(2, 3)):
            yield self._crowd(has_backup=False) if self._happens(0.4) else [("job", self._job())]
            if self._has_power_cuts and self._happens(0.5):
                yield [("world", [self._new(CutPower)])]

    def _job(self):
        operations = []
        for operation in super()._job():
            if self._is_tiered and self._happens(0.15):
                operations.append(self._new(Outage, calls=self._random.randint(1, 6)))
            elif self._is_tiered and self._happens(0.1):
                operations.append(self._new(FillDisk, files=self._random.randint(0, 5)))
            operations.append(operation)
            if self._is_tiered and self._happens(0.3):
                operations.append(self._new(Wait))
        if self._happens(0.15):  # The next save but one would clone what has rotted.
            harm, suffix = self._random.choice(HARMS)
            place = self._random.choice([SOURCE, HOSTS[0]]) if self._is_tiered else SOURCE
            operations.append(self._new(Rot, harm=harm, suffix=suffix, place=place))
            operations += [self._new(Save), self._new(Save)]
        return operations
