"""A run that any release saved can be read and carried on."""

import shutil

import numpy as np
import pytest

from modfs import checkpoint
from modfs.errors import DataLoss, FailedPrecondition
from tests.releases.record import RETENTION, state_at

GOOD_STEPS = [20, 40, 50, 70]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def run(release, tmp_path):
    return shutil.copytree(release / "run", tmp_path / "run")


def assert_is_state_at(step, state):
    expected = state_at(step)
    assert state.keys() == expected.keys()
    assert state["schedule"] == expected["schedule"]
    assert state["model"].keys() == expected["model"].keys()
    for name, array in expected["model"].items():
        np.testing.assert_array_equal(state["model"][name], array, strict=True)
    assert state["model"]["tied"] is state["model"]["weight"]


def steps_on_disk(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("step-*"))


@pytest.mark.parametrize("step", GOOD_STEPS)
def test_each_step_loads_and_verifies(run, step):
    assert_is_state_at(step, checkpoint.load(run / f"step-{step}"))
    assert checkpoint.verify(run / f"step-{step}") == checkpoint.Verification(2, 30, None)


def test_step_marked_as_damaged_is_not_offered(run):
    assert checkpoint.Manager(run).steps() == GOOD_STEPS
    with pytest.raises(DataLoss):
        checkpoint.load(run / "step-60")


def test_step_marked_as_committed_is_missed_when_its_index_goes(run):
    (run / "step-70/model.safetensors.index.json").unlink()
    with pytest.warns(RuntimeWarning, match="step (70|60), which is damaged") as caught:
        step, _ = checkpoint.Manager(run).load_latest()
    assert (step, len(caught)) == (50, 2)


def test_run_resumes_from_its_last_step(run):
    target = state_at(0)
    step, state = checkpoint.Manager(run).load_latest(into=target)
    assert step == 70
    assert_is_state_at(70, state)
    assert state["model"]["weight"] is target["model"]["weight"]


def test_retention_goes_on_by_the_stored_metrics(run):
    with checkpoint.Manager(run, **RETENTION) as manager:
        manager.save(90, state_at(90), metric=0.21)
        assert steps_on_disk(run) == [20, 40, 70, 90]
        manager.save(100, state_at(100), metric=0.19)
        assert steps_on_disk(run) == [40, 90, 100]
        assert_is_state_at(100, manager.load_latest()[1])


def test_stored_steps_give_way_only_to_a_rewind(run):
    with checkpoint.Manager(run) as manager:
        with pytest.raises(FailedPrecondition, match="step 70 exists"):
            manager.save(45, state_at(45))
        manager.save(45, state_at(45), rewind=True)
    assert steps_on_disk(run) == [20, 40, 45]


def test_nothing_in_the_run_is_taken_for_garbage(run):
    assert checkpoint.gc(run, min_age=0) == []
