"""Which ops the GPU runs, sends to the host or skips. NumPy stands in for CuPy."""

import contextlib
import sys
import types

import numpy as np
import pytest

import modfs.runtime as rt
from modfs.errors import InvalidArgument
from modfs_cuda import GPU


class DeviceArray(np.ndarray):
    def set(self, host):
        self[...] = host

    def get(self, out):
        out[...] = self
        return out


@pytest.fixture
def cupy(monkeypatch):
    cupy = types.ModuleType("cupy")
    cupy.__getattr__ = lambda name: getattr(np, name)
    cupy.empty = DeviceArray
    cupy.asarray = lambda array: np.asanyarray(array).view(DeviceArray)
    cupy.take = lambda *arguments: np.take(*arguments, mode="wrap")
    stream = contextlib.nullcontext(types.SimpleNamespace(synchronize=lambda: None))
    cupy.cuda = types.SimpleNamespace(
        Device=contextlib.nullcontext, Stream=types.SimpleNamespace(null=stream)
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx", types.SimpleNamespace(empty_pinned=np.empty))
    with rt.Context() as context, rt.device(context.add_device(GPU(0))):
        yield cupy


@pytest.mark.parametrize(
    ("takes", "gives", "fields", "namespaces"),
    [
        ("int32", "int32", {}, ["cupy"]),
        ("int32", "int32", {"scatters": True}, ["numpy"]),
        ("float32", "float32", {"scatters": True}, ["cupy"]),
        ("float32", "bfloat16", {}, ["numpy"]),
        ("bfloat16", "bfloat16", {}, ["numpy"]),
        ("bfloat16", "bfloat16", {"returns_input": True}, []),
    ],
)
def test_an_ops_fields_and_dtypes_choose_where_it_runs(cupy, takes, gives, fields, namespaces):
    seen = []

    def kernel(xp, x):
        seen.append(xp.__name__)
        return x.astype(gives)

    op = rt.Op("Convert", kernel, lambda x: rt.Spec(np.dtype(gives), x.shape), **fields)
    result = op(rt.tensor([1, 2], takes))
    assert (result.numpy().tolist(), result.dtype.name, seen) == ([1, 2], gives, namespaces)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: rt.gather(rt.tensor([1.0, 2.0]), [2]), "index 2 is out of range"),
        (lambda: rt.cross_entropy(rt.tensor([1.0, 2.0]), -1), "label -1 is out of range"),
        (lambda: rt.tensor(2) ** -1, "negative exponent -1"),
    ],
)
def test_an_integer_that_cupy_would_take_in_silence_is_refused(cupy, use, message):
    with pytest.raises(InvalidArgument, match=message):
        use()


def test_an_op_with_no_operand_runs_on_the_gpu(cupy):
    ramp = rt.arange(3)
    assert (ramp.numpy().tolist(), ramp.device[-5:]) == ([0, 1, 2], "GPU:0")
