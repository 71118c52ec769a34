import pytest

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, NotFound
from tests.checkpoint.support import INDEX, assert_same, flip, random_array

STATE = {"a": random_array(3)}
ORPHAN = f"model-{'0' * 32}-00001-of-00001.safetensors"


def test_only_old_orphans_go(root):
    for step in "step-1", "step-2", "other":
        checkpoint.save(f"{root}/{step}", STATE)
        modfs.write_bytes(f"{root}/{step}/{ORPHAN}", b"x")
    modfs.remove(f"{root}/step-2/{INDEX}")
    unfinished = [f"step-2/{name}" for name in sorted(modfs.listdir(f"{root}/step-2"))]
    assert checkpoint.gc(root) == []
    for dry_run in True, False:
        assert checkpoint.gc(root, min_age=0, dry_run=dry_run) == [f"step-1/{ORPHAN}", *unfinished]
    assert sorted(modfs.listdir(root)) == ["other", "step-1"]
    assert checkpoint.gc(f"{root}/other", min_age=0) == [ORPHAN]
    assert_same(checkpoint.load(f"{root}/step-1"), STATE)


def test_nothing_goes_beside_a_damaged_index(tmp_path):
    checkpoint.save(tmp_path / "step-1", STATE)
    flip(tmp_path / "step-1" / INDEX, 60)
    with pytest.raises(DataLoss):
        checkpoint.gc(tmp_path / "step-1", min_age=0)
    with pytest.warns(RuntimeWarning, match="step-1 was left"):
        assert checkpoint.gc(tmp_path, min_age=0) == []
    assert len(modfs.listdir(tmp_path / "step-1")) == 2


def test_a_managers_steps_stay_even_if_one_lost_its_index(tmp_path):
    with checkpoint.Manager(tmp_path) as manager:
        manager.save(1, STATE)
        manager.save(2, STATE)
    (tmp_path / "step-1" / INDEX).unlink()
    with pytest.warns(RuntimeWarning, match="step-1 was left.*index is missing"):
        assert checkpoint.gc(tmp_path, min_age=0) == []


def test_a_mistyped_directory_is_not_found(root):
    with pytest.raises(NotFound):
        checkpoint.gc(f"{root}/absent")
