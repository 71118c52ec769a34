"""A copy of a run, finished or not, resumes from one of its source's good steps."""

import itertools
import os
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import modfs
from modfs import checkpoint
from modfs.cli.app import cli
from modfs.errors import DataLoss, Unavailable
from modfs.files.copying.order import CLAIMS_NAME, INDEX_NAME, RECORD_NAME, notice_name
from modfs_conformance import faults

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:skipping step.*unfinished")


def save(run, *steps, tag="old", rewind=False, **keep):
    with checkpoint.Manager(run, **keep) as manager:
        for step in steps:
            manager.save(step, {"tag": f"{tag} {step}", "w": np.ones(2)}, rewind=rewind)


def resumed(run):
    latest = checkpoint.Manager(run).load_latest()
    return latest and latest[1]["tag"]


def committed(run):
    return {int(uri.split("step-")[1].split("/")[0]) for uri in modfs.glob(f"{run}/*/{INDEX_NAME}")}


@pytest.fixture
def run(tmp_path):
    return str(tmp_path / "run")


@pytest.fixture
def rewound(run, tmp_path):
    """A run that went back from 10 to 9, and was killed before it had deleted 10."""
    save(run, 8, 10)
    shutil.copytree(f"{run}/step-10", tmp_path / "kept")
    save(run, 9, tag="new", rewind=True)
    os.rename(tmp_path / "kept", f"{run}/step-10")
    assert resumed(run) == "new 9"
    return run


def paths(calls, *methods):
    return [call.path for call in calls if call.method in methods]


def steps_of(names):
    indexes = (name for name in names if name.endswith(INDEX_NAME))
    return [int(name.split("step-")[1].split("/")[0]) for name in indexes]


def test_claims_arrive_first_and_steps_commit_in_rising_order(run, memory_root, transfer):
    save(run, 2, 9, 10, 100)
    claims = len(modfs.listdir(f"{run}/{CLAIMS_NAME}"))
    with faults.inject(memory_root) as calls:
        transfer(run, memory_root)
    written = paths(calls, "commit")
    assert all(CLAIMS_NAME in path for path in written[:claims])
    assert steps_of(written) == [2, 9, 10, 100]


@pytest.mark.parametrize(
    "delete",
    [modfs.move, lambda run, empty: modfs.sync(empty, run, delete=True, allow_empty=True)],
    ids=["move", "sync"],
)
def test_steps_leave_durably_in_falling_order_and_claims_last(run, memory_root, delete):
    save(run, 2, 9, 10)
    claims = len(modfs.listdir(f"{run}/{CLAIMS_NAME}"))
    with faults.inject(run) as calls:
        delete(run, memory_root)
    deleted = paths(calls, "delete_file", "delete_version")
    assert steps_of(deleted) == [10, 9, 2]
    assert all(CLAIMS_NAME in path for path in deleted[-claims:])
    changes = paths(calls, "delete_file", "delete_version", "sync_dir")
    for path, following in itertools.pairwise(changes):
        assert not path.endswith(INDEX_NAME) or following == os.path.dirname(path)


def test_notices_stay_behind_and_do_not_block_a_move(run, memory_root):
    save(run, 1)
    modfs.write_bytes(f"{run}/step-1/{notice_name('0' * 32, 'writing')}", b"")
    modfs.move(run, memory_root)
    assert not modfs.exists(run)
    assert modfs.glob(f"{memory_root}/step-1/.modfs-*") == []


def test_steps_that_a_pattern_moves_on_one_disk_are_renamed(run, tmp_path, run_modfs):
    save(run, 1, 2)
    before = modfs.stat(f"{run}/step-2/{INDEX_NAME}").identity
    (tmp_path / "dst").mkdir()
    run_modfs("mv", f"{run}/*", tmp_path / "dst", check=True)
    assert modfs.stat(tmp_path / "dst/step-2" / INDEX_NAME).identity == before
    assert (resumed(tmp_path / "dst"), os.listdir(run)) == ("old 2", [])


@pytest.mark.parametrize("call", [modfs.sync, modfs.copytree])
def test_a_rewound_step_never_shows_in_an_unfinished_copy(rewound, memory_root, call):
    seen = set()
    for at in itertools.count(1):
        target = f"{memory_root}/{at}"
        fault = faults.Fail(at=at, forever=True)
        with faults.inject(target, fault) as calls, suppress(Unavailable):
            call(rewound, target)
        seen.add(resumed(target))
        if len(calls) < at:
            break
    assert seen == {None, "old 8", "new 9"}


def test_an_interrupted_move_can_be_finished(memory_root):
    run = memory_root.replace("://", "://other-")
    save(run, 1, 2)
    for at in itertools.count(1):
        source, target = f"{memory_root}/{at}", f"{run}-{at}"
        modfs.copytree(run, source)
        fault = faults.Fail(at=at, forever=True)
        with faults.inject(source, fault) as calls, suppress(Unavailable):
            modfs.move(source, target)
        if modfs.exists(source):
            with warnings.catch_warnings(action="ignore"):  # The source has lost its top step.
                modfs.move(source, target)
        assert (resumed(target), modfs.exists(source)) == ("old 2", False)
        if len(calls) < at:
            break


def test_a_step_that_fails_holds_back_only_those_that_it_rewound(rewound, memory_root, transfer):
    os.truncate(*Path(rewound).glob("step-9/*.safetensors"), 9)
    checkpoint.save(f"{rewound}/step-11", {"tag": "later"})
    with pytest.raises(DataLoss):
        transfer(rewound, memory_root)
    assert committed(memory_root) == {8, 11}


@pytest.fixture
def strayed(rewound):
    """The same, where only the epochs tell that 10 is void."""
    os.remove(f"{rewound}/step-9/{RECORD_NAME}")
    assert resumed(rewound) == "new 9"
    return rewound


def test_a_step_that_fails_holds_back_those_of_a_lower_epoch(strayed, memory_root, transfer):
    os.truncate(*Path(strayed).glob("step-9/*.safetensors"), 9)
    with pytest.raises(DataLoss):
        transfer(strayed, memory_root)
    assert committed(memory_root) == {8}


def test_a_finished_copy_resumes_as_its_source(strayed, tmp_path, transfer):
    transfer(strayed, str(tmp_path / "dst"))
    assert resumed(tmp_path / "dst") == "new 9"


def test_steps_that_need_their_claims_say_so_if_they_go_without(strayed, memory_root):
    with pytest.warns(RuntimeWarning, match="from step 10, .* lacks the source's .modfs-claims"):
        CliRunner().invoke(cli, ["cp", "-r", f"{strayed}/step-*", memory_root])


def test_the_marks_of_a_replaced_save_go_without_delete(run, memory_root, transfer):
    save(run, 40, 50)
    modfs.sync(run, memory_root)
    save(run, 40, tag="new", rewind=True)
    (mark,) = Path(run).glob("step-40/*.committed")
    transfer(run, memory_root)
    assert modfs.glob(f"{memory_root}/step-40/modfs-*.c*") == [f"{memory_root}/step-40/{mark.name}"]
    assert resumed(memory_root) == "new 40"


def test_a_copy_that_resumes_elsewhere_says_so(run, tmp_path, transfer):
    save(run, 1)
    save(run, 1, rewind=True)
    save(tmp_path / "dst", 5)  # Its epoch is lower, but of another run.
    with pytest.warns(RuntimeWarning, match="resumes from step 5, and its source from step 1"):
        transfer(run, str(tmp_path / "dst"))


def test_an_old_backup_says_so_if_the_run_has_rewound_its_step(run, tmp_path):
    save(run, 8, 10)
    modfs.sync(run, tmp_path / "backup")
    save(run, 9, tag="new", rewind=True)
    with pytest.warns(RuntimeWarning, match="resumes from step 9, and its source from step 10"):
        modfs.sync(tmp_path / "backup", run)
    modfs.sync(tmp_path / "backup", run, delete=True)
    assert resumed(run) == "old 10"


def test_an_unfinished_step_leaves_a_committed_one_alone(run, tmp_path, transfer):
    save(tmp_path / "dst", 1)
    before = {path: path.read_bytes() for path in tmp_path.glob("dst/step-1/*")}
    with checkpoint.Manager(run) as manager:
        manager.save(1, {"w": np.ones(2)}, metric=0.5)
    for path in [*Path(run).glob("*/*.committed"), Path(run, "step-1", INDEX_NAME)]:
        path.unlink()
    transfer(run, str(tmp_path / "dst"))
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("call", [modfs.sync, modfs.copytree])
@pytest.mark.parametrize("step", [2, 3], ids=["replaced", "pruned"])
def test_a_copy_keeps_up_with_a_live_writer(memory_root, tmp_path, monkeypatch, call, step):
    passing, seen = faults.FaultyFileSystem._call, set()

    def interrupt(fs, method, path, action):
        if len(fs.calls) == at - 1:
            fs.calls.append(faults.Call("save", source))
            save(source, step, tag="new", rewind=step == 2, keep_last=1)
        return passing(fs, method, path, action)

    monkeypatch.setattr(faults.FaultyFileSystem, "_call", interrupt)
    for at in itertools.count(1):
        source = f"{memory_root}/{at}"
        save(source, 2)
        with faults.inject(source) as calls:
            call(source, tmp_path / str(at))
        seen.add(resumed(tmp_path / str(at)))
        if len(calls) < at:
            break
    assert seen == {"old 2", f"new {step}"}


def test_all_of_a_step_is_written_durably(run, tmp_path, transfer, monkeypatch):
    save(run, 1)
    (tmp_path / "dst/step-1").mkdir(parents=True)
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    transfer(run, str(tmp_path / "dst"))
    written = [tmp_path / "dst", *(tmp_path / "dst").rglob("*")]
    assert len(written) >= 6
    assert [path for path in written if path.stat().st_ino not in synced] == []
