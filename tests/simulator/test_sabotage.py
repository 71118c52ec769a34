"""Each invariant can fail: a schedule that passes is refused once modfs is made to misbehave."""

import contextlib
import itertools
import os
from dataclasses import replace

import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint import Manager
from modfs.checkpoint.manager.survey import Survey
from modfs.checkpoint.manager.tiers.backlog import Backlog
from modfs.checkpoint.manager.tiers.run import TieredRun
from modfs.checkpoint.saving.incremental import cloning
from modfs.errors import Unavailable
from modfs_posix import system
from tests.simulator.invariants import Invariant
from tests.simulator.report import report
from tests.simulator.schedule import (
    HOSTS,
    LINKED,
    Copy,
    CutPower,
    Event,
    Fault,
    Link,
    Load,
    Point,
    Process,
    Rot,
    Save,
    Schedule,
    Wait,
)
from tests.simulator.shrinking import shrink
from tests.simulator.simulation import explore, replay

SAVE, LOAD_LATEST, STEPS, INIT = Manager.save, Manager.load_latest, Manager.steps, Manager.__init__
PLAIN_SAVE, LOAD, COPYTREE = checkpoint.save, checkpoint.load, modfs.copytree
RUN = "disk://saboteur/source"


def schedule_of(retention, *operations, **fields):
    """Give each operation a process of its own, except that a run's saves share one."""
    numbered = [kind(number=n, **given) for n, (kind, given) in enumerate(operations, 1)]
    groups = itertools.groupby(numbered, lambda operation: (type(operation), operation.place))
    processes = [Process(f"p{n}", n, tuple(group)) for n, (_, group) in enumerate(groups)]
    return Schedule(0, "disk", "disk", retention, tuple(processes), **fields)


def delete_the_step_before(self, step, *arguments, **keywords):
    SAVE(self, step, *arguments, **keywords)
    if step > 1:
        modfs.rmtree(f"{RUN}/step-{step - 1}")


def clear_the_way_first(uri, state):
    if modfs.exists(uri):
        modfs.rmtree(uri)
    PLAIN_SAVE(uri, state)


def resume_from_the_oldest(self):
    return LOAD_LATEST(self) and (STEPS(self)[0], LOAD(f"{RUN}/step-{STEPS(self)[0]}"))


def mix_two_saves(uri):
    return LOAD(uri) | {"second": LOAD(uri)["second"] - 1}


def copy_all_but_the_newest(source, target, **keywords):
    COPYTREE(f"{source}/step-1", f"{target}/step-1", parents=True, **keywords)


def save_to_the_original(uri, state):
    PLAIN_SAVE(uri.replace(LINKED, "/source"), state)


def trust_the_listing(self):
    (first, *_) = modfs.files.location.locate(RUN).list_dir()
    return [*STEPS(self), first.name]


def refuse(*arguments, **keywords):
    raise Unavailable("for no reason")


save, load = (Save, {}), (Load, {})
SABOTAGE = {
    Invariant.SAVES_STAY: (schedule_of({}, save, save), Manager, "save", delete_the_step_before),
    Invariant.NEVER_EMPTIED: (
        schedule_of(None, save, save, watchful=True),
        checkpoint,
        "save",
        clear_the_way_first,
    ),
    Invariant.NEWEST_LOADS: (
        schedule_of({}, save, save),
        Manager,
        "load_latest",
        resume_from_the_oldest,
    ),
    Invariant.LOADS_WHOLE: (schedule_of(None, save), checkpoint, "load", mix_two_saves),
    Invariant.EVIDENCE_FIRST: (
        schedule_of({}, save, save),
        Manager,
        "steps",
        lambda self: STEPS(self)[1:],
    ),
    Invariant.COPIES_RESUME: (
        schedule_of({}, save, save, (Copy, {"tool": "copytree"})),
        modfs,
        "copytree",
        copy_all_but_the_newest,
    ),
    Invariant.LINKS_ISOLATE: (
        schedule_of(None, save, (Link, {}), (Save, {"place": LINKED})),
        checkpoint,
        "save",
        save_to_the_original,
    ),
    Invariant.RUNS_RECOVER: (
        schedule_of({"keep_last": 1}, save, save),
        Manager,
        "__init__",
        lambda self, uri, **options: INIT(self, uri),
    ),
    Invariant.ORDER_IS_MOOT: (
        schedule_of({}, save, save, save),
        Manager,
        "steps",
        trust_the_listing,
    ),
    Invariant.NO_NEEDLESS_FAILURE: (schedule_of({}, save), Manager, "save", refuse),
}


def broken_by(schedule, disk):
    violation = replay(schedule, disk).violation
    return violation and violation.invariant


@pytest.mark.parametrize("invariant", Invariant)
def test_sabotage_breaks_the_invariant_that_it_should(invariant, disk):
    schedule, *sabotage = SABOTAGE[invariant]
    assert broken_by(schedule, disk) is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*sabotage)
        assert broken_by(schedule, disk) is invariant


def on_hosts(*jobs):
    """Give each job a wave of its own. A job is its host, and then its operations."""
    numbers = itertools.count(1)
    processes = [
        Process(f"p{n}", n, tuple(kind(number=next(numbers), **given) for kind, given in job), host)
        for n, (host, *job) in enumerate(jobs)
    ]
    return Schedule(0, "flat", "flat", {}, tuple(processes), max_lag=2)


rot, wait = (Rot, {"harm": "flip", "suffix": "4.safetensors"}), (Wait, {})
SABOTAGED_OPTIONS = {
    "clones rot": (
        replace(
            schedule_of({}),
            processes=on_hosts((HOSTS[0], *[save] * 4, rot, save, save)).processes,
            incremental=True,
        ),
        (cloning._StillShard, "_equals_memory", lambda self: True),
        Invariant.SAVES_STAY,
    ),
    "revives a lost host's steps": (
        on_hosts((HOSTS[0], save, wait, save, save), (HOSTS[1], load, save, wait)),
        (Survey, "disown", lambda self, save_ids: None),
        Invariant.NEWEST_LOADS,
    ),
    "waits for no upload": (
        on_hosts((HOSTS[0], save, wait)),
        (TieredRun, "wait", lambda self, wait_for_saves, team: None),
        Invariant.NEWEST_LOADS,
    ),
    "ignores the lag": (
        on_hosts((HOSTS[0], save, save, save)),
        (Backlog, "wait", lambda *arguments, **keywords: None),
        Invariant.SAVES_STAY,
    ),
}


@pytest.mark.parametrize("case", SABOTAGED_OPTIONS)
def test_sabotage_of_an_option_is_caught(case, disk):
    schedule, sabotage, invariant = SABOTAGED_OPTIONS[case]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backlog, "_start", lambda self: None)
        assert broken_by(schedule, disk) is None
        patch.setattr(*sabotage)
        assert broken_by(schedule, disk) is invariant


@pytest.mark.parametrize("skips", [os.path.isdir, os.path.isfile], ids=["directories", "files"])
def test_a_power_cut_finds_a_missing_fsync(skips, disk):
    schedules = [replace(schedule_of(None, save, (CutPower, {})), seed=n) for n in range(10)]
    assert {broken_by(schedule, disk) for schedule in schedules} == {None}
    sync_file = system.sync_file
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "sync_file", lambda fd: skips(fd) or sync_file(fd))
        assert Invariant.NEVER_EMPTIED in {broken_by(schedule, disk) for schedule in schedules}


def test_a_killed_process_cannot_clean_up(disk):
    def save_and_clean_up(uri, state):
        try:
            PLAIN_SAVE(uri, state)
        except BaseException:
            with contextlib.suppress(BaseException):
                modfs.rmtree(uri)
            os.unlink(f"{disk}/source/model.safetensors.index.json")

    kill = {Point(2, "commit", "/source/model.safetensors.index.json", 1): Event(Fault.KILL)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "save", save_and_clean_up)
        result = replay(schedule_of(None, save, save, events=kill), disk)
    assert result.schedule.events == kill
    assert result.violation is None


def test_the_search_finds_a_fault_and_shrinks_it_to_its_cause(disk):
    def swallow_errors(uri, state):
        with contextlib.suppress(Unavailable):
            PLAIN_SAVE(uri, state)

    def is_caught(result):
        return result.violation and result.violation.invariant is Invariant.SAVES_STAY

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "save", swallow_errors)
        results = (explore(seed, disk) for seed in range(300))
        caught = (r for r in results if is_caught(r) and not r.schedule.is_run)
        # Some need an earlier save as well, which their own then fails to replace.
        pairs = ((found, shrink(found, disk)) for found in caught)
        found, shrunk = next(pair for pair in pairs if len(pair[1].schedule.processes) == 1)
    (process,) = shrunk.schedule.processes
    (event,) = shrunk.schedule.events.values()
    assert [type(operation) for operation in process.operations] == [Save]
    assert len(shrunk.trace) < len(found.trace)
    assert f"<-- {event.fault.value}" in report(shrunk)
    assert report(shrunk).endswith(f"-m tests.simulator --seed {found.schedule.seed}")
