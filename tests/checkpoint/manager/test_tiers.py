import threading
import warnings
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint import Manager
from modfs.checkpoint.manager.tiers import backlog
from modfs.checkpoint.saving.incremental import dealing
from modfs.errors import (
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
    Unavailable,
)
from modfs_conformance import faults
from tests.checkpoint.manager import test_incremental as incremental
from tests.checkpoint.manager.support import Job, on_disk, run, state
from tests.checkpoint.ranks.threads import Threads
from tests.checkpoint.support import assert_same, flip, shards

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(backlog, "PAUSE", 0.01)


@pytest.fixture
def bucket(memory_root):
    return memory_root


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


def down(uri, error=Unavailable):
    return faults.inject(uri, faults.Fail(at=1, error=error, forever=True))


@contextmanager
def held_back():
    """Upload only when somebody waits, so that a manager which is dropped is as if killed."""
    with mock.patch.object(backlog.Backlog, "_start"):
        yield


def killed_owing(bucket, local, arrived, owed, **options):
    with held_back():
        manager = Manager(bucket, local=local, max_lag=9, **options)
        manager.load_latest()
        for step in (*arrived, *owed):
            manager.save(step, state(step))
            if step in arrived:
                manager.wait()


def resumed(bucket, local):
    step, found = Manager(bucket, local=local).load_latest()
    return step, found["n"]


def test_both_tiers_are_ordinary_runs_with_the_same_steps(root, local):
    bucket = f"{root}/run"
    with Manager(bucket, local=local, keep_every=2) as manager:
        for step in range(1, 6):
            manager.save(step, state(step))
        assert manager.steps() == [2, 4, 5]
    assert (on_disk(bucket), on_disk(local)) == ([2, 4, 5], [4, 5])
    assert modfs.read_bytes(f"{bucket}/step-5/{INDEX}") == (local / "step-5" / INDEX).read_bytes()
    for place in bucket, local:
        assert_same(Manager(place).load_latest(), (5, state(5)))


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_later_saves_ask_nothing_of_the_bucket(bucket, local, call):
    with held_back(), Manager(bucket, local=local) as manager:
        manager.save(1, state(1))
        with faults.inject(bucket) as calls:
            if future := getattr(manager, call)(2, state(2)):
                future.result()
        assert (calls, on_disk(local)) == ([], [1, 2])
    assert on_disk(bucket) == [1, 2]


def test_uploads_take_what_lasts_and_then_the_newest(bucket, local):
    options = {"keep_last": 3, "keep_every": 3, "keep_best": 1, "max_lag": 9}
    with held_back(), Manager(bucket, local=local, **options) as manager:
        for step, metric in enumerate([5, 1, 4, 3, 6], 1):
            manager.save(step, state(step), metric=metric)
        assert on_disk(local) == [1, 2, 3, 4, 5]
    assert (on_disk(bucket), on_disk(local)) == ([2, 3, 5], [4, 5])
    assert [info.metric for info in Manager(bucket).history()] == [1, 4, 6]


def test_step_that_was_saved_again_is_never_skipped(bucket, local):
    with held_back(), Manager(bucket, local=local, keep_last=2) as manager:
        manager.save(1, state(1))
        manager.wait()
        manager.save(1, state(-1))
        manager.save(2, state(2))
    assert checkpoint.load(f"{bucket}/step-1")["n"] == -1


def test_restart_resumes_locally_and_uploads_again(bucket, local):
    killed_owing(bucket, local, [1], [2, 3])
    with Manager(bucket, local=local) as manager:
        assert manager.load_latest()[0] == 3
        assert (manager.steps(), on_disk(bucket)) == ([1, 2, 3], [1])
        manager.save(4, state(4))
    assert on_disk(bucket) == [1, 2, 3, 4]


def test_restart_with_nothing_more_to_save_says_what_is_not_uploaded(bucket, local):
    killed_owing(bucket, local, [1], [2, 3, 4])
    manager = Manager(bucket, local=local)
    manager.load_latest()
    with pytest.warns(RuntimeWarning, match="step 4 is only in"):
        manager.close()
    with Manager(bucket, local=local) as manager:
        manager.claim()
    assert (on_disk(bucket), on_disk(local)) == ([1, 2, 3, 4], [3, 4])


@pytest.mark.parametrize("step", [2, 3, 5])
def test_host_that_comes_back_never_revives_what_another_went_back_on(bucket, local, step):
    killed_owing(bucket, local, [1], [2, 3])
    with Manager(bucket, local=local.with_name("other")) as manager:
        assert manager.load_latest()[0] == 1
        for number in range(2, step + 1):
            manager.save(number, state(-number))
    assert resumed(bucket, local) == (step, -step)
    with Manager(bucket, local=local) as manager:
        manager.save(step + 1, state(0))
    assert checkpoint.load(f"{bucket}/step-2")["n"] == -2
    assert on_disk(local) == [step + 1]


def test_saves_go_on_while_the_bucket_is_down_up_to_the_lag(bucket, local):
    manager = Manager(bucket, local=local)
    manager.claim()
    third = threading.Thread(target=manager.save, args=(3, state(3)))
    with warnings.catch_warnings(record=True, action="always") as seen:
        with down(bucket) as calls:
            manager.save(1, state(1))
            manager.save(2, state(2))
            third.start()
            while len(calls) < 20 or not seen:
                third.join(0.01)
                assert third.is_alive()
        third.join()
        manager.close()
    assert "step 1 is only on the local disk so far" in str(seen[0].message)
    assert on_disk(bucket) == [1, 2, 3]


@pytest.mark.parametrize("error", [Unavailable, PermissionDenied])
def test_close_raises_if_the_newest_step_never_arrived(bucket, local, error):
    manager = Manager(bucket, local=local)
    manager.claim()
    with down(bucket, error):
        manager.save(1, state(1))
        for call in manager.wait, manager.close:
            with pytest.raises(error):
                call()
    assert resumed(bucket, local) == (1, 1)


def test_bucket_that_is_down_at_the_start_is_an_error(bucket, local):
    killed_owing(bucket, local, [1], [2])
    with down(bucket), pytest.raises(Unavailable):
        Manager(bucket, local=local).load_latest()


@pytest.mark.parametrize("again", [False, True])
def test_full_disk_sends_the_step_straight_to_the_bucket(bucket, local, again):
    step = 1 if again else 2
    with Manager(bucket, local=local) as manager:
        manager.save(1, state(1))
        manager.wait()
        full = mock.patch("modfs_posix.system.write_all", side_effect=ResourceExhausted("full"))
        with full, pytest.warns(RuntimeWarning, match=f"step {step} goes straight to"):
            manager.save(step, state(7))
        assert on_disk(local) == ([] if again else [1])
        with warnings.catch_warnings(action="error"):
            assert resumed(bucket, local) == (step, 7)
        manager.save(3, state(3))
    assert checkpoint.load(f"{bucket}/step-{step}")["n"] == 7
    assert on_disk(bucket)[-1] == on_disk(local)[-1] == 3


def test_rotten_step_gets_no_index_in_the_bucket(bucket, local):
    with held_back():
        manager = Manager(bucket, local=local, keep_last=1)
        for step in 1, 2:
            manager.save(step, state(step))
    flip(*shards(local / "step-2"), -1)
    with pytest.raises(DataLoss), pytest.warns(RuntimeWarning, match="step 2 will never be"):
        manager.close()
    assert not modfs.exists(f"{bucket}/step-2/{INDEX}")
    assert Manager(bucket).steps() == Manager(bucket, local=local).steps() == [1]


def test_damage_in_one_tier_is_made_up_for_by_the_other(bucket, local):
    killed_owing(bucket, local, [1, 2], [])
    flip(*shards(local / "step-2"), -1)
    with pytest.warns(RuntimeWarning, match="skipping the local copy of step 2"):
        assert resumed(bucket, local) == (2, 2)
    flip(*shards(f"{bucket}/step-2"), -1)
    with pytest.warns(RuntimeWarning, match="skipping"):
        assert resumed(bucket, local) == (1, 1)


def test_rewind_returns_when_both_tiers_have_it(bucket, local):
    with held_back():
        manager = Manager(bucket, local=local)
        for step in 1, 3, 4:
            manager.save(step, state(step))
        with pytest.raises(FailedPrecondition, match="while step 4 exists"):
            manager.save(2, state(2))
        manager.save(2, state(2), rewind=True)
    assert (on_disk(bucket), on_disk(local)) == ([1, 2], [1, 2])


def test_later_step_that_only_the_bucket_has_blocks_a_save(bucket, local):
    Manager(bucket).save(5, state(5))
    with pytest.raises(FailedPrecondition, match="while step 5 exists"):
        Manager(bucket, local=local).save(4, state(4))
    assert not local.exists()


def test_step_that_is_saved_again_during_its_upload_arrives_as_the_later_save(bucket, local):
    with held_back(), Manager(bucket, local=local) as manager:
        manager.save(1, state(1))
        commit = faults._FaultyWriter.commit

        def save_again(writer):
            commit(writer)
            if checkpoint.load(local / "step-1")["n"] == 1:
                manager._run._disk.commit(request, flat, team)

        with mock.patch.object(manager._run._disk, "commit") as deferred:
            manager.save(1, state(2))
        request, flat, team = deferred.call_args.args
        with faults.inject(bucket), mock.patch.object(faults._FaultyWriter, "commit", save_again):
            manager.wait()
    assert checkpoint.load(f"{bucket}/step-1")["n"] == 2


@pytest.mark.parametrize("other", ["another bucket's", "a plain manager's", "a lone save"])
def test_steps_of_another_run_are_refused_and_stay(bucket, local, other):
    if other == "a lone save":
        checkpoint.save(local / "step-1", state(1))
    elif other == "a plain manager's":
        Manager(local).save(1, state(1))
    else:
        killed_owing(f"{bucket}/other", local, [1], [])
    before = sorted(local.rglob("*"))
    manager = Manager(f"{bucket}/run", local=local)
    for call in manager.load_latest, manager.claim, lambda: manager.save(2, state(2)):
        with pytest.raises(FailedPrecondition, match="steps of another run"):
            call()
    assert sorted(local.rglob("*")) == before
    assert not modfs.exists(f"{bucket}/run")

    modfs.rmtree(local / "step-1")
    with manager:
        manager.save(2, state(2))
    assert on_disk(f"{bucket}/run") == [2]


@pytest.mark.parametrize("host", ["local", "other"])
def test_job_that_was_replaced_brings_nothing_to_the_bucket(bucket, local, host):
    with held_back():
        old, new = Job(bucket, local=local), Job(bucket, local=local.with_name(host))
        old.save(1, state(1))
        old.wait()
        new.claim()
        with pytest.raises(FailedPrecondition, match="has taken over"):  # noqa: PT012
            old.save(2, state(2))
            old.wait()
        with pytest.raises(FailedPrecondition, match="has taken over"):
            old.save(3, state(3))
    assert on_disk(bucket) == [1]


def test_upload_that_fails_at_any_call_is_made_good(bucket, tmp_path):
    for at in range(1, 99):
        place = f"{bucket}/{at}"
        with held_back(), warnings.catch_warnings(action="ignore"):
            manager = Manager(place, local=tmp_path / str(at), keep_last=1)
            manager.save(1, state(1))
            manager.wait()
            manager.save(2, state(2))
            with (
                faults.inject(place, faults.Fail(at=at, after=True)) as calls,
                suppress(Unavailable),
            ):
                manager.wait()
            manager.close()
        assert_same(Manager(place).load_latest(), (2, state(2)))
        if len(calls) < at:
            return
    pytest.fail("an upload has no end of calls")


@pytest.mark.parametrize("name", ["run", "run/inner", ""])
def test_tiers_must_be_apart(tmp_path, name):
    with pytest.raises(InvalidArgument, match="must be apart"):
        Manager(tmp_path / "run", local=tmp_path / name)


@pytest.mark.parametrize("exists", [True, False])
def test_link_to_the_run_is_no_local_tier(tmp_path, local, exists):
    steps = [1, 2, 3] * exists
    run(tmp_path / "run", steps)
    local.symlink_to(tmp_path / "run")
    with pytest.raises(InvalidArgument, match="must be apart"):
        Manager(tmp_path / "run", local=local).save(4, state(4))
    assert on_disk(tmp_path / "run") == steps


def test_tiers_that_are_swapped_lose_nothing(bucket, local):
    killed_owing(bucket, local, [1, 2, 3, 4], [])
    with pytest.raises(FailedPrecondition, match="would lose step 1"):
        Manager(local, local=bucket).save(5, state(5))
    assert on_disk(bucket) == [1, 2, 3, 4]


def test_plain_manager_of_the_same_process_is_never_undone(bucket, local):
    with held_back():
        tiered = Manager(bucket, local=local)
        tiered.save(1, state(1))
        tiered.wait()
        Manager(bucket).save(1, state(-1))
        assert resumed(bucket, local) == (1, -1)
        tiered.save(2, state(2))
        with pytest.raises(FailedPrecondition, match="another manager has since saved step 1"):
            tiered.wait()


@pytest.mark.parametrize("call", ["wait", "close"])
def test_background_saves_beyond_the_lag_never_hang_a_wait(bucket, local, call):
    manager = Manager(bucket, local=local, max_lag=0)
    manager.claim()
    with down(bucket), warnings.catch_warnings(action="ignore"):
        for step in 1, 2:
            manager.save_async(step, state(step))
        with pytest.raises(Unavailable, match="Step 2 has not been uploaded"):
            getattr(manager, call)()
    with warnings.catch_warnings(action="error"):
        manager.close()
    assert on_disk(bucket) == [1, 2]


def test_old_claim_that_the_bucket_has_lost_blocks_nothing(bucket, local):
    killed_owing(bucket, local, [1], [])
    killed_owing(bucket, local, [2, 3], [])
    modfs.remove(f"{bucket}/.modfs-claims/1.json")
    assert resumed(bucket, local) == (3, 3)


def test_process_finishes_its_uploads_before_it_exits(tmp_path, local, run_python):
    run_python(f"""
from modfs.checkpoint import Manager
manager = Manager({str(tmp_path / "run")!r}, local={str(local)!r})
manager.save(1, dict(n=1))
manager.save_async(2, dict(n=2))
""")
    assert Manager(tmp_path / "run").steps() == [1, 2]


def test_ranks_share_both_tiers(bucket, local):
    def work(group):
        with Manager(bucket, local=local, group=group) as manager:
            for step in 1, 2:
                manager.save(step, {"own": checkpoint.PerRank(state(group.rank))})
            manager.wait()
            assert on_disk(bucket) == [1, 2]
            return manager.load_latest()[1]["own"].value["n"]

    assert Threads(3).run(work) == [0, 1, 2]


def test_incremental_steps_are_cloned_within_the_bucket(gs_root, local, monkeypatch):
    monkeypatch.setattr(dealing, "MIN_STILL_SIZE", 1 << 20)
    incremental.train(gs_root, [1, 2, 3], local=local, keep_last=2, max_lag=0)
    with faults.inject(gs_root) as calls:
        incremental.train(gs_root, [4], local=local, keep_last=2)
    (clone,) = incremental.cloned(gs_root, 4)
    assert {call.method for call in calls if clone.endswith(call.path)} <= {"stat", "list_dir"}
    incremental.assert_whole(gs_root, 3, 4)


def taken_for_dead(bucket, local, step):
    """Leave the notice of a gc that has died or stalled, and return the save that it names."""
    save_id = checkpoint.inspect(local / f"step-{step}").save_id
    modfs.write_bytes(f"{bucket}/step-{step}/.modfs-{save_id}.abandoned", b"")
    return save_id


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("step", [2, 3])
def test_an_upload_that_gc_took_for_dead_goes_under_other_names(bucket, local, step, incremental):
    killed_owing(bucket, local, [1], [2, 3], incremental=incremental)
    save_id = taken_for_dead(bucket, local, step)
    with Manager(bucket, local=local, incremental=incremental) as manager:
        manager.claim()
    assert Manager(bucket).steps() == [1, 2, 3]
    assert_same(checkpoint.load(f"{bucket}/step-{step}"), state(step))
    assert not [shard for shard in shards(f"{bucket}/step-{step}") if save_id in shard]


@pytest.mark.filterwarnings("error")
def test_a_step_that_went_under_other_names_has_arrived(bucket, local):
    killed_owing(bucket, local, [1], [2])
    taken_for_dead(bucket, local, 2)
    with Manager(bucket, local=local) as manager:
        manager.claim()
    arrived = shards(f"{bucket}/step-2")
    for restart in Manager.load_latest, Manager.claim:
        with Manager(bucket, local=local) as manager:
            restart(manager)
    assert shards(f"{bucket}/step-2") == arrived
