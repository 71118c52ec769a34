"""What checkpoints cost a training loop: the stall of a save, and very many small tensors."""

import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import orbax.checkpoint as orbax
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.formats import Format, formats_for
from benchmarks.harness import Action, Bench
from benchmarks.models import State, gpt2, size_of
from modfs import checkpoint

MANY = 100_000
FEW = 500  # At the pace of Orbax or the distributed checkpoint, MANY would take minutes in all.


def run(bench: Bench) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        _stall(bench)
        _many_tensors(bench)
        _restore(bench)
        _few_tensors(bench)


def _stall(bench: Bench) -> None:
    """Time each call until the arrays may change again. What goes on afterwards is not timed."""
    state = gpt2()
    tensors = _as_tensors(state)
    source, warm = np.ones(size_of(state), np.uint8), np.ones(size_of(state), np.uint8)
    target = bench.scratch / "stall"
    checkpointer = orbax.AsyncCheckpointer(orbax.PyTreeCheckpointHandler())
    futures = []

    def finish() -> None:
        while futures:
            futures.pop().result()
        checkpointer.wait_until_finished()
        shutil.rmtree(target)

    peers: dict[str, Action] = {
        "torch.save, no fsync": lambda: torch.save(tensors, target / "model"),
        "safetensors, no fsync": lambda: safetensors.torch.save_file(tensors, target / "model"),
        "torch distributed, async": lambda: futures.append(
            dcp.async_save(tensors, checkpoint_id=target, no_dist=True)
        ),
        "Orbax, async": lambda: checkpointer.save(target / "model", state),
    }
    bench.compare(
        "Stall of an asynchronous save of gpt2, from the second on",
        {
            "one memcpy": lambda: np.copyto(warm, source),
            "modfs": lambda: futures.append(checkpoint.save_async(target, tensors)),
            **peers,
        },
        at_most={"one memcpy": 1.25, **dict.fromkeys(peers, 1)},
        rounds=5,
        nbytes=size_of(state),
        set_up=target.mkdir,
        tear_down=finish,
    )
    checkpointer.close()


def _many_tensors(bench: Bench) -> None:
    full = formats_for(_small_tensors(MANY))
    quarter = formats_for(_small_tensors(MANY // 4))
    fewer = f"modfs, {MANY // 4:,} tensors"
    _save_and_load(
        bench,
        MANY,
        {"safetensors": full["safetensors.numpy"], "modfs": full["modfs"], fewer: quarter["modfs"]},
        # Four times the tensors take 4x if time is linear, and 16x if it is quadratic.
        at_most={"safetensors": 1.25, fewer: 5},
        rounds=5,
    )


def _restore(bench: Bench) -> None:
    state, root = _small_tensors(MANY), bench.scratch / "restore"
    checkpoint.save(root, state)
    bench.compare(
        f"Restore of {MANY:,} small tensors, warm cache",
        {"load": partial(checkpoint.load, root), "modfs": partial(checkpoint.restore, root, state)},
        at_most={"load": 1.5},
        rounds=5,
    )


def _few_tensors(bench: Bench) -> None:
    state = _small_tensors(FEW)
    formats = formats_for(state)
    del formats["raw, two threads"]
    formats["torch distributed"] = _distributed(state)
    print(f"\nSome peers are too slow for {MANY:,} tensors here, so all are compared at {FEW:,}.")
    _save_and_load(bench, FEW, formats, at_most={}, rounds=2)


def _save_and_load(
    bench: Bench, count: int, formats: dict[str, Format], at_most: Mapping[str, float], rounds: int
) -> None:
    root = bench.scratch / str(count)
    saving = root / "saving"

    def make_target() -> None:
        saving.mkdir(parents=True)
        os.sync()  # Or the next fsync would pay for deleting the last contender's files.

    compare: Callable[..., None] = partial(bench.compare, at_most=at_most, rounds=rounds)
    compare(
        f"Durable save of {count:,} small tensors, peers with fsync",
        {name: partial(each.save, saving) for name, each in formats.items()},
        set_up=make_target,
        tear_down=partial(shutil.rmtree, saving),
    )
    for name, each in formats.items():
        (root / name).mkdir()
        each.save(root / name)
    compare(
        f"Load of {count:,} small tensors, warm cache",
        {name: partial(each.load, root / name) for name, each in formats.items()},
    )


def _distributed(state: State) -> Format:
    """PyTorch's distributed checkpoint syncs its own files, and loads only into a template."""
    tensors = _as_tensors(state)

    def load(directory: Path) -> State:
        loaded = {name: np.empty_like(array) for name, array in state.items()}
        dcp.load(_as_tensors(loaded), checkpoint_id=directory, no_dist=True)
        return loaded

    return Format(lambda to: dcp.save(tensors, checkpoint_id=to, no_dist=True), load)


def _small_tensors(count: int) -> State:
    rng = np.random.default_rng(0)
    return {f"layers.{n}.weight": rng.random((8, 8), np.float32) for n in range(count)}


def _as_tensors(state: State) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in state.items()}
