"""However late a device runs its ops, the results are those of running them in order.

Placement is soft here, so that a device which declines an op is still tested.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modfs.runtime as rt
from modfs_conformance.checks.devices._tensors import on

both_modes = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
_SIZE, _STEPS = 50_000, 20


def _values(tensor: rt.Tensor) -> list[float]:
    return [float(value) for value in np.unique(tensor.numpy())]


def _chain(device: rt.Device, start: int, asynchronous: bool) -> list[float]:
    with rt.Context(asynchronous=asynchronous, soft_placement=True), rt.device(device.name):
        x = on(device, np.full(_SIZE, start), np.float32)
        for _ in range(_STEPS):
            x = rt.move(x) * -1 + 3
            x = 4 - rt.move(x)
        return _values(x)


@both_modes
def test_get_waits_for_a_chain_of_ops(device: rt.Device, asynchronous: bool) -> None:
    """Each op sees the finished result of the one before, and so does `get`, unsynchronized."""
    assert _chain(device, 5, asynchronous) == [5 + _STEPS]


@both_modes
def test_reads_and_updates_keep_their_order(device: rt.Device, asynchronous: bool) -> None:
    """An op that reads a variable sees every earlier update, and no later one."""
    with rt.Context(asynchronous=asynchronous, soft_placement=True), rt.device(device.name):
        variable = rt.Variable(np.zeros(_SIZE, np.float32))
        doubled = []
        for _ in range(_STEPS):
            variable.assign_add(1)
            doubled.append(variable * 2)
    assert [_values(x) for x in doubled] == [[2 * (step + 1)] for step in range(_STEPS)]


def test_fetched_array_outlasts_later_ops(device: rt.Device) -> None:
    """An array that was fetched does not change when its variable does."""
    with rt.Context(soft_placement=True), rt.device(device.name):
        variable = rt.Variable(np.zeros(_SIZE, np.float32))
        before = variable.numpy()
        variable.assign_add(1)
    assert (float(before.max()), _values(variable.read())) == (0, [1])


def test_threads_share_the_device(device: rt.Device) -> None:
    """Threads that use the device at once each get their own results."""
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda start: _chain(device, start, False), range(4)))
    assert seen == [[start + _STEPS] for start in range(4)]
