"""Train on two worker processes, lose one, and resume from gs:// on three new ones.

    python examples/data_parallel.py

The result must match that of one device. It needs the `dask` extra, and no cloud account: gs:// is
a server that it starts on loopback.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

import modfs
import modfs_dask
from modfs import checkpoint
from modfs import runtime as rt
from modfs.errors import Unavailable
from modfs_gcs.server import Server

RUN = "gs://example/run"
STEPS, SAVE_EVERY, KILL_AFTER = 4, 2, 3
BATCH, FEATURES, RATE = 48, 8, 0.2


def batch(step: int) -> tuple[Any, Any]:
    """A step's rows of a linear problem, which are the same however often they are asked for."""
    x = np.random.default_rng(step).normal(size=(BATCH, FEATURES)).astype(np.float32)
    return x, x @ np.arange(FEATURES, dtype=np.float32)[:, None]


def initial_weights() -> rt.Variable:
    return rt.Variable(np.zeros((FEATURES, 1), np.float32))


def gradient(weights: rt.Variable, x: Any, y: Any) -> Any:
    with rt.Tape() as tape:
        error = x @ weights - y
        loss = rt.mean(error * error)
    return tape.gradient(loss, weights)


def train_on_one_device() -> Any:
    weights = initial_weights()
    for step in range(1, STEPS + 1):
        weights.assign_sub(RATE * gradient(weights, *map(rt.tensor, batch(step))))
    return weights.numpy()


def train_on_workers(client: Any, kill_after: int | None = None) -> Any:
    """Give each worker a replica of the weights, and an equal share of every batch."""
    with rt.Context() as context, checkpoint.Manager(RUN, keep_last=2) as manager:
        workers = modfs_dask.connect(context, client)
        parallel = rt.ParallelDevice(context, workers)
        with rt.device(parallel.name):
            weights = initial_weights()
        state = {"weights": weights}
        done, _ = manager.load_latest(into=state) or (0, state)
        print(f"starting from step {done} on {len(workers)} workers", flush=True)

        for step in range(done + 1, STEPS + 1):
            x, y = (parallel.pack(np.split(rows, len(workers))) for rows in batch(step))
            weights.assign_sub(RATE * parallel.all_reduce(gradient(weights, x, y), "mean"))
            if step % SAVE_EVERY == 0:
                manager.save(step, state)  # Straight from a worker to the store.
                print(f"saved step {step}", flush=True)
            if step == kill_after:
                os.kill(max(client.run(os.getpid).values()), signal.SIGKILL)
                print(f"killed a worker after step {step}", flush=True)
        return weights.numpy()


@contextmanager
def cluster_of(workers: int) -> Iterator[Any]:
    with (
        LocalCluster(  # type: ignore[no-untyped-call]
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs="CRITICAL",
        ) as cluster,
        Client(cluster) as client,  # type: ignore[no-untyped-call]
    ):
        yield client


def main() -> None:
    with Server(buckets=["example"]) as server:
        modfs.configure("gs://example", endpoint=server.url, anonymous=True)
        with cluster_of(2) as client:
            try:
                train_on_workers(client, KILL_AFTER)
            except Unavailable as error:
                print(f"training stopped: {error}", flush=True)
            else:
                sys.exit("the loss of a worker went unnoticed")
        with cluster_of(3) as client:
            resumed = train_on_workers(client)

    expected = train_on_one_device()
    np.testing.assert_allclose(resumed, expected, rtol=1e-5, atol=1e-5)
    print(f"the weights match one device's, to within {np.abs(resumed - expected).max():.1e}")


if __name__ == "__main__":
    main()
