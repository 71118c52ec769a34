"""A matmul on the GPU, saving from it without a stall, and loading to it. Skipped without one."""

import shutil

import numpy as np
import safetensors.torch
import torch

import modfs.runtime as rt
from benchmarks.harness import MIB, Action, Bench
from modfs import checkpoint
from modfs_cuda import GPU

TENSORS, TENSOR_SIZE = 64, 64 * MIB
TOTAL = TENSORS * TENSOR_SIZE
DEVICE = "cuda:0"
SIDE = 4096


def run(bench: Bench) -> None:
    _matmul(bench)
    if reason := _why_not():
        bench.heading(f"GPU targets: skipped, because {reason}")
        return
    state = {f"layers.{n}": torch.randn(TENSOR_SIZE // 4, device=DEVICE) for n in range(TENSORS)}
    _stall(bench, state)
    _load(bench, state)


def _matmul(bench: Bench) -> None:
    title = f"A {SIDE}-square float32 matmul on the GPU"
    if not GPU.discover():
        bench.heading(f"{title}: skipped, because CuPy or a CUDA device is missing")
        return
    import cupy

    host = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    theirs = cupy.asarray(host)
    with rt.device("/gpu:0"):
        ours = rt.tensor(host)
    np.testing.assert_allclose((ours @ ours).numpy(), (theirs @ theirs).get(), atol=1e-2)
    wait = cupy.cuda.Device(0).synchronize
    bench.compare(
        title,
        {"CuPy": lambda: (theirs @ theirs, wait()), "modfs": lambda: (ours @ ours, wait())},
        at_most={"CuPy": 1.1},
    )


def _why_not() -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device"
    free, _ = torch.cuda.mem_get_info(DEVICE)
    if free < 2.25 * TOTAL:
        return f"they need {2.25 * TOTAL / 2**30:g} GiB of GPU memory, and {free >> 30} GiB is free"
    return None


def _stall(bench: Bench, state: dict[str, torch.Tensor]) -> None:
    pinned = [torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for each in state.values()]
    target = bench.scratch / "stall"
    futures = []

    def copy() -> None:
        for host, tensor in zip(pinned, state.values(), strict=True):
            host.copy_(tensor, non_blocking=True)

    def finish() -> None:
        while futures:
            futures.pop().result()
        shutil.rmtree(target)

    bench.compare(
        f"Stall of an asynchronous save of {TOTAL >> 30} GiB of CUDA tensors, from the second on",
        {
            "copy to pinned memory": _synchronized(copy),
            "modfs": _synchronized(lambda: futures.append(checkpoint.save_async(target, state))),
        },
        at_most={"copy to pinned memory": 1.2},
        rounds=4,
        nbytes=TOTAL,
        set_up=target.mkdir,
        tear_down=finish,
    )


def _load(bench: Bench, state: dict[str, torch.Tensor]) -> None:
    ours, theirs = bench.scratch / "modfs", bench.scratch / "model.safetensors"
    checkpoint.save(ours, state)
    safetensors.torch.save_file(state, theirs)
    loaded = checkpoint.load(ours, device=DEVICE)
    if not all(torch.equal(loaded.pop(name), tensor) for name, tensor in state.items()):
        raise RuntimeError("modfs did not load what it saved")
    bench.compare(
        f"Load of {TOTAL >> 30} GiB to the GPU, warm cache",
        {
            "safetensors": _synchronized(lambda: safetensors.torch.load_file(theirs, DEVICE)),
            "modfs": _synchronized(lambda: checkpoint.load(ours, device=DEVICE)),
        },
        at_most={"safetensors": 1},
        rounds=4,
        nbytes=TOTAL,
    )


def _synchronized(action: Action) -> Action:
    """Count the copies that an action has only queued."""

    def run_and_wait() -> object:
        result = action()
        torch.cuda.synchronize(DEVICE)
        return result

    return run_and_wait
