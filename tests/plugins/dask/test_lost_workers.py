import os
import signal

import psutil
import pytest

import modfs_dask
from modfs import runtime as rt
from modfs.errors import Unavailable


def test_life_of_a_local_cluster(context):
    """One story, since starting a cluster takes seconds."""
    doomed, survivor = modfs_dask.connect(context)
    device = context._find(doomed)
    client = device.client
    pids = client.run(os.getpid)
    listening = [
        connection.laddr.ip
        for pid in [os.getpid(), *pids.values()]
        for connection in psutil.Process(pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}

    with rt.device(doomed):
        lost = rt.Variable(1.0)
    kept = rt.tensor(2.0).to(survivor)
    watcher = rt.Context()  # It learns of the death only after the nanny has acted.
    modfs_dask.connect(watcher, client)
    with watcher:
        unaware = rt.tensor(3.0).to(doomed)

    device.timeout = 1
    os.kill(pids[device.address], signal.SIGSTOP)
    try:
        with pytest.raises(Unavailable, match="silent for 1 s"):
            lost.numpy()
        assert float(kept) == 2
    finally:
        os.kill(pids[device.address], signal.SIGCONT)
    modfs_dask.connect(context)
    assert float(lost) == 1

    os.kill(pids[device.address], signal.SIGKILL)
    for use in (lambda: kept + lost, lost.numpy, lambda: lost + 1, lambda: kept.to(doomed)):
        with pytest.raises(Unavailable):
            use()
    assert float(kept * kept) == 4

    fresh = "/job:worker/task:2/device:CPU:0"
    assert modfs_dask.connect(context, workers=2) == [survivor, fresh]
    assert float(kept.to(fresh) + 1) == 3
    with pytest.raises(Unavailable, match="died"):
        unaware.numpy()

    assert modfs_dask.connect(context, workers=1) in ([survivor], [fresh])
    pids = client.run(os.getpid)
    modfs_dask.disconnect(context)
    assert not any(map(psutil.pid_exists, pids.values()))
    with pytest.raises(Unavailable):
        kept.numpy()


def test_another_process_at_the_same_address_runs_nothing(context, names, tmp_path):
    device = context._find(names[0])
    device.worker_id = "that of the process before"
    with pytest.raises(Unavailable, match="restarted"):
        device.submit(os.mkdir, str(tmp_path / "ran")).wait()
    assert not (tmp_path / "ran").exists()
