"""A training run on each server: killed, resumed, pruned and replaced."""

import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint import Manager
from modfs.errors import FailedPrecondition
from modfs_conformance.faults import inject
from tests.checkpoint.manager.support import Job, on_disk
from tests.checkpoint.manager.test_incremental import cloned
from tests.servers.faults import AtRandom
from tests.servers.relay import passes

pytestmark = [pytest.mark.servers, pytest.mark.filterwarnings("ignore:skipping step")]

WEIGHTS = 1_200_000
"""Enough for a shard to go in parts."""

TRAINER = f"""
import sys
import numpy as np
import modfs

manager = modfs.checkpoint.Manager(sys.argv[1], keep_last=1)
modfs.capabilities(sys.argv[1])
step, _ = manager.load_latest()
print(flush=True)
input()
manager.save(step + 1, {{"weights": np.arange({WEIGHTS}) + step + 1, "step": step + 1}})
"""


def state(step, size=WEIGHTS):
    return {"weights": np.arange(size) + step, "step": step}


def assert_resumes(root, *steps, size=WEIGHTS):
    step, loaded = Manager(root).load_latest()
    assert step in steps
    np.testing.assert_equal(loaded, state(step, size))
    return step


def train_until_killed(relay, root, changes):
    """Save one step in a process that dies once so many of its changes have reached the server."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINER, root], **pipes) as trainer:

        def kill(request, forward):
            forward(request)
            trainer.kill()
            trainer.wait()

        trainer.stdout.readline()
        relay.on("^(PUT|POST|DELETE)", *[passes] * (changes - 1), kill)
        trainer.communicate(b"\n", timeout=120)
    relay.clear()
    assert trainer.returncode in (0, -signal.SIGKILL)
    return trainer.returncode != 0


def test_run_that_is_killed_after_any_change_resumes_and_is_pruned(relay, root):
    outcomes = set()
    for changes in itertools.count(1):
        run = f"{root}/{changes}"
        Manager(run).save(1, state(1))
        if not train_until_killed(relay, run, changes):
            break
        step = assert_resumes(run, 1, 2)
        outcomes.add(step)
        with Manager(run, keep_last=1) as manager:
            manager.save(step + 1, state(step + 1, 9))
            manager.save(4, state(4, 9))
        assert_resumes(run, 4, size=9)
        assert on_disk(run) == [4], f"killed after {changes} changes"
    assert outcomes == {1, 2}
    assert_resumes(run, 2)


def test_run_keeps_what_its_options_say_on_a_bad_network(server, relay, root, monkeypatch):
    monkeypatch.setattr(relay, "otherwise", faults := AtRandom(0.1, seed=0, stall=0.01))
    with Manager(root, keep_last=2, keep_every=5, keep_best=1) as manager:
        for step in range(1, 13):
            manager.save_async(step, state(step), metric=abs(step - 3))
    assert faults.struck
    keys = server.objects(f"{root.rpartition('/')[2]}/step-")
    assert {int(key.partition("/")[0]) for key in keys} == {3, 5, 10, 11, 12}
    for step in 3, 5, 10, 11, 12:
        np.testing.assert_equal(checkpoint.load(f"{root}/step-{step}"), state(step))


@pytest.mark.parametrize("tiered", [False, True])
def test_frozen_weights_are_cloned_on_the_server(root, tmp_path, tiered):
    frozen = np.arange(2_200_000)
    options = {"local": tmp_path, "max_lag": 0} if tiered else {}
    with Manager(root, incremental=True, keep_last=2, **options) as manager:
        for step in 1, 2, 3:
            manager.save(step, {"frozen": frozen, **state(step, 9)})
        with inject(root) as calls:
            manager.save(4, {"frozen": frozen, **state(4, 9)})
    (clone,) = cloned(root, 4)
    assert {call.method for call in calls if clone.endswith(call.path)} <= {"stat", "list_dir"}
    np.testing.assert_equal(Manager(root).load_latest(), (4, {"frozen": frozen, **state(4, 9)}))


def test_damaged_step_is_passed_over(root):
    with Manager(root) as manager:
        manager.save(1, state(1))
        manager.save(2, state(2))
    (shard,) = modfs.glob(f"{root}/step-2/*.safetensors")
    damaged = bytearray(modfs.read_bytes(shard))
    damaged[len(damaged) // 2] ^= 1
    modfs.write_bytes(shard, damaged)
    with pytest.warns(RuntimeWarning, match="skipping step 2"):
        assert_resumes(root, 1)


def test_replaced_job_is_refused_and_changes_nothing(server, root):
    old, new = Job(root, keep_last=1), Job(root, keep_last=1)
    old.save(1, state(1, 9))
    new.save(2, state(2, 9))
    held = server.objects(prefix := root.rpartition("/")[2])
    for step in 2, 3:
        with pytest.raises(FailedPrecondition, match="taken over"):
            old.save(step, state(-1, 9))
    assert server.objects(prefix) == held
    assert_resumes(root, 2, size=9)


def test_job_that_is_replaced_in_the_middle_of_a_save_does_not_commit_it(relay, root):
    old = Manager(root, keep_last=1)
    old.save(1, state(1))

    def take_over(request, forward):
        subprocess.run([sys.executable, "-c", TRAINER, root], input=b"\n", check=True, timeout=120)
        return forward(request)

    relay.on(r"^(PUT|POST) .*\.safetensors", take_over)
    with pytest.raises(FailedPrecondition, match="taken over"):
        old.save(3, state(-1, 9))
    assert relay.is_spent
    assert_resumes(root, 2)
