import multiprocessing
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import modfs
import modfs_dask
from modfs import runtime as rt
from modfs.errors import Internal, InvalidArgument, Unavailable, Unimplemented

LIBRARY = """
import os
import modfs
from modfs import runtime as rt

def modfs_ops():
    same = lambda x: x
    return [
        rt.Op("RemotePid", lambda xp, x: xp.full_like(x, os.getpid()), same),
        rt.Op("RemoteWrongShape", lambda xp, x: x[None], same),
    ]

modfs_ops = modfs.hookimpl(modfs_ops)
"""


def tasks_held(client):
    """Each task that the scheduler remembers, and the workers that have its result."""
    return client.run_on_scheduler(
        lambda dask_scheduler: {
            key: [worker.address for worker in task.who_has or ()]
            for key, task in dask_scheduler.tasks.items()
        }
    )


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_ops_run_where_they_are_placed(names):
    assert names == [f"/job:worker/task:{task}/device:CPU:0" for task in range(3)]
    with rt.device(names[0]):
        x = rt.tensor(np.ones(10_000)) + 1
    with rt.device(names[1]):
        y = rt.sum(x)
    assert (x.device, y.device, float(y)) == (names[0], names[1], 20_000)


@pytest.mark.parametrize("dtype", [bool, np.int8, ml_dtypes.bfloat16, np.complex64])
@pytest.mark.parametrize("shape", [(), (0, 2), (200, 100)])
def test_copies_keep_every_bit(names, dtype, shape):
    array = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    back = rt.tensor(array).to(names[0]).to(names[1]).numpy()
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


def test_tensors_go_straight_from_worker_to_worker(context, client, names):
    source, target = (context._find(name).address for name in names[:2])
    x = rt.tensor(np.ones(100_003)).to(names[0])
    assert float(rt.sum(x.to(names[1]))) == 100_003
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_outgoing_log), workers=[source])
    key = x._buffer.data.future.key
    assert [sent["who"] for sent in logs[source] if key in sent["keys"]] == [target]


def test_training_leaves_only_its_variable_and_that_goes_with_its_handle(client, names):
    before = tasks_held(client).keys()
    with rt.device(names[0]):
        weight = rt.Variable(1.0)
    for _ in range(5):
        with rt.device(names[1]), rt.Tape() as tape:
            loss = weight * weight
        weight.assign_sub(0.25 * tape.gradient(loss, weight))
    del tape, loss
    assert float(weight) == 0.5**5
    eventually(lambda: len(tasks_held(client).keys() - before) == 1)
    del weight
    eventually(lambda: not tasks_held(client).keys() - before)


def test_kernel_error_names_its_op_and_spoils_nothing(names):
    with rt.device(names[0]):
        x = rt.tensor([1.0, 2.0])
        with pytest.raises(InvalidArgument, match=r"Gather\("):
            rt.gather(x, [7])
        assert float(rt.sum(x)) == 3


def test_op_libraries_travel_and_other_ops_do_not(context, client, names, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "remote_ops.py"
    path.write_text(LIBRARY)
    pid, wrong_shape = rt.load_library(path)
    pids = client.run(lambda: __import__("os").getpid())
    with rt.device(names[2]):
        assert int(pid(rt.tensor(0))) == pids[context._find(names[2]).address]
        with pytest.raises(Internal, match=r"RemoteWrongShape.*its shape rule"):
            wrong_shape(rt.tensor(0))
        with pytest.raises(Unimplemented, match=r"no op Stray.*load_library"):
            rt.Op("Stray", lambda xp, x: x, lambda x: x)(rt.tensor(0))


def test_workers_reach_the_store(context, names, gs_root):
    context._find(names[0]).submit(modfs.write_bytes, f"{gs_root}/a", b"remote").wait()
    assert modfs.read_bytes(f"{gs_root}/a") == b"remote"


def test_update_keeps_survivors_and_never_reuses_a_name(context, names):
    addresses = [context._find(name).address for name in names]
    removed, kept = (rt.tensor(5).to(name) for name in names[:2])
    assert modfs_dask.connect(context, workers=addresses[1:]) == names[1:]
    assert names[0] not in context.devices()
    for use in (lambda: kept.to(names[0]), removed.numpy, lambda: kept + removed):
        with pytest.raises(Unavailable, match=r"task:0.*removed"):
            use()
    assert modfs_dask.connect(context) == [*names[1:], "/job:worker/task:3/device:CPU:0"]
    assert int(kept + 1) == 6


def test_failed_update_changes_nothing(context, names):
    with pytest.raises(Unavailable, match="not in the cluster"):
        modfs_dask.connect(context, workers=["absent"])
    assert modfs_dask.connect(context) == names


def test_scheduler_that_does_not_answer_is_unavailable(context):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="scheduler"):
            modfs_dask.connect(context, f"tcp://127.0.0.1:{unused.getsockname()[1]}", timeout=0.2)


@pytest.mark.parametrize("bad", [{"client": 3}, {"workers": 0}, {"workers": []}, {"timeout": 0}])
def test_bad_arguments_are_named(context, bad):
    with pytest.raises(InvalidArgument, match=next(iter(bad))):
        modfs_dask.connect(context, **bad)


@pytest.fixture
def other(client):
    """A second context, with a client of its own."""
    other = rt.Context()
    modfs_dask.connect(other, client.scheduler.address)
    yield other
    modfs_dask.disconnect(other)


def test_contexts_share_only_the_variables_that_they_ask_to(names, other):
    with rt.device(names[0]):
        mine, ours = rt.Variable(1, name="w"), modfs_dask.shared_variable("w", 2)
    with other, rt.device(names[0]):
        theirs, also_ours = rt.Variable(3, name="w"), modfs_dask.shared_variable("w", 4)
        earlier = also_ours.read()
        with pytest.raises(InvalidArgument, match="'w' is int64"):
            modfs_dask.shared_variable("w", [1.0])
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda variable: variable.assign_add(10), [ours, also_ours] * 2))
    assert [int(v) for v in (mine, theirs, earlier, ours, also_ours)] == [1, 3, 2, 42, 42]


def test_functions_and_asynchronous_ops_update_a_shared_variable(client, names):
    with rt.device(names[1]):
        count = modfs_dask.shared_variable("count", 0)
    with rt.Context(asynchronous=True) as lazy, rt.device(modfs_dask.connect(lazy, client)[1]):
        same = modfs_dask.shared_variable("count", 0)
        same.assign_add(1)
    with rt.device(names[1]):
        assert int(rt.function(lambda x: count.assign_add(x * 2))(rt.tensor(5))) == 11
    assert int(same) == 11


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_is_refused_a_shared_variable_and_gets_no_stale_copy(names):
    with rt.device(names[0]):
        ours, theirs = (modfs_dask.shared_variable("forked", 1) for _ in range(2))
    theirs.assign_add(1)

    def child():
        for use in ours.read, lambda: ours.assign(theirs):
            with pytest.raises(Unavailable, match="forked"):
                use()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert (process.exitcode, int(ours)) == (0, 2)


def test_only_remote_variables_can_be_shared():
    with pytest.raises(InvalidArgument, match="only on a remote task"):
        modfs_dask.shared_variable("w", 1)
