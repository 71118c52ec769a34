"""A run has one writer, and a job that was replaced harms nothing."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest

import modfs
from modfs import Capability, checkpoint
from modfs.checkpoint import Manager
from modfs.errors import FailedPrecondition, Unavailable
from modfs.files.location import locate
from modfs_conformance import faults
from tests.checkpoint.manager.support import CLAIMS, Job, before, meanwhile, on_disk, stalls, state
from tests.checkpoint.support import INDEX, assert_same, flip

pytestmark = pytest.mark.filterwarnings("ignore:skipping step", "ignore:step .* is saved, but")


def files(root):
    return {f"{d}/{n}": modfs.read_bytes(f"{d}/{n}") for d, _, ns in modfs.walk(root) for n in ns}


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_a_replaced_job_is_told_who_took_over_and_changes_nothing(root, call):
    old, new = Job(root, keep_last=1), Job(root, keep_last=1)
    old.save(1, state(1))
    new.save(2, state(2))
    held = files(root)
    for step, rewind in (3, False), (2, False), (1, True):
        with pytest.raises(FailedPrecondition, match=f"process {new.pid} on host .* taken over"):  # noqa: PT012
            getattr(old, call)(step, state(-1), rewind=rewind)
            old.wait()
    assert files(root) == held


@pytest.mark.parametrize("call", ["load_latest", "claim"])
def test_a_replaced_job_saves_again_once_it_resumes_or_claims(root, call):
    old, new = Job(root), Job(root)
    old.save(1, state(1))
    new.save(2, state(2))
    assert old.steps() == [1, 2]
    with pytest.raises(FailedPrecondition, match="taken over"):
        old.save(3, state(3))
    getattr(old, call)()
    old.save(3, state(3))
    with pytest.raises(FailedPrecondition, match="taken over"):
        new.save(4, state(4))
    assert Manager(root).steps() == [1, 2, 3]


def test_readers_and_refused_saves_replace_nobody(root):
    writer, other = Job(root), Job(root)
    writer.save(5, state(5))
    assert (other.load_latest()[0], other.steps()) == (5, [5])
    with pytest.raises(FailedPrecondition, match="step 5 exists"):
        other.save(1, state(1))
    writer.save(6, state(6))


def test_managers_of_one_process_take_turns(root):
    first, second = Manager(root, keep_last=2), Manager(root, keep_last=2)
    for step in range(1, 6):
        (first, second)[step % 2].save(step, state(step))
    first.save(4, state(-4), rewind=True)
    second.save(6, state(6))
    assert on_disk(root) == [4, 6]
    assert checkpoint.load(f"{root}/step-4")["n"] == -4


RANK = """
import sys
from modfs import checkpoint, errors

manager = checkpoint.Manager(sys.argv[1])
print(manager.load_latest(), flush=True)
name = input()
try:
    manager.save(1, name)
except errors.FailedPrecondition as error:
    print("group=" in str(error))
else:
    print(name)
"""


@pytest.mark.parametrize("root", ["file", "gs"], indirect=True)
def test_of_ranks_that_forgot_their_group_exactly_one_saves(root):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, root], **pipes) for _ in range(4)]
    assert [rank.stdout.readline() for rank in ranks] == ["None\n"] * 4
    for number, rank in enumerate(ranks):
        print(f"rank {number}", file=rank.stdin, flush=True)
    said = sorted(rank.communicate(timeout=60)[0].strip() for rank in ranks)
    assert said == ["True"] * 3 + [Manager(root).load_latest()[1]]


def test_a_forked_child_is_another_job(file_root, run_python):
    program = """
import os, sys
from modfs import checkpoint, errors

manager = checkpoint.Manager(sys.argv[1])
manager.save(1, 1)
for step in 2, 3:
    if not os.fork():
        manager.save(step, step)
        os._exit(0)
    os.wait()
try:
    manager.save(4, 4)
except errors.FailedPrecondition:
    print(manager.steps())
"""
    assert run_python(program, file_root) == "[1, 2, 3]\n"


@pytest.mark.parametrize("root", ["file", "memory"], indirect=True)
@pytest.mark.parametrize("theirs", [15, 20, 30], ids="new job saves {}".format)
@pytest.mark.parametrize("ours", [5, 10, 20], ids="old job saves {}".format)
def test_a_job_that_is_replaced_at_any_moment_of_a_save_undoes_nothing(root, ours, theirs):
    def prepare(place):
        old, new = Job(place, keep_last=1), Job(place, keep_last=1)
        old.save(10, state(10))

        def take_over():
            new.claim()
            new.save(theirs, state(-theirs), rewind=True)

        def judge(outcome):
            assert outcome is None or "taken over" in str(outcome)
            assert_same(Job(place).load_latest(), (theirs, state(-theirs)))
            new.save(40, state(40))
            assert [n for n in on_disk(place) if modfs.listdir(f"{place}/step-{n}")] == [40]

        return lambda: old.save(ours, state(ours), rewind=True), take_over, judge

    stalls(root, prepare)


@pytest.mark.parametrize("step", [10, 20])
def test_a_step_that_lands_after_the_takeover_is_not_acknowledged(root, step):
    old, new = Job(root), Job(root)
    old.save(10, state(10))
    with meanwhile(root, before("commit", INDEX), new.claim):  # noqa: SIM117
        with pytest.raises(FailedPrecondition, match="taken over"):
            old.save(step, state(-1))
    # A stray is never resumed from, but a step that it saved over is all that there is.
    assert_same(new.load_latest(), (10, state(-1 if step == 10 else 10)))
    new.save(15, state(15))
    assert on_disk(root) == [10, 15]


def test_a_replaced_jobs_step_is_resumed_from_if_there_is_no_other(root):
    old, new = Job(root), Job(root)
    with meanwhile(root, before("commit", INDEX), new.claim), pytest.raises(FailedPrecondition):
        old.save(10, state(10))
    assert_same(new.load_latest(), (10, state(10)))


def test_a_stray_is_not_resumed_from_by_anyone_and_the_next_job_deletes_it(root):
    old, new = Job(root), Job(root)
    old.save(10, state(10))
    old.save(20, state(20))
    modfs.move(f"{root}/step-20", f"{root}/on-its-way")
    new.save(15, state(15))
    modfs.move(f"{root}/on-its-way", f"{root}/step-20")
    assert (Job(root).load_latest()[0], Job(root).steps()) == (15, [10, 15])
    Job(root).save(16, state(16))
    assert on_disk(root) == [10, 15, 16]


def test_a_step_of_another_run_makes_no_step_a_stray(root):
    for step in 1, 2, 3:
        Job(f"{root}/other").save(step, state(step))
    Job(f"{root}/run").save(9, state(9))
    modfs.copytree(f"{root}/other/step-3", f"{root}/run/step-3")
    for step in 10, 11, 12:
        Job(f"{root}/run").save(step, state(step))
    assert Manager(f"{root}/run").steps() == [3, 9, 10, 11, 12]


def test_steps_that_are_restored_from_a_backup_are_no_strays(root):
    run, backup = f"{root}/run", f"{root}/backup"
    Job(run).save(10, state(10))
    modfs.copytree(run, backup)
    job = Job(run, keep_last=1)
    job.save(30, state(30))
    modfs.rmtree(f"{run}/step-30")
    modfs.copytree(backup, run)
    assert job.load_latest()[0] == 10
    with pytest.raises(FailedPrecondition, match="step 10 exists"):
        job.save(1, state(1))


def test_runs_that_are_copied_into_one_directory_void_none_of_each_others_steps(root):
    for place, step in ("a", 10), ("a", 20), ("b", 30):
        Job(f"{root}/{place}").save(step, state(step))
    with warnings.catch_warnings(action="error"):
        for place in "ab":
            modfs.copytree(f"{root}/{place}", f"{root}/archive")
    job = Job(f"{root}/archive")
    assert job.load_latest()[0] == 30
    job.save(40, state(40))
    assert on_disk(f"{root}/archive") == [10, 20, 30, 40]


def test_a_manager_goes_on_with_a_run_that_its_process_began_again(file_root):
    Job(file_root).save(1, state(1))
    manager = Manager(file_root, keep_last=2)
    manager.save(2, state(2))
    shutil.rmtree(file_root)
    Manager(file_root).save(0, state(0))
    for step in 3, 4:
        manager.save(step, state(step))
    assert manager.steps() == on_disk(file_root) == [3, 4]


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_run_goes_on_whole_without_its_claims(root, loss):
    for step in 1, 2:
        Job(root).save(step, state(step))
    for claim in modfs.glob(f"{root}/{CLAIMS}/*"):
        modfs.remove(claim) if loss == "deleted" else flip(claim, 40)
    job = Job(root)
    assert job.load_latest()[0] == 2
    job.save(3, state(3))
    job.save(4, state(4))
    assert Manager(root).steps() == [1, 2, 3, 4]


def test_a_manager_outlives_the_deletion_of_its_run_but_not_a_new_one(file_root):
    job = Job(file_root)
    job.save(5, state(5))
    shutil.rmtree(file_root)
    job.save(1, state(1))
    shutil.rmtree(file_root)
    Job(file_root).save(1, state(-1))
    with pytest.raises(FailedPrecondition, match="taken over"):
        job.save(2, state(2))


def test_a_claim_whose_reply_is_lost_is_still_the_jobs_own(root):
    with faults.inject(root) as calls:
        Job(f"{root}/trial").claim()
    at = 1 + calls.index(next(call for call in calls if call.method == "commit"))
    modfs.rmtree(f"{root}/trial")
    job = Job(f"{root}/trial")
    with faults.inject(root, faults.Fail(at=at, after=True)), pytest.raises(Unavailable):
        job.claim()
    job.save(1, state(1))
    assert modfs.listdir(f"{root}/trial/{CLAIMS}") == ["1.json"]


def test_while_the_claims_cannot_be_seen_nothing_is_committed_or_deleted(root):
    def unreachable():
        raise Unavailable("no answer")

    for check in range(3):
        job, checks = Job(place := f"{root}/{check}", keep_last=1), iter(range(9))
        job.save(1, state(1))

        def moment(_, call):
            return call.path.endswith(CLAIMS) and next(checks) == check  # noqa: B023

        with meanwhile(root, moment, unreachable), pytest.raises(Unavailable):
            job.save(2, state(2))
        assert Manager(place).steps() == ([1, 2] if check == 2 else [1])


def test_a_store_without_exclusive_creation_has_no_fence(memory_root, monkeypatch):
    fs = locate(memory_root).fs
    lacking = Capability.EXCLUSIVE_CREATE | Capability.CONDITIONAL_WRITE
    monkeypatch.setattr(fs, "capabilities", fs.capabilities & ~lacking)
    jobs = Job(memory_root, keep_last=3), Job(memory_root, keep_last=3)
    with warnings.catch_warnings(action="error"):
        for step in range(6):
            jobs[step % 2].save(step, state(step))
    assert on_disk(memory_root) == [3, 4, 5]
    with pytest.warns(RuntimeWarning, match="stops no other job"):
        jobs[0].claim()


def test_the_index_holds_the_epoch_and_token_of_the_documented_claim(file_root):
    Manager(file_root).save(7, state(7))
    claim = json.loads(modfs.read_bytes(f"{file_root}/{CLAIMS}/1.json"))
    stamp = json.loads(modfs.read_bytes(f"{file_root}/step-7/{INDEX}"))["modfs"]["stamp"]
    assert (claim["format"], claim["floor"], claim["pid"]) == (1, 7, os.getpid())
    assert (stamp["epoch"], stamp["token"], stamp["step"]) == (1, claim["token"], 7)
