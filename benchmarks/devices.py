"""What remote devices add to Dask's own costs."""

from typing import Any

import numpy as np

import modfs_dask
from benchmarks.harness import Bench
from modfs import runtime as rt
from modfs_dask.job import local_cluster

OPS = 100


def run(bench: Bench) -> None:
    with local_cluster(2) as cluster, cluster.get_client() as client:
        with rt.Context() as context:
            names = modfs_dask.connect(context, client)
            _function(bench, client, names[0])
        modfs_dask.disconnect(context)


def _function(bench: Bench, client: Any, name: str) -> None:
    def chain(x: Any) -> Any:
        for _ in range(OPS // 2):
            x = x * 0.5 + 1.0
        return x

    array = np.ones((4, 4), np.float32)
    with rt.device(name):
        x = rt.tensor(array)
    traced, worker = rt.function(chain), next(iter(client.nthreads()))
    np.testing.assert_array_equal(traced(x).numpy(), chain(array))

    def round_trip() -> Any:
        return client.submit(np.negative, array, pure=False, workers=[worker]).result()

    bench.compare(
        f"A function of {OPS} ops on one worker, with its result fetched",
        {"Dask round trip": round_trip, "modfs": lambda: traced(x).numpy()},
        at_most={"Dask round trip": 3},
        rounds=20,
    )
