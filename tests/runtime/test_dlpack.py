import ctypes
import gc
import mmap
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

from modfs import runtime as rt
from modfs.dtypes import RUNTIME_DTYPES
from modfs.errors import InvalidArgument, Unimplemented
from modfs.runtime.devices import capsules
from modfs.runtime.devices.base import Device
from modfs.runtime.tensors import adopt

VERSIONS = pytest.mark.parametrize("version", [None, (1, 0)])


def address(value):
    return np.asarray(value).ctypes.data


@pytest.mark.parametrize("name", [name for name in RUNTIME_DTYPES if hasattr(torch, name)])
def test_pytorch_shares_every_dtype_both_ways(name):
    source = torch.tensor([[1, 2], [4, 8]]).to(getattr(torch, name))
    imported = rt.from_dlpack(source)
    assert (imported.dtype.name, address(imported)) == (name, source.data_ptr())
    assert imported.numpy().tolist() == source.tolist()
    back = torch.from_dlpack(imported)
    assert (back.dtype, back.shape, back.data_ptr()) == (source.dtype, (2, 2), source.data_ptr())


@pytest.mark.parametrize("name", ["bool", "int8", "float32", "bfloat16", "float8_e4m3fn"])
def test_jax_shares_both_ways(name):
    source = jax.device_put(jnp.arange(64).astype(name), jax.devices("cpu")[0]).copy()
    imported = rt.from_dlpack(source)
    assert (imported.dtype.name, address(imported)) == (name, source.unsafe_buffer_pointer())
    back = jnp.from_dlpack(imported)
    assert (back.dtype, back.unsafe_buffer_pointer()) == (source.dtype, address(imported))
    assert jnp.from_dlpack(rt.tensor(np.asarray(source))).tolist() == source.tolist()


@pytest.mark.parametrize("name", RUNTIME_DTYPES)
def test_every_dtype_survives_a_round_trip(name):
    source = rt.tensor([1, 2], name)
    back = rt.from_dlpack(source)
    assert (back.spec, address(back)) == (source.spec, address(source))


def test_numpy_gets_shared_memory_read_only_and_a_copy_writable():
    source = rt.tensor([1.0, 2.0])
    shared, copied = np.from_dlpack(source), np.from_dlpack(source, copy=True)
    assert address(shared) == address(source) != address(copied)
    assert (shared.flags.writeable, copied.flags.writeable) == (False, True)
    assert address(rt.from_dlpack(shared)) == address(source)
    assert address(rt.from_dlpack(shared, copy=True)) != address(source)


@pytest.mark.parametrize(
    ("shape", "strides"), [((4, 1, 2), (2, 0, 1)), ((1, 4), (99, 1)), ((3, 0), (7, 5)), ((), ())]
)
def test_strides_that_are_never_stepped_do_not_matter(shape, strides):
    source = torch.arange(8.0).as_strided(shape, strides)
    capsule = source.__dlpack__()
    for axis, stride in enumerate(strides):  # PyTorch may have tidied them.
        capsules.header_of(capsule).strides[axis] = stride
    imported = rt.from_dlpack(capsule, copy=False)
    assert (imported.shape, imported.numpy().tolist()) == (shape, source.tolist())
    assert source.numel() == 0 or address(imported) == source.data_ptr()
    assert torch.equal(torch.from_dlpack(imported), source)


def test_absent_strides_mean_row_major():
    source = np.arange(6).reshape(2, 3)
    capsule = source.__dlpack__()
    capsules.header_of(capsule).strides = None
    imported = rt.from_dlpack(capsule, copy=False)
    assert (address(imported), imported.numpy().tolist()) == (address(source), source.tolist())


@pytest.mark.parametrize("strides", [(8, 16), (48, 16), (0, 8), (-24, 8)])
def test_other_layouts_are_copied_or_refused_with_the_capsule_intact(strides):
    source = as_strided(np.arange(32.0)[8:], (2, 3), strides)
    capsule = source.__dlpack__()
    with pytest.raises(InvalidArgument, match=r"\(2, 3\) with strides"):
        rt.from_dlpack(capsule, copy=False)
    imported = rt.from_dlpack(capsule).numpy()
    assert imported.tolist() == source.tolist()
    assert not np.shares_memory(imported, source)


def test_a_strided_tensor_is_exported_by_a_copy():
    backwards = rt.tensor([1, 2, 3])[::-1]
    assert torch.from_dlpack(backwards).tolist() == [3, 2, 1]
    with pytest.raises(BufferError, match="needs a copy"):
        backwards.__dlpack__(copy=False)


@VERSIONS
def test_a_capsule_is_consumed_once_and_its_deleter_runs_once(version):
    source = np.arange(4.0)
    alive, capsule = weakref.ref(source), source.__dlpack__(max_version=version)
    start = capsules._pointer(capsule, capsules._name(capsule))
    slot = ctypes.c_void_p.from_address(start + (16 if version else 56))
    kind = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    real, calls = kind(slot.value), []
    counting = kind(lambda managed: (calls.append(managed), real(managed)))
    slot.value = ctypes.cast(counting, ctypes.c_void_p).value

    imported = rt.from_dlpack(capsule)
    with pytest.raises(InvalidArgument, match="consumed already"):
        rt.from_dlpack(capsule)
    del source, capsule
    assert calls == []
    del imported
    assert (calls, alive()) == ([start], None)


@VERSIONS
@pytest.mark.parametrize("consume", [torch.from_dlpack, rt.from_dlpack, lambda capsule: capsule])
def test_an_export_keeps_its_memory_whether_consumed_or_not(version, consume):
    freed = []
    source = rt.wrap(bytearray(8), "bfloat16", [4], lambda: freed.append(1))
    consumer = consume(source.__dlpack__(max_version=version))
    del source
    assert freed == []
    del consumer
    assert freed == [1]


def test_what_cannot_be_imported_is_named():
    with pytest.raises(InvalidArgument, match="list does not support DLPack"):
        rt.from_dlpack([1])
    with pytest.raises(InvalidArgument, match="gradient"):
        rt.from_dlpack(torch.ones(1, requires_grad=True))
    capsule = np.ones(4).__dlpack__()
    capsules.header_of(capsule).lanes = 4
    with pytest.raises(InvalidArgument, match="4 lanes"):
        rt.from_dlpack(capsule)
    capsules.header_of(capsule).device_kind = 12
    with pytest.raises(Unimplemented, match=r"\(12, 0\)"):
        rt.from_dlpack(capsule)


def test_a_device_exchanges_its_own_data():
    class Elsewhere(Device):
        name, dlpack_device = "/job:localhost/task:0/device:FAR:0", (12, 0)
        put = get = staticmethod(np.array)
        execute = None

        def to_dlpack(self, data, **options):
            self.options = options
            return data.__dlpack__()

        def from_dlpack(self, source, *, copy):
            data = capsules.unpack(source.__dlpack__(stream=7))
            return data, rt.Spec(data.dtype, data.shape)

    far = Elsewhere()
    source = adopt(np.arange(3), far)
    with rt.Context() as context:
        context._devices[far.name] = far
        imported = rt.from_dlpack(source)
    assert (imported.device, far.options["stream"]) == (far.name, 7)
    assert np.from_dlpack(imported, device="cpu").tolist() == [0, 1, 2]


def test_wrapped_memory_is_freed_once_after_its_last_view():
    memory, freed = np.arange(6, dtype="float32"), []
    wrapped = rt.wrap(address(memory), "float32", (2, 3), lambda: freed.append(1))
    assert address(wrapped) == address(memory)
    users = [wrapped[1], wrapped.numpy()[0], torch.from_dlpack(wrapped)]
    del wrapped
    while users:
        assert freed == []
        users.pop()
    gc.collect()
    assert freed == [1]


def test_the_deallocator_can_close_what_was_wrapped():
    region = mmap.mmap(-1, 16)
    assert rt.wrap(region, "int32", [4], region.close).numpy().tolist() == [0] * 4
    assert region.closed


@pytest.mark.parametrize(
    ("memory", "dtype", "shape"),
    [
        (bytes(3), "int32", [1]),
        (bytes(4), ">i4", [1]),
        (bytes(4), "U1", [1]),
        (bytes(4), "int8", [-1]),
        (bytes(4), "int8", 4),
        (0, "int8", [1]),
        ("text", "int8", [1]),
    ],
)
def test_refused_memory_is_freed_once(memory, dtype, shape):
    freed = []
    with pytest.raises(InvalidArgument) as caught:
        rt.wrap(memory, dtype, shape, lambda: freed.append(1))
    assert freed == [1]
    del caught
    assert freed == [1]


def test_empty_memory_needs_no_address():
    assert rt.wrap(0, "float32", [0, 3]).shape == rt.wrap(b"", "int8", [0, 3]).shape == (0, 3)
