import os
import threading
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import modfs
import modfs_dask
from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound, Unavailable
from modfs.files import mounts
from modfs.runtime import extend
from modfs_dask.device import RemoteDevice
from modfs_gcs.server import Server

VALUES = {
    "matrix": np.arange(12_000, dtype=np.float32).reshape(100, 120),
    "half": np.arange(5).astype(bfloat16),
    "scalar": np.array(7),
    "empty": np.zeros((0, 3)),
}


def spread(names, change=np.array):
    state = {}
    for number, (key, value) in enumerate(VALUES.items()):
        with rt.device(names[number % len(names)]):
            state[key] = rt.Variable(change(value))
    return state


def assert_holds_the_values(state):
    for key, value in VALUES.items():
        found = np.asarray(state[key])
        assert (found.dtype, found.shape) == (value.dtype, value.shape)
        assert found.tobytes() == value.tobytes()


@pytest.fixture
def sealed(monkeypatch):
    """Call a function, during which no array may come to this process or leave it."""

    def call(function, *args):
        with monkeypatch.context() as patch:
            for method in "get", "put":
                patch.setattr(RemoteDevice, method, lambda *_: pytest.fail("an array travelled"))
            return function(*args)

    return call


@pytest.mark.parametrize("store", ["file", "gs"])
def test_workers_save_and_restore_onto_another_number_of_them(names, sealed, store, request):
    uri = request.getfixturevalue(f"{store}_root")
    sealed(checkpoint.save, uri, spread(names) | {"local": np.ones(3), "step": 4})
    assert len(checkpoint.inspect(uri).shards) == 4
    assert_holds_the_values(checkpoint.load(uri, framework="numpy"))

    target = spread(names[1:], np.zeros_like) | {"local": np.zeros(3), "step": 0}
    state = sealed(checkpoint.restore, uri, target)
    assert_holds_the_values(target)
    assert [target[key].device for key in VALUES] == names[1:] * 2
    assert (state["step"], list(state["local"])) == (4, [1, 1, 1])


def test_replicas_are_saved_once_and_only_if_they_are_equal(context, names, sealed, file_root):
    pair, others = rt.ParallelDevice(context, names[:2]), rt.ParallelDevice(context, names[1:])
    sealed(checkpoint.save, file_root, spread([pair.name]))
    with pytest.raises(FailedPrecondition, match="no single value"):
        checkpoint.save(file_root, [pair.pack([1.0, 2.0])])
    target = spread([others.name], np.zeros_like)
    assert_holds_the_values(sealed(checkpoint.restore, file_root, target))


def test_a_restored_shared_variable_changes_for_all_who_share_it(names, file_root):
    with rt.device(names[0]):
        ours, theirs = (modfs_dask.shared_variable(file_root, 1) for _ in range(2))
    checkpoint.save(file_root, [ours])
    theirs.assign_add(1)
    checkpoint.restore(file_root, [ours])
    assert int(theirs) == 1


def test_a_store_of_one_process_is_reached_through_the_client(names, memory_root):
    checkpoint.save(memory_root, spread(names))
    assert_holds_the_values(checkpoint.restore(memory_root, spread(names, np.zeros_like)))


def test_workers_that_see_another_store_neither_save_nor_restore(names, monkeypatch):
    uri, state = "gs://test/apart", spread(names[:1])
    with Server(buckets=["test"]) as other:
        ours = mounts.start("gs", "test", {"endpoint": other.url, "anonymous": True})
        monkeypatch.setitem(mounts.mounts, ("gs", "test"), ours)
        checkpoint.save(uri, VALUES)
        with pytest.raises(NotFound, match="do not share one store"):
            checkpoint.restore(uri, state)
        with pytest.raises(FailedPrecondition, match="must share one store"):
            checkpoint.save(uri, state)
        assert_holds_the_values(checkpoint.load(uri))


def test_an_asynchronous_save_keeps_the_values_of_its_call(names, sealed, file_root, monkeypatch):
    with rt.device(names[0]):
        variable = rt.Variable([1.0, 2.0])
    changed = threading.Event()
    with checkpoint.Manager(file_root) as manager:
        sealed(manager.save, 1, [variable])
        monkeypatch.setattr(RemoteDevice, "get", lambda *_: pytest.fail("an array travelled"))
        manager.save_async(2, [variable], progress=lambda *_: changed.wait(60))
        variable.assign_add(variable)
        changed.set()
        step, (tensor,) = sealed(manager.load_latest, [variable.read()])
    monkeypatch.undo()
    assert (step, tensor.device, list(tensor.numpy())) == (2, names[0], [1, 2])


def test_a_relative_path_is_the_clients(names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint.save("relative", spread(names[:1]))
    assert_holds_the_values(checkpoint.restore("relative", spread(names[:1], np.zeros_like)))


def test_damage_that_a_worker_finds_is_data_loss_and_changes_no_variable(names, file_root):
    checkpoint.save(file_root, spread(names))
    shard = max(Path(file_root).glob("*.safetensors"), key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    target = spread(names, np.zeros_like)
    with pytest.raises(DataLoss, match="matrix"):
        checkpoint.restore(file_root, target)
    assert int(target["scalar"]) == 0


def test_a_mismatch_is_refused_before_a_worker_reads(names, file_root):
    checkpoint.save(file_root, VALUES)
    with pytest.raises(InvalidArgument, match="reshaped"):
        checkpoint.restore(file_root, spread(names[:1], np.ravel))


def test_a_worker_that_dies_during_a_save_commits_nothing(context, file_root):
    state = spread(modfs_dask.connect(context, workers=1)) | {"local": np.ones(3)}
    device, _ = extend.data_of(state["scalar"])
    checkpoint.save(file_root, state)
    before = checkpoint.inspect(file_root).save_id

    def die_on_writing():
        from modfs.files.location import GuardedWriter

        GuardedWriter.write = lambda *_: os._exit(1)

    device.client.run(die_on_writing)
    with pytest.raises(Unavailable, match="task:0"):
        checkpoint.save(file_root, state)
    assert checkpoint.inspect(file_root).save_id == before
    assert_holds_the_values(checkpoint.load(file_root, framework="numpy"))
    checkpoint.gc(file_root, min_age=0)
    assert len(modfs.listdir(file_root)) == 3
