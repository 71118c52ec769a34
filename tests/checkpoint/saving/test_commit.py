import json
import os
import threading
import time

import numpy as np
import pytest

import modfs
from modfs import Capability, checkpoint
from modfs.checkpoint.saving.leftovers import collect_garbage
from modfs.errors import (
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    Internal,
    NotADirectory,
    PermissionDenied,
    ResourceExhausted,
    Unavailable,
    Unimplemented,
)
from modfs.files.location import GuardedWriter, Location, locate
from tests.checkpoint.support import INDEX, assert_same, flip, round_trip, shards

pytestmark = pytest.mark.usefixtures("small_shards")

OLD, NEW = ({"a": np.full(50, n), "b": np.full(50, -n), "step": n} for n in (1, 2))
ORPHAN = f"model-{'0' * 32}-00001-of-00001.safetensors"


def raising(error):
    def fail(*args, **keywords):
        raise error

    return fail


def on_commit(monkeypatch, suffix, hook):
    """Have `hook(commit)` stand in for the commit of each file whose name has this ending."""
    real = GuardedWriter.commit

    def commit(self):
        if self._location.name.endswith(suffix):
            hook(lambda: real(self))
        else:
            real(self)

    monkeypatch.setattr(GuardedWriter, "commit", commit)


def then_raising(error):
    def hook(commit):
        commit()
        raise error

    return hook


KILL_AT_EACH_CALL = """
import itertools, os, signal, sys, threading
import numpy as np
from modfs import checkpoint
from modfs.checkpoint.saving import shards as shard_writer

shard_writer.MIN_SHARD_SIZE = 1
state = lambda n: {"a": np.full(20_000, n), "b": np.full(20_000, n), "step": n}

def die_at(moment):
    calls = itertools.count()
    def watch(frame, event, function):
        is_io = event == "c_return" and function.__name__ in {
            "open", "write", "fsync", "fdatasync", "rename", "replace", "unlink", "sendall"
        }
        if is_io and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
    threading.setprofile(watch)
    sys.setprofile(watch)

for moment in itertools.count():
    uri = f"{sys.argv[1]}/{moment}"
    checkpoint.save(uri, state(1))
    if (pid := os.fork()) == 0:
        die_at(moment)
        checkpoint.save(uri, state(2))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    loaded = checkpoint.load(uri)
    assert all((loaded[name] == loaded["step"]).all() for name in "ab")
    if status == 0:
        break
    print(loaded["step"])
    checkpoint.save(uri, state(3))
    assert checkpoint.load(uri)["step"] == 3
"""


@pytest.mark.parametrize("store", ["file_root", "gs_root"])
def test_kill_after_any_call_of_an_overwrite_leaves_the_old_or_the_new(request, store, run_python):
    steps = run_python(KILL_AT_EACH_CALL, request.getfixturevalue(store)).split()
    assert len(steps) > 10
    assert set(steps) == {"1", "2"}


def test_shards_are_durable_before_the_index_and_old_ones_go_after_it(root, monkeypatch):
    checkpoint.save(root, OLD)
    events = []
    open_write, delete_file = Location.open_write, Location.delete_file

    def opening(self, *args, durable=False, **keywords):
        assert durable
        if self.name == INDEX:
            events.append(("index", len(shards(root))))
        return open_write(self, *args, durable=durable, **keywords)

    def deleting(self):
        events.append(("delete", checkpoint.load(root)["step"]))
        delete_file(self)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "open_write", opening)
        patch.setattr(Location, "delete_file", deleting)
        checkpoint.save(root, NEW)
    assert events == [("index", 4), ("delete", 2), ("delete", 2)]


def test_an_overwrite_deletes_only_the_shards_that_it_replaced(root):
    checkpoint.save(root, OLD)
    others = {"config.json", "adapter.safetensors", ORPHAN}
    for name in others:
        modfs.write_bytes(f"{root}/{name}", b"kept")
    assert_same(round_trip(root, NEW), NEW)
    assert set(modfs.listdir(root)) == {INDEX, *others, *checkpoint.inspect(root).shards}


@pytest.mark.parametrize("suffix", ["2-of-00002.safetensors", INDEX])
def test_a_refused_write_keeps_the_old_checkpoint_and_leaves_nothing(root, monkeypatch, suffix):
    checkpoint.save(root, OLD)
    before = modfs.listdir(root)
    on_commit(monkeypatch, suffix, raising(ResourceExhausted("the disk is full")))
    with pytest.raises(ResourceExhausted):
        checkpoint.save(root, NEW)
    assert modfs.listdir(root) == before
    assert_same(checkpoint.load(root), OLD)


def test_an_interrupt_while_writing_leaves_nothing(root):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.save(root, NEW, progress=interrupt)
    assert modfs.listdir(root) == []


def test_a_commit_whose_reply_is_lost_succeeds(root, monkeypatch):
    checkpoint.save(root, OLD)
    on_commit(monkeypatch, INDEX, then_raising(Unavailable("no reply")))
    assert_same(round_trip(root, NEW), NEW)
    assert len(shards(root)) == 2


@pytest.mark.parametrize("error", [Internal("fsync failed"), KeyboardInterrupt()])
def test_a_commit_that_may_not_be_durable_deletes_nothing(root, monkeypatch, error):
    checkpoint.save(root, OLD)
    on_commit(monkeypatch, INDEX, then_raising(error))
    with pytest.raises(type(error)):
        checkpoint.save(root, NEW)
    assert len(shards(root)) == 4


def test_a_commit_that_lands_late_finds_its_shards(file_root, monkeypatch):
    checkpoint.save(file_root, OLD)
    delayed = []
    monkeypatch.setattr(GuardedWriter, "abort", lambda self: None)
    on_commit(monkeypatch, INDEX, lambda late: (delayed.append(late), raising(Unavailable(""))()))
    with pytest.raises(Unavailable):
        checkpoint.save(file_root, NEW)
    assert_same(checkpoint.load(file_root), OLD)
    delayed[0]()
    assert_same(checkpoint.load(file_root), NEW)


def test_nothing_is_deleted_while_the_index_cannot_be_read_back(root, monkeypatch):
    checkpoint.save(root, OLD)
    with monkeypatch.context() as patch:

        def cut_off(commit):
            commit()
            patch.setattr(Location, "read_bytes", raising(Unavailable("down")))
            raise AlreadyExists("the repeated request was refused")

        on_commit(patch, INDEX, cut_off)
        with pytest.raises(AlreadyExists):
            checkpoint.save(root, NEW)
    assert len(shards(root)) == 4


def test_a_failure_to_delete_old_shards_only_warns(file_root, monkeypatch):
    checkpoint.save(file_root, OLD)
    monkeypatch.setattr(Location, "delete_file", raising(PermissionDenied("denied")))
    with pytest.warns(RuntimeWarning, match="old files were left") as caught:
        assert_same(round_trip(file_root, NEW), NEW)
    assert caught[0].filename.endswith("support.py")


def leave_orphan(root, hours):
    modfs.write_bytes(f"{root}/{ORPHAN}", b"left by a killed save")
    for name in os.listdir(root):
        os.utime(f"{root}/{name}", (time.time() - hours * 3600,) * 2)


@pytest.mark.parametrize(("hours", "stays"), [(23, True), (25, False)])
def test_a_save_collects_what_a_killed_one_left_a_day_ago(file_root, hours, stays):
    leave_orphan(file_root, hours)
    assert_same(round_trip(file_root, NEW), NEW)
    assert modfs.exists(f"{file_root}/{ORPHAN}") is stays


def test_collection_spares_shards_in_use_however_old(file_root):
    checkpoint.save(file_root, OLD)
    leave_orphan(file_root, 99)
    assert collect_garbage(locate(file_root), dry_run=True) == [ORPHAN]
    assert collect_garbage(locate(file_root)) == [ORPHAN]
    assert_same(checkpoint.load(file_root), OLD)


def test_a_damaged_index_may_be_overwritten_but_nothing_beside_it_is_collected(file_root):
    checkpoint.save(file_root, OLD)
    flip(f"{file_root}/{INDEX}", 3)
    leave_orphan(file_root, 99)
    before = set(shards(file_root))
    with pytest.raises(DataLoss):
        collect_garbage(locate(file_root))
    assert_same(round_trip(file_root, NEW), NEW)
    assert before < set(shards(file_root))


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": b"theirs"},
        {INDEX: json.dumps({"weight_map": {"a": "a.safetensors"}}).encode()},
        {INDEX: b'{"weight_map": {"a": "a.safe', "a.safetensors": b"theirs"},
    ],
)
def test_another_tools_directory_is_refused(root, files):
    for name, data in files.items():
        modfs.write_bytes(f"{root}/{name}", data)
    with pytest.raises(FailedPrecondition, match="another tool's"):
        checkpoint.save(root, NEW)
    assert {name: modfs.read_bytes(f"{root}/{name}") for name in modfs.listdir(root)} == files


def test_a_file_is_not_saved_over(root):
    modfs.write_bytes(f"{root}/model.pt", b"theirs")
    with pytest.raises(NotADirectory):
        checkpoint.save(f"{root}/model.pt", NEW)


def test_without_overwrite_the_loser_of_a_race_changes_nothing(root, monkeypatch):
    rivals = [OLD]

    def lose(commit):
        if rivals:
            checkpoint.save(root, rivals.pop(), overwrite=False)
        commit()

    on_commit(monkeypatch, INDEX, lose)
    for _ in "the race", "a plain refusal":
        with pytest.raises(AlreadyExists):
            checkpoint.save(root, NEW, overwrite=False)
        assert_same(checkpoint.load(root), OLD)
        assert len(shards(root)) == 2


def test_a_store_that_can_only_write_takes_a_new_directory_and_no_overwrite(
    memory_root, monkeypatch
):
    monkeypatch.setattr(locate(memory_root).fs, "capabilities", Capability.WRITE)
    checkpoint.save(f"{memory_root}/a/b", OLD)
    with pytest.raises(Unimplemented, match="ATOMIC_REPLACE"):
        checkpoint.save(f"{memory_root}/a/b", NEW)
    assert_same(checkpoint.load(f"{memory_root}/a/b"), OLD)


def test_a_load_whose_shards_are_overwritten_away_returns_the_new_state(root, monkeypatch):
    checkpoint.save(root, OLD)
    once, open_read = threading.Lock(), Location.open_read

    def overwrite_first(self):
        if self.name.endswith(".safetensors") and once.acquire(blocking=False):
            checkpoint.save(root, NEW)
        return open_read(self)

    monkeypatch.setattr(Location, "open_read", overwrite_first)
    assert_same(checkpoint.load(root), NEW)


def test_loads_that_race_with_overwrites_return_a_whole_state(root):
    checkpoint.save(root, OLD)
    saver = threading.Thread(target=lambda: [checkpoint.save(root, s) for s in [OLD, NEW] * 10])
    saver.start()
    try:
        while saver.is_alive():
            loaded = checkpoint.load(root)
            assert_same(loaded, OLD if loaded["step"] == 1 else NEW)
    finally:
        saver.join()
    assert_same(checkpoint.load(root), NEW)


@pytest.mark.parametrize("store", ["file_root", "gs_root"])
def test_a_save_from_atexit_commits(request, store, run_python):
    program = """
import atexit, sys, numpy
from modfs import checkpoint
atexit.register(checkpoint.save, sys.argv[1], [numpy.ones(2_200_000), numpy.ones(2_200_000)])
"""
    root = request.getfixturevalue(store)
    run_python(program, root)
    assert checkpoint.verify(root).tensors == 2
