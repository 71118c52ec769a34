import numpy as np
import pytest

import modfs.runtime as rt
from modfs_cuda import GPU

pytestmark = pytest.mark.skipif(not GPU.discover(), reason="needs CuPy and a CUDA device")
SLOW_CYCLES = 500_000_000


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device")
    return torch


def test_gpu_passes_the_device_suite(run_modfs):
    result = run_modfs("conformance", "--device", "/gpu:0")
    assert result.returncode == 0, result.stdout


def test_import_waits_for_the_producers_stream(torch):
    source = torch.zeros(1 << 20, device="cuda:0")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        source += 1
        assert rt.from_dlpack(source).numpy().min() == 1


def test_consumers_stream_waits_for_an_export(torch):
    with rt.device("/gpu:0"):
        x = rt.tensor(np.full(1 << 20, 7, np.float32))
    torch.cuda._sleep(SLOW_CYCLES)  # PyTorch's default stream is the device's too.
    y = x + x
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(y).min().item() == 14


@pytest.mark.parametrize("dtype", ["bool", "float32", "bfloat16", "float8_e4m3fn"])
def test_dlpack_shares_memory_both_ways(torch, dtype):
    source = torch.ones(4, device="cuda:0").to(getattr(torch, dtype))
    back = torch.from_dlpack(rt.from_dlpack(source))
    assert (back.data_ptr(), back.dtype) == (source.data_ptr(), source.dtype)


def test_fetched_arrays_are_in_pinned_memory():
    import cupy

    with rt.device("/gpu:0"):
        array = rt.tensor(np.ones(1000)).numpy()
    cuda_memory_type_host = 1
    assert cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type == cuda_memory_type_host
