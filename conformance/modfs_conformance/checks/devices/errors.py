"""A failure is raised, never turned into a result, and the device goes on working."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest

import modfs
import modfs.runtime as rt
from modfs.errors import InvalidArgument, Unimplemented
from modfs.runtime.extend import OPS
from modfs_conformance.checks.devices._tensors import on


def _fail(xp: Any, x: Any) -> Any:
    raise ValueError("this kernel always fails")


# It is in no table, so a device that has kernels of its own may refuse it instead.
_FAILING = rt.Op("AlwaysFails", _fail, lambda x: x)


def _assert_still_works(device: rt.Device) -> None:
    with rt.Context(soft_placement=True), rt.device(device.name):
        assert (on(device, [1.0, 2.0]) + 1).numpy().tolist() == [2, 3]


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_failed_kernel_is_raised_by_name(device: rt.Device, asynchronous: bool) -> None:
    """A kernel's failure is a `modfs.Error` that names the op, by the time its result is read."""
    with rt.Context(asynchronous=asynchronous), pytest.raises(modfs.Error, match=_FAILING.name):
        _FAILING(on(device, [1.0])).numpy()
    _assert_still_works(device)


def test_unread_failure_is_raised_by_synchronize(device: rt.Device) -> None:
    """A failure whose result nobody reads is raised by `synchronize` at the latest."""

    def fail_unread() -> None:
        _FAILING(on(device, [1.0]))
        device.synchronize()

    with pytest.raises(modfs.Error, match=_FAILING.name):
        fail_unread()
    _assert_still_works(device)


@pytest.mark.parametrize("index", [3, -4])
def test_index_out_of_range_is_refused(device: rt.Device, index: int) -> None:
    """Gathering beyond either end raises `InvalidArgument`. It neither wraps nor clips."""
    kind = InvalidArgument if device.supports(OPS["Gather"]) else Unimplemented
    with pytest.raises(kind, match="Gather"):
        rt.gather(on(device, [1.0, 2.0, 3.0]), on(device, [0, index])).numpy()
    _assert_still_works(device)


@pytest.mark.parametrize(
    ("name", "first", "attrs"),
    [("TakeAlongAxis", [[1.0], [2.0]], {"axis": 0}), ("Power", [[2], [3]], {})],
    ids=["index", "exponent"],
)
def test_other_stray_integer_is_refused(
    device: rt.Device, name: str, first: Any, attrs: dict[str, Any]
) -> None:
    """A stray index along an axis, or an integer's negative exponent, raises `InvalidArgument`."""
    kind = InvalidArgument if device.supports(OPS[name]) else Unimplemented
    with pytest.raises(kind, match=name):
        OPS[name](on(device, first), on(device, [[0], [-3]]), **attrs).numpy()
    _assert_still_works(device)


@pytest.mark.parametrize("label", [2, -1])
def test_label_out_of_range_is_refused(device: rt.Device, label: int) -> None:
    """A label that is not a class raises `InvalidArgument`. It does not give a loss of NaN."""
    kind = InvalidArgument if device.supports(OPS["CrossEntropy"]) else Unimplemented
    with pytest.raises(kind, match="CrossEntropy"):
        rt.cross_entropy(on(device, [[1.0, 2.0]]), on(device, [label])).numpy()
    _assert_still_works(device)


def test_cast_out_of_range_is_no_error(device: rt.Device) -> None:
    """A float that an integer dtype cannot hold becomes the nearer end of its range, and NaN 0."""
    with rt.Context(soft_placement=True), rt.device(device.name):
        seen = rt.cast(on(device, [-1.0, 300.0, np.inf, np.nan]), "uint8").numpy()
    assert seen.tolist() == [0, 255, 255, 0]


def test_division_by_zero_is_no_error(device: rt.Device) -> None:
    """Floating-point division by zero gives an infinity or NaN."""
    with rt.Context(soft_placement=True), rt.device(device.name):
        seen = (on(device, [1.0, -1.0, 0.0]) / 0).numpy()
    np.testing.assert_array_equal(seen, [np.inf, -np.inf, np.nan])
