import json
import os
import warnings
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import modfs
from modfs import Capability, checkpoint
from modfs.checkpoint import Manager
from modfs.checkpoint.format import index
from modfs.checkpoint.saving.incremental import dealing
from modfs.errors import ResourceExhausted
from modfs.files.location import locate
from modfs_conformance import faults
from tests.checkpoint.manager.support import on_disk
from tests.checkpoint.ranks.threads import Threads
from tests.checkpoint.support import assert_same, flip, random_array

FROZEN = {f"frozen{n}": random_array((300, 1000), seed=n) for n in range(2)}


@pytest.fixture(autouse=True)
def small_states_count(monkeypatch):
    monkeypatch.setattr(dealing, "MIN_STILL_SIZE", 1 << 20)


def state(n):
    return {**FROZEN, "adapter": np.full(1000, n), "n": n}


def records(root, step):
    data = modfs.read_bytes(f"{root}/step-{step}/model.safetensors.index.json")
    return json.loads(data)["modfs"]["shards"]


def origins(root, step):
    return {record["origin"] for record in records(root, step) if "origin" in record}


def cloned(root, step):
    names = (r["name"] for r in records(root, step) if r.get("origin", r["name"]) != r["name"])
    return [f"{root}/step-{step}/{name}" for name in names]


def train(root, steps, **options):
    with Manager(root, incremental=True, **options) as manager:
        for step in steps:
            manager.save(step, state(step))


def assert_whole(root, *steps):
    for step in steps:
        assert_same(checkpoint.load(f"{root}/step-{step}"), state(step))


def test_saves_clone_from_the_fourth_on_and_alternate_between_two_copies(root):
    train(root, range(1, 7))
    assert [bool(cloned(root, step)) for step in range(1, 7)] == [False] * 3 + [True] * 3
    assert origins(root, 2) == origins(root, 4) == origins(root, 6)
    assert origins(root, 3) == origins(root, 5) != origins(root, 6)
    assert_whole(root, *range(1, 7))


def test_clone_in_a_bucket_is_neither_sent_nor_fetched(gs_root):
    train(gs_root, range(1, 4))
    with faults.inject(gs_root) as calls:
        train(gs_root, [4])
    (name,) = (os.path.basename(uri) for uri in cloned(gs_root, 4))
    assert {call.method for call in calls if call.path.endswith(name)} == {"stat"}


def test_a_save_reads_the_index_before_it_once(memory_root):
    with Manager(memory_root, incremental=True, keep_last=2) as manager:
        for step in range(1, 5):
            manager.save(step, state(step))
        with mock.patch.object(index, "read", wraps=index.read) as read:
            manager.save(5, state(5))
    folders = [call.args[0].parent.name for call in read.call_args_list]
    assert [name for name in folders if name != "step-5"] == ["step-4"]
    assert cloned(memory_root, 5)


def test_steps_are_whole_alone_and_to_other_readers(tmp_path):
    train(tmp_path, range(1, 6), keep_last=2)
    files = [{f.stat().st_ino for f in (tmp_path / f"step-{n}").iterdir()} for n in (4, 5)]
    assert files[0].isdisjoint(files[1])
    modfs.rmtree(tmp_path / "step-4")
    found = {}
    for shard in (tmp_path / "step-5").glob("*.safetensors"):
        found |= safetensors.numpy.load_file(shard)
    assert_same({name: found[name] for name in FROZEN}, FROZEN)
    assert checkpoint.gc(tmp_path, min_age=0) == []
    assert_whole(tmp_path, 5)


@pytest.mark.parametrize("options", [{"keep_last": 1}, {"keep_last": 1, "keep_every": 3}], ids=str)
def test_only_a_step_that_stays_must_be_apart(memory_root, options):
    with Manager(memory_root, incremental=True, **options) as manager:
        for step in range(1, 6):
            manager.save(step, state(step))
            if below := on_disk(memory_root)[-2:-1]:
                assert origins(memory_root, step).isdisjoint(origins(memory_root, *below))
    assert cloned(memory_root, 5)


def test_background_saves_and_restarts_clone_too(root):
    for step in range(1, 5):
        with Manager(root, incremental=True, keep_last=2) as manager:
            manager.load_latest()
            manager.save_async(step, state(step))
    assert cloned(root, 4)
    assert_whole(root, 3, 4)


@pytest.mark.parametrize("change", ["last byte", "shape", "dtype", "name", "gone"])
def test_piece_that_is_not_as_it_was_is_written(memory_root, change):
    train(memory_root, range(1, 4))
    new, array = state(4), FROZEN["frozen1"].copy()
    del new["frozen1"]
    if change == "last byte":
        array.view(np.uint8)[-1, -1] ^= 1
    new |= {
        "last byte": {"frozen1": array},
        "shape": {"frozen1": array.reshape(1000, 300)},
        "dtype": {"frozen1": array.view(np.int32)},
        "name": {"other": array},
        "gone": {},
    }[change]
    Manager(memory_root, incremental=True).save(4, new)
    assert not cloned(memory_root, 4)
    assert_same(checkpoint.load(f"{memory_root}/step-4"), new)


def test_state_that_never_changes_still_gets_a_fresh_file(tmp_path):
    with Manager(tmp_path, incremental=True) as manager:
        for step in range(1, 5):
            manager.save(step, FROZEN)
    assert [r["pieces"] for r in records(tmp_path, 4) if "origin" not in r] == [[]]
    assert_same(checkpoint.load(tmp_path / "step-4"), FROZEN)


def test_small_value_that_seldom_changes_spoils_no_shard(memory_root):
    with Manager(memory_root, incremental=True) as manager:
        for step in range(1, 5):
            manager.save(step, {**FROZEN, "rate": np.array(step // 4)})
    assert cloned(memory_root, 4)


@pytest.mark.parametrize("reason", ["little is still", "no clones"])
def test_save_is_the_ordinary_one_if_cloning_cannot_pay(memory_root, monkeypatch, reason):
    fs = locate(memory_root).fs
    if reason == "no clones":
        monkeypatch.setattr(fs, "capabilities", fs.capabilities & ~Capability.CLONE)
    else:
        monkeypatch.setattr(dealing, "MIN_STILL_SIZE", 16 << 20)
    train(memory_root, range(1, 5))
    assert [len(records(memory_root, 4)), origins(memory_root, 4)] == [1, set()]


def test_equal_checksums_are_no_proof(root, monkeypatch):
    real = xxhash.xxh3_64_digest
    monkeypatch.setattr(xxhash, "xxh3_64_digest", lambda data: real(bytes(data[:4096])))
    monkeypatch.setattr(xxhash, "xxh3_64_hexdigest", lambda data: xxhash.xxh3_64_digest(data).hex())
    train(root, range(1, 4))
    new = state(4) | {"frozen0": FROZEN["frozen0"].copy()}
    new["frozen0"][100, 0] += 1
    with warnings.catch_warnings(action="error"):
        Manager(root, incremental=True).save(4, new)
    assert_same(checkpoint.load(f"{root}/step-4"), new)


def test_rotten_donor_is_not_passed_on_and_its_steps_count_as_damaged(root):
    train(root, range(1, 6), keep_last=4)
    for step in 2, 4:
        (name,) = (r["name"] for r in records(root, step) if "origin" in r)
        flip(f"{root}/step-{step}/{name}", -1)
    with pytest.warns(RuntimeWarning, match="count as damaged: 2, 4"):
        train(root, [6], keep_last=3)
    assert Manager(root).steps() == [3, 5, 6]
    assert not cloned(root, 6)
    assert_whole(root, 3, 5, 6)


@pytest.mark.parametrize("error", [ResourceExhausted, modfs.errors.Unimplemented])
@pytest.mark.parametrize("after", [False, True])
def test_shard_is_written_if_cloning_fails(file_root, monkeypatch, error, after):
    train(file_root, range(1, 4))
    fs = type(locate(file_root).fs)
    clone = fs.clone

    def fail(*arguments):
        if after:
            clone(*arguments)
        raise error("no clone")

    monkeypatch.setattr(fs, "clone", fail)
    with warnings.catch_warnings(action="error"):
        train(file_root, [4])
    assert not cloned(file_root, 4)
    assert_whole(file_root, 1, 2, 3, 4)


def test_progress_counts_what_is_cloned(memory_root):
    train(memory_root, range(1, 4))
    reports = []
    Manager(memory_root, incremental=True).save(4, state(4), progress=lambda *r: reports.append(r))
    assert reports[-1] == (2_408_000, 2_408_000)


def test_each_rank_clones_its_own_share(tmp_path):
    def own(rank, step):
        return {"n": np.array(step), "own": checkpoint.PerRank(FROZEN[f"frozen{rank}"])}

    def work(group):
        with Manager(tmp_path, incremental=True, keep_last=2, group=group) as manager:
            for step in range(1, 5):
                manager.save(step, own(group.rank, step))
            return manager.load_latest()

    for rank, (step, found) in enumerate(Threads(2).run(work)):
        assert step == 4
        assert_same(found["own"].value, FROZEN[f"frozen{rank}"])
    assert len(cloned(tmp_path, 4)) == 2


def test_sync_brings_each_origin_across_once(tmp_path, root):
    source, copy, size = tmp_path / "source", f"{root}/copy", 2_400_000
    train(source, range(1, 6), keep_last=4)
    assert modfs.sync(source, copy).copied_bytes // size == 2
    train(source, [6, 7], keep_last=2)
    assert modfs.sync(source, copy, delete=True).copied_bytes < size
    assert on_disk(copy) == [6, 7]
    assert_whole(copy, 6, 7)


def test_sync_clones_no_rot_at_the_destination(tmp_path, root):
    source, copy = tmp_path / "source", f"{root}/copy"
    train(source, range(1, 6), keep_last=2)
    modfs.sync(source, copy)
    flip(*cloned(copy, 4), -1)
    train(source, [6], keep_last=2)
    modfs.sync(source, copy)
    assert_whole(copy, 5, 6)
