import itertools
import math
import os
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import xxhash

import modfs
from modfs import checkpoint
from modfs.checkpoint import Manager
from modfs.errors import (
    DataLoss,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
    Unimplemented,
)
from modfs_conformance import faults
from tests.checkpoint.manager.support import RECORD, on_disk, run, state
from tests.checkpoint.support import INDEX, assert_same, flip, rewrite_index, shards

DAMAGE = {
    "flipped shard": lambda step: flip(shards(step)[0], -1),
    "short shard": lambda step: modfs.write_bytes(shards(step)[0], b"12"),
    "missing shard": lambda step: modfs.remove(shards(step)[0]),
    "flipped index": lambda step: flip(f"{step}/{INDEX}", 60),
    "missing index": lambda step: modfs.remove(f"{step}/{INDEX}"),
}


@pytest.fixture(params=["file", "gs"])
def root(request):
    return request.getfixturevalue(f"{request.param}_root")


def test_steps_are_ordered_by_number_and_not_by_time_or_name(file_root):
    run(file_root, [9, 10])
    for directory, _, names in os.walk(file_root):
        for name in ".", *names:
            os.utime(f"{directory}/{name}", (2e9, 2e9))
    run(file_root, [100], keep_last=2)
    assert on_disk(file_root) == [10, 100]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 1}, [2, 7]),
        ({"keep_best": 2, "best": "max"}, [2, 3, 7]),
        ({"keep_best": 9}, [2, 3, 4, 7]),
        ({"keep_last": 2, "keep_every": 5, "keep_best": 1}, [2, 5, 6, 7]),
    ],
)
def test_retention_survives_restarts(root, options, kept):
    metrics = [math.nan, np.float32(0.5), math.inf, 0.5, None, math.nan, math.nan]
    run(root, dict(enumerate(metrics, 1)), **options)
    assert on_disk(root) == Manager(root).steps() == kept
    assert_same(checkpoint.load(f"{root}/step-7"), state(7))


def test_what_a_manager_did_not_write_is_never_deleted(root):
    run(root, [1, 2, 3])
    modfs.write_bytes(f"{root}/step-1/notes.txt", b"mine")
    checkpoint.save(f"{root}/step-2", state(-2))
    modfs.copytree(f"{root}/step-3", f"{root}/step-4")
    others = ["step-5", "step-007", "step-x", "step-99.bak", "step-٩٩", "step--1"]
    for name in others:
        checkpoint.save(f"{root}/{name}", state(0))
    modfs.write_bytes(f"{root}/step-0", b"a file")
    assert Manager(root).load_latest()[0] == 5
    for step in 4, 5:
        with pytest.raises(FailedPrecondition, match="move it away"):
            Manager(root).save(step, state(step), rewind=True)
    run(root, [6, 7], keep_last=1)
    assert Manager(root).steps() == [2, 4, 5, 7]
    assert modfs.listdir(f"{root}/step-1") == ["notes.txt"]
    assert modfs.read_bytes(f"{root}/step-0") == b"a file"
    for name in ["step-2", "step-4", *others]:
        checkpoint.verify(f"{root}/{name}")


def test_a_link_and_another_tools_broken_download_are_left(file_root, tmp_path):
    run(tmp_path / "other", [1])
    os.symlink(tmp_path / "other/step-1", f"{file_root}/step-1")
    for name in INDEX, "model-00001-of-00002.safetensors":
        modfs.write_bytes(f"{file_root}/step-2/{name}", b"{", parents=True)
    with pytest.raises(FailedPrecondition, match="another tool"):
        run(file_root, [2])
    run(file_root, [3], keep_last=1)
    assert len(modfs.listdir(f"{file_root}/step-2")) == 2
    checkpoint.verify(tmp_path / "other/step-1")


def test_saving_below_a_good_step_needs_rewind(root):
    run(root, [10, 100, 200])
    manager = Manager(root, keep_last=2)
    with pytest.raises(FailedPrecondition, match=r"step 200 exists.*rewind=True"):
        manager.save(50, state(50))
    assert on_disk(root) == [10, 100, 200]
    manager.save(50, state(50), rewind=True)
    assert on_disk(root) == [10, 50]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_is_skipped_and_can_be_saved_again(root, damage):
    run(root, [1, 3])
    DAMAGE[damage](f"{root}/step-3")
    manager = Manager(root, keep_last=2)
    with pytest.warns(RuntimeWarning, match="step 3, which is damaged"):
        assert_same(manager.load_latest(into=state(0)), (1, state(1)))
    assert manager.steps() == [1]
    manager.save(2, state(2))
    manager.save(3, state(3))
    assert_same(manager.load_latest(), (3, state(3)))
    assert on_disk(root) == [2, 3]


def test_a_step_found_damaged_fills_no_place_even_after_a_restart(root):
    run(root, {1: 5, 3: 0})
    DAMAGE["flipped shard"](f"{root}/step-3")
    run(root, {2: 6})
    run(root, {4: 7}, keep_last=2, keep_best=1)
    assert Manager(root).steps() == [1, 2, 4]
    run(root, {5: 8}, keep_last=2, keep_best=1)
    assert on_disk(root) == [1, 4, 5]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_in_every_step_raises(root, damage):
    run(root, [1])
    DAMAGE[damage](f"{root}/step-1")
    with pytest.warns(RuntimeWarning), pytest.raises(DataLoss, match="every committed step"):
        Manager(root).load_latest()


def test_none_means_that_no_step_was_ever_committed(root):
    assert Manager(f"{root}/new").load_latest() is None

    def crash(*_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Manager(root).save(1, state(1), progress=crash)
    with pytest.warns(RuntimeWarning, match="step 1, which is unfinished"):
        assert Manager(root).load_latest() is None
    run(root, [2])
    assert on_disk(root) == [2]


def test_a_missing_bucket_raises():
    with pytest.raises(NotFound, match="bucket"):
        Manager("gs://no-such-bucket/run").load_latest()


def test_no_failure_of_the_store_passes_for_an_older_step_or_none(root):
    run(root, [1, 2])
    with faults.inject(root) as calls:
        Manager(root).load_latest()
    for at in range(1, len(calls) + 1):
        with faults.inject(root, faults.Fail(at=at)), pytest.raises(Unavailable):
            Manager(root).load_latest()


def test_a_newer_format_raises_and_is_kept(root):
    run(root, [1, 2])
    rewrite_index(f"{root}/step-2", lambda index: index["modfs"].update(format=3))
    with pytest.raises(Unimplemented, match="format 3"):
        Manager(root).load_latest()
    run(root, [3], keep_last=1)
    assert on_disk(root) == [2, 3]


def test_the_documented_record_is_read_and_a_damaged_one_loses_no_step(root):
    run(root, {1: 9, 2: 9, 3: 1})
    body = b'","format":1,"step":1,"metric":"-inf","removes":{},"old_save_id":null,'
    body += b'"old_metric":null}'
    record = b'{"checksum":"' + xxhash.xxh3_64_hexdigest(body).encode() + body
    modfs.write_bytes(f"{root}/step-1/{RECORD}", record)
    flip(f"{root}/step-2/{RECORD}", 50)
    run(root, {4: 2}, keep_best=1)
    assert on_disk(root) == [1, 2, 4]


def test_a_lenient_fallback_leaves_nothing_of_the_damaged_step(root, small_shards):
    run(root, [1])
    Manager(root).save(2, {"extra": np.full(9, 2), **state(2)})
    flip(shards(f"{root}/step-2")[-1], -1)
    target = {"extra": np.full(9, 0), **state(0)}
    with pytest.warns(RuntimeWarning, match="damaged"):
        latest = Manager(root).load_latest(into=target, strict=False)
    assert_same(latest, (1, {"extra": np.full(9, 0), **state(1)}))


def test_a_fallback_leaves_no_moments_in_an_optimizer_that_had_not_stepped(file_root):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 3)
    live = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    manager, before = Manager(file_root), model.weight.detach().clone()
    manager.save(0, live)
    model(torch.ones(3)).sum().backward()
    live["optimizer"].step()
    manager.save(1, live)
    DAMAGE["flipped shard"](f"{file_root}/step-1")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert manager.load_latest(into=live)[0] == 0
    assert torch.equal(model.weight, before)
    assert not live["optimizer"].state


def interruptions(root, before, action):
    """Yield a directory for each call at which the store could be lost during `action`."""
    for at in itertools.count(1):
        place = f"{root}/{at}"
        run(place, before)
        with (
            faults.inject(root, faults.Fail(at=at, forever=True)) as calls,
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                action(place)
            except Error:
                assert len(calls) >= at
        if len(calls) < at:
            return
        yield place


@pytest.mark.filterwarnings("ignore:skipping step")
@pytest.mark.parametrize(("old", "new"), [(1, 2), (3, 2)], ids=["prune", "rewind"])
def test_an_interrupted_save_loses_nothing_and_the_next_finishes_deleting(root, old, new):
    def save(place):
        Manager(place, keep_last=1).save(new, state(new), rewind=True)

    outcomes = set()
    for place in interruptions(root, [old], save):
        expected = new if modfs.exists(f"{place}/step-{new}/{INDEX}") else old
        assert_same(Manager(place).load_latest(), (expected, state(expected)))
        outcomes.add(expected)
        # An empty directory that no record has claimed could be anybody's.
        directory = f"{place}/step-{new}"
        unclaimed = [new] if modfs.exists(directory) and not modfs.listdir(directory) else []
        run(place, [4], keep_last=1)
        assert on_disk(place) == [*unclaimed, 4]
    assert outcomes == {old, new}


def test_a_replaced_step_changes_its_metric_when_it_commits(file_root):
    def replace(place):
        Manager(place).save(1, state(-1), metric=9)

    for place in interruptions(file_root, {1: 0}, replace):
        is_old = checkpoint.load(f"{place}/step-1")["n"] == 1
        run(place, {2: 5}, keep_best=1)
        assert on_disk(place) == ([1, 2] if is_old else [2])


def test_deletion_begins_after_the_commit_and_with_the_index(root):
    run(root, [1])
    with faults.inject(root) as calls:
        run(root, [2], keep_last=1)
    first = next(call for call in calls if call.method.startswith("delete"))
    assert first.path.endswith(f"step-1/{INDEX}")
    earlier = calls[: calls.index(first)]
    assert ("commit", first.path.replace("step-1", "step-2")) in earlier


@pytest.mark.parametrize("call", ["save", "save_async", "steps", "load_latest", "close"])
def test_a_background_failure_is_raised_once_by_the_next_call(root, call):
    manager = Manager(root)
    with faults.inject(root, faults.Fail(at=1, error=PermissionDenied)):
        assert isinstance(manager.save_async(1, state(1)).exception(), PermissionDenied)
    with pytest.raises(PermissionDenied):
        getattr(manager, call)(*((2, state(2)) if "save" in call else ()))
    assert manager.steps() == []


def test_a_background_failure_does_not_hide_the_exception_that_ends_the_block(file_root):
    run(file_root, [2])
    manager = Manager(file_root)
    manager.save_async(1, state(1))
    with pytest.raises(KeyError) as caught, manager:
        raise KeyError
    assert "step 2 exists" in caught.value.__notes__[0]
    with pytest.raises(FailedPrecondition, match="closed"):
        manager.save(3, state(3))


def test_bad_arguments_are_refused_before_any_write(file_root):
    for options in {"keep_last": 0}, {"keep_every": 1.5}, {"keep_best": -1}, {"best": "low"}:
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            Manager(file_root, **options)
    for step, metric in (-1, 0), (1.0, 0), (True, 0), (1, "0.5"), (1, np.ones(2)), (1, 1j):
        with pytest.raises(InvalidArgument):
            Manager(file_root).save(step, state(1), metric=metric)
    assert modfs.listdir(file_root) == []


def test_a_change_of_working_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = Manager("run")
    manager.save(1, state(1))
    monkeypatch.chdir(tmp_path / "run")
    assert_same(manager.load_latest(), (1, state(1)))


TRAIN = """
import sys
import numpy as np
from modfs import checkpoint

with checkpoint.Manager(sys.argv[1], keep_last=2, watch_sigterm=True) as manager:
    step, weights = manager.load_latest() or (0, np.zeros(20_000))
    while not manager.should_stop():
        step += 1
        weights += 1
        manager.save_async(step, weights)
        print(step, flush=True)
"""


@pytest.mark.filterwarnings("ignore:skipping step")
def test_a_killed_run_resumes_and_a_terminated_one_saves_its_last_step(root):
    step = 0
    for number, status in (signal.SIGKILL, -9), (signal.SIGTERM, 0):
        command = [sys.executable, "-c", TRAIN, root]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            begun = [int(process.stdout.readline()) for _ in range(6)]
            process.send_signal(number)
            begun += map(int, process.stdout)
        assert (process.returncode, begun[0]) == (status, step + 1)
        step, weights = Manager(root).load_latest()
        assert step >= begun[-1] - 2
        assert_same(weights, np.full(20_000, float(step)))
    assert step == begun[-1]
    assert Manager(root).steps() == [step - 1, step]


def test_sigterm_is_watched_only_on_request_and_until_the_last_watcher_closes(file_root):
    before = signal.getsignal(signal.SIGTERM)
    plain = Manager(file_root)
    assert signal.getsignal(signal.SIGTERM) is before
    with Manager(file_root, watch_sigterm=True) as outer:
        Manager(file_root, watch_sigterm=True).close()
        assert not outer.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert outer.should_stop()
        assert not plain.should_stop()
    assert signal.getsignal(signal.SIGTERM) is before
