"""Every op in the table, against the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import modfs.runtime as rt
from modfs.errors import InvalidArgument, Unimplemented
from modfs.runtime.extend import OPS, cpu
from modfs_conformance.checks.devices._tensors import on

# Each example's float64 inputs are tried in all of these. Integers must agree exactly.
_TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2, "int32": 0}


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.kernel])
def test_op_agrees_with_the_cpu_or_is_refused(device: rt.Device, name: str) -> None:
    """An op gives the CPU's result and changes no input. If declined, it is refused by name."""
    op = OPS[name]
    # Reading and assigning a variable run no kernel, so they cannot be declined.
    is_declined = not device.supports(op) and op.variable not in ("read", "assign")
    cases = list(_cases(op))
    assert cases, f"{name} has no example to try"
    for arrays, attrs, expected, tolerance in cases:
        inputs = [on(device, array) for array in arrays]
        call = f"{name}({', '.join([*(str(x.spec) for x in inputs), *map(str, attrs.items())])})"
        if is_declined:
            with pytest.raises(Unimplemented, match=name):
                _run(device, op, inputs, attrs)
            continue
        _compare(call, _run(device, op, inputs, attrs), expected, tolerance)
        for tensor, array in zip(inputs, arrays, strict=True):
            assert tensor.numpy().tobytes() == array.tobytes(), f"{call} changed an input"
        if op.in_place and not op.variable:
            moved = [rt.move(on(device, array)) for array in arrays]
            seen = _run(device, op, moved, attrs)
            _compare(f"{call}, given its inputs' buffers,", seen, expected, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_long_sum_keeps_its_digits(device: rt.Device, dtype: str) -> None:
    """A sum down a long leading axis accumulates in something wider than its dtype."""
    tenths = np.full((300_000, 2), 0.1).astype(dtype)
    with rt.Context(soft_placement=True), rt.device(device.name):
        seen = rt.sum(on(device, tenths), 0).numpy()
    expected = tenths.sum(0, np.float64).astype(dtype)
    _compare(f"Sum({dtype}[300000,2], axis=0)", seen, expected, _TOLERANCES[dtype])


def _cases(
    op: rt.Op,
) -> Iterator[tuple[list[NDArray[Any]], Mapping[str, Any], NDArray[Any], float]]:
    """Yield each example in each dtype that the CPU takes, with the CPU's result."""
    for inputs, attrs in op.examples:
        for name, tolerance in _TOLERANCES.items():
            scale = 1 if tolerance else 4  # Or most values would become 0 or 1.
            arrays = [
                np.asarray(x * scale).astype(name) if x.dtype == np.float64 else x
                for x in map(np.asarray, inputs)
            ]
            try:
                expected = _run(cpu(0), op, [on(cpu(0), array) for array in arrays], attrs)
            except InvalidArgument:
                continue
            yield arrays, attrs, expected, tolerance


def _run(
    device: rt.Device, op: rt.Op, inputs: Sequence[Any], attrs: Mapping[str, Any]
) -> NDArray[Any]:
    with rt.device(device.name):
        if op.variable:
            inputs = [rt.Variable(inputs[0]), *inputs[1:]]
        result: rt.Tensor = op(*inputs, **attrs)
    assert result.device == device.name
    return result.numpy()


def _compare(call: str, seen: NDArray[Any], expected: NDArray[Any], tolerance: float) -> None:
    if (seen.dtype, seen.shape) != (expected.dtype, expected.shape):
        ours, theirs = (rt.Spec(x.dtype, x.shape) for x in (expected, seen))
        pytest.fail(f"{call} gave {theirs}, and the CPU gives {ours}")
    wide = seen.astype(np.float64), expected.astype(np.float64)
    if not np.allclose(*wide, rtol=tolerance, atol=tolerance, equal_nan=True):
        pytest.fail(f"{call} differs\nexpected: {wide[1].tolist()}\nseen:     {wide[0].tolist()}")
