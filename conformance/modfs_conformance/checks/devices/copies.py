"""Data reaches the device and comes back, bit for bit."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pytest

import modfs.runtime as rt
from modfs import checkpoint
from modfs.dtypes import RUNTIME_DTYPES
from modfs.runtime.extend import cpu
from modfs_conformance.checks.devices._tensors import assert_identical, noise, on

every_dtype = pytest.mark.parametrize("dtype", RUNTIME_DTYPES)
_FLOAT32 = np.dtype(np.float32)


@every_dtype
def test_round_trip_keeps_every_bit(device: rt.Device, dtype: str) -> None:
    """`get` returns the dtype, shape and bits that `put` took, of scalars and empty arrays too."""
    for shape in (), (0,), (2, 0, 3), (1,), (3, 5, 7), (100_003,):
        array = noise(RUNTIME_DTYPES[dtype], shape)
        assert_identical(on(device, array).numpy(), array)


@every_dtype
def test_copies_between_devices_keep_every_bit(device: rt.Device, dtype: str) -> None:
    """`receive` copies from the CPU and from the device itself, and the CPU can copy back."""
    array = noise(RUNTIME_DTYPES[dtype], (4, 300))
    there = device.receive(device, device.receive(cpu(0), array.copy()))
    assert_identical(cpu(0).receive(device, there), array)


def test_put_takes_any_layout(device: rt.Device) -> None:
    """`put` takes read-only arrays, and transposed, reversed, strided and broadcast ones."""
    array = noise(_FLOAT32, (4, 6))
    array.flags.writeable = False
    for view in array, array.T, array[::-1], array[:, ::2], np.broadcast_to(array[0], (3, 6)):
        assert_identical(device.get(device.put(view)), view)


def test_later_copies_leave_earlier_ones_alone(device: rt.Device) -> None:
    """No two transfers share a buffer, in either direction."""
    tensors = [on(device, np.full(1000, n)) for n in range(8)]
    arrays = [tensor.numpy() for tensor in tensors]
    assert [set(array.tolist()) for array in arrays] == [{n} for n in range(8)]


def test_variables_return_from_a_checkpoint(device: rt.Device, tmp_path: Path) -> None:
    """A checkpoint saves variables of every dtype from the device, and restores them onto it."""
    arrays = {name: noise(dtype, (3, 5)) for name, dtype in RUNTIME_DTYPES.items()}
    with rt.device(device.name):
        saved = {name: rt.Variable(array) for name, array in arrays.items()}
        restored = {name: rt.Variable(np.zeros_like(array)) for name, array in arrays.items()}
    checkpoint.save(tmp_path / "saved", saved)
    checkpoint.restore(tmp_path / "saved", restored)
    for name, variable in restored.items():
        assert variable.device == device.name
        assert_identical(variable.numpy(), arrays[name])
