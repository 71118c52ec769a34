"""The bytes that cross the client's sockets while workers save and restore their variables."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np

import modfs
import modfs_dask
from benchmarks.gcs_clients import BUCKET, serve
from benchmarks.harness import MIB, Action, Bench
from modfs import checkpoint
from modfs import runtime as rt

VARIABLES, VARIABLE_SIZE = 4, 16 * MIB
TOTAL = VARIABLES * VARIABLE_SIZE
# Tasks, heartbeats and the index do cross. A sixty-fourth of one variable would exceed this.
MOST_BYTES = 256 << 10

# How to tell the bytes that a call moved, from its first argument and its result.
MOVED: dict[str, Callable[[Any, Any], int]] = {
    "send": lambda _, count: count,
    "sendall": lambda data, _: memoryview(data).nbytes,
    "sendmsg": lambda _, count: count,
    "recv": lambda _, data: len(data),
    "recv_into": lambda _, count: count,
}


def socket_bytes(action: Action) -> int:
    """Count what every socket of this process moves, the scheduler's among them."""
    counts: list[int] = []

    def counting(name: str) -> Callable[..., Any]:
        real = getattr(socket.socket, name)

        def method(self: socket.socket, first: Any, *rest: Any) -> Any:
            result = real(self, first, *rest)
            counts.append(MOVED[name](first, result))
            return result

        return method

    with ExitStack() as patches:
        for name in MOVED:
            patches.enter_context(mock.patch.object(socket.socket, name, counting(name)))
        action()
    return sum(counts)


def run(bench: Bench) -> None:
    with serve() as url, rt.Context() as context:
        bucket = f"gs://{BUCKET}"
        modfs.configure(bucket, endpoint=url, anonymous=True)
        try:
            measure(bench, f"{bucket}/remote", modfs_dask.connect(context, workers=2))
        finally:
            modfs_dask.disconnect(context)
            modfs.configure(bucket, endpoint=None, anonymous=None)


def measure(bench: Bench, uri: str, devices: list[str]) -> None:
    values = np.random.default_rng(0).random((VARIABLES, VARIABLE_SIZE // 4), np.float32)

    def place(arrays: Any) -> list[rt.Variable]:
        variables = []
        for number, array in enumerate(arrays):
            with rt.device(devices[number % len(devices)]):
                variables.append(rt.Variable(array))
        return variables

    state, target = place(values), place(np.zeros_like(values))
    title = f"Bytes through the client, for {TOTAL // MIB} MiB on two workers and gs://"
    bench.heading(title)
    relayed = socket_bytes(lambda: checkpoint.save(f"{uri}-relayed", [v.numpy() for v in state]))
    bench.judge(title, f"fetching and saving, as a control: {relayed:,}", relayed >= 2 * TOTAL)
    for name, count in {
        "save": socket_bytes(lambda: checkpoint.save(uri, state)),
        "restore": socket_bytes(lambda: checkpoint.restore(uri, target)),
    }.items():
        bench.judge(title, f"{name}: {count:,}; target at most {MOST_BYTES:,}", count <= MOST_BYTES)
    np.testing.assert_array_equal([variable.numpy() for variable in target], values)
