"""Nothing is deleted on weak evidence, in an order that a power loss could undo, or by a link."""

import os
import shutil
import warnings
from unittest import mock

import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint import Manager
from modfs.checkpoint.manager import steps
from modfs.checkpoint.manager.writing import RunWriter
from modfs.errors import DataLoss, FailedPrecondition
from modfs.files.location import GuardedReader, Location
from modfs_conformance import faults
from tests.checkpoint.manager.support import CLAIMS, RECORD, Job, on_disk, run, state
from tests.checkpoint.support import INDEX, assert_same, flip, rewrite_index, shards


def with_bad_reads(numbers):
    """Flip a bit, each time in another place, in the reads that have these numbers."""
    read_bytes, read_into, count = Location.read_bytes, GuardedReader.read_into, [0]

    def spoil(buffer):
        count[0] += 1
        if count[0] in numbers:
            buffer[-count[0] % len(buffer)] ^= 1
        return buffer

    def spoil_bytes(self, *arguments):
        return bytes(spoil(bytearray(read_bytes(self, *arguments))))

    def spoil_into(self, offset, buffer):
        return len(spoil(buffer[: read_into(self, offset, buffer)]))

    patches = mock.patch.object(Location, "read_bytes", spoil_bytes)
    return count, patches, mock.patch.object(GuardedReader, "read_into", spoil_into)


@pytest.mark.parametrize("run_of", [1, 3])
def test_bytes_spoilt_on_their_way_are_read_again(memory_root, run_of):
    for first in range(1, 100):
        run(place := f"{memory_root}/{first}", {1: 0.9, 2: 0.1})
        count, *patches = with_bad_reads(range(first, first + run_of))
        job = Job(place, keep_last=1, keep_best=1)
        with patches[0], patches[1], warnings.catch_warnings(action="error"):
            assert_same(job.load_latest(), (2, state(2)))
            job.save(3, state(3), metric=0.5)
        assert on_disk(place) == [2, 3]
        if count[0] < first:
            break
    assert 5 < first < 99


@pytest.mark.parametrize("method", ["read_bytes", "read_into"])
def test_a_stores_own_data_loss_is_tried_again(root, method):
    run(root, [1, 2])
    with faults.inject(root) as calls:
        Manager(root).load_latest()
    for at in [at for at, call in enumerate(calls, 1) if call.method == method]:
        with faults.inject(root, faults.Fail(at=at, error=DataLoss)):
            assert Manager(root).load_latest()[0] == 2


def test_a_step_that_was_wrongly_marked_is_read_again_before_it_is_deleted(root):
    run(root, {1: 0.1})
    (mark,) = modfs.glob(f"{root}/step-1/*.committed")
    modfs.write_bytes(mark.replace(".committed", ".damaged"), b"")
    run(root, {2: 0.5, 3: 0.5}, keep_last=1, keep_best=1)
    assert on_disk(root) == Manager(root).steps() == [1, 3]


def test_a_manager_looks_again_at_the_steps_for_whose_sake_it_deletes(root):
    manager = Manager(root, keep_last=3)
    for step in 1, 2, 3:
        manager.save(step, state(step))
    modfs.remove(shards(f"{root}/step-2")[0])
    manager.save(4, state(4))
    assert manager.steps() == [1, 3, 4]
    checkpoint.save(f"{root}/step-1", "mine now")
    manager.save(5, state(5))
    assert checkpoint.load(f"{root}/step-1") == "mine now"


def test_a_damaged_step_that_the_run_went_on_below_is_kept_but_never_resumed_from(root):
    run(root, [1, 3])
    flip(shard := shards(f"{root}/step-3")[0], -1)
    run(root, [2, 2])
    flip(shard, -1)
    assert Manager(root).load_latest()[0] == 2
    assert on_disk(root) == [1, 2, 3]


@pytest.mark.parametrize("other", ["0" * 32, "f" * 32])
def test_a_step_with_a_second_mark_is_still_the_managers(root, other):
    run(root, [1, 2])
    modfs.rmtree(f"{root}/{CLAIMS}")
    for step in 1, 2:
        rewrite_index(f"{root}/step-{step}", lambda index: index["modfs"].pop("stamp"))
        modfs.write_bytes(f"{root}/step-{step}/modfs-{other}.committed", b"")
    run(root, [3], keep_last=2)
    assert on_disk(root) == [2, 3]
    assert len(modfs.glob(f"{root}/step-2/*.committed")) == 1


def test_a_step_whose_record_and_marks_the_user_deleted_is_the_users(root):
    run(root, [1])
    for name in modfs.glob(f"{root}/step-1/modfs-*"):
        modfs.remove(name)
    run(root, [2, 3], keep_last=1)
    assert Manager(root).steps() == [1, 3]


def test_a_steps_index_is_durably_gone_before_its_shards_and_they_before_its_record(file_root):
    run(file_root, [1])
    with faults.inject(file_root) as calls:
        run(file_root, [2], keep_last=1)
    events = [
        call.path.rpartition(".")[2] if "delete" in call.method else "sync"
        for call in calls
        if "/step-1" in call.path and call.method in ("delete_file", "delete_version", "sync_dir")
    ]
    assert events == ["json", "sync", "safetensors", "committed", "sync", "json"]


def test_saves_to_a_copy_made_of_links_leave_the_original_as_it_was(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.glob("base/**/*") if path.is_file()}

    run(tmp_path / "base", {1: 1, 2: 2})
    held = contents()
    shutil.copytree(tmp_path / "base", tmp_path / "work", copy_function=os.symlink)
    assert (tmp_path / "work/step-2" / RECORD).is_symlink()
    job = Job(tmp_path / "work", keep_last=1)
    job.save(2, state(-2), metric=0)
    assert_same(job.load_latest(), (2, state(-2)))
    assert on_disk(tmp_path / "work") == [2]
    assert contents() == held


def test_a_step_that_is_a_link_is_never_saved_into(tmp_path):
    run(tmp_path / "base", [1])
    (tmp_path / "base/step-1" / INDEX).unlink()
    (tmp_path / "work").mkdir()
    (tmp_path / "work/step-1").symlink_to(tmp_path / "base/step-1")
    with pytest.raises(FailedPrecondition, match="move it away"):
        run(tmp_path / "work", [1])


def test_a_step_that_was_in_the_way_blocks_no_more_once_it_has_rotted(root):
    run(root, [1, 2, 3])
    job = Job(root)
    with pytest.raises(FailedPrecondition, match="while step 3 exists"):
        job.save(2, state(2))
    flip(shards(f"{root}/step-3")[0], -1)
    job.save(2, state(2))
    assert job.steps() == [1, 2]


@pytest.mark.parametrize("gc_has_ended", [True, False])
def test_a_rewind_that_gc_collected_before_its_commit_voids_nothing(root, gc_has_ended):
    run(root, [1, 3])
    with mock.patch.object(RunWriter, "finish"):  # It is killed once it has committed.
        Job(root).save(2, state(2), rewind=True)
    save_id = checkpoint.inspect(f"{root}/step-2").save_id
    for shard in shards(f"{root}/step-2"):
        modfs.remove(shard)
        if not gc_has_ended:
            modfs.write_bytes(shard, b"")
            modfs.write_bytes(f"{root}/step-2/.modfs-{save_id}.abandoned", b"")
    job = Job(root)
    assert_same(job.load_latest(), (3, state(3)))
    job.save(4, state(4))
    assert on_disk(root) == [1, 3, 4]


def test_a_rewind_that_had_its_mark_voids_the_later_steps_though_its_shards_are_lost(root):
    run(root, [1, 3])
    with mock.patch.object(steps, "remove"):
        Job(root).save(2, state(2), rewind=True)
    for shard in shards(f"{root}/step-2"):
        modfs.remove(shard)
    with pytest.warns(RuntimeWarning, match="step 2, which is damaged"):
        assert_same(Job(root).load_latest(), (1, state(1)))
