"""Loading gpt2 and bert-base-uncased from a local disk, as after a restart: nothing is cached."""

import os
import shutil
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import raw
from benchmarks.formats import formats_for, require_equal, touched
from benchmarks.harness import MIB, Action, Bench, measure
from benchmarks.models import State, bert, gpt2, size_of
from modfs import checkpoint

RAW = "raw direct reads"
SETTINGS = [(4, 8), (8, 4), (8, 16), (16, 2), (16, 8), (32, 4)]
"""Threads, and the mebibytes of each read."""


def run(bench: Bench) -> None:
    if sys.platform != "linux":
        bench.heading("Cold loads are not measured: they need Linux.")
        return
    os.environ.setdefault("RUNAI_STREAMER_LOG_LEVEL", "WARNING")  # Or it reports each load.
    _cold_load(bench, "gpt2", gpt2())
    _cold_load(bench, "bert-base-uncased", bert())


def _cold_load(bench: Bench, model: str, state: State) -> None:
    formats, root = formats_for(state), bench.scratch / model
    bare, ours, theirs = root / "raw", root / "modfs", root / "safetensors"
    for directory in bare, ours, theirs:
        directory.mkdir(parents=True)
    raw.save(bare, state)
    checkpoint.save(ours, state)
    formats["safetensors.torch"].save(theirs)
    live = {name: np.ones_like(array) for name, array in state.items()}
    loaders: dict[str, tuple[Callable[[Path], State], Path]] = {
        "modfs": (checkpoint.load, ours),
        "modfs, restore": (partial(checkpoint.restore, into=live), ours),
        "safetensors.numpy": (formats["safetensors.numpy"].load, theirs),
        "safetensors.torch": (formats["safetensors.torch"].load, theirs),
        "fastsafetensors": (_fastsafetensors, theirs),
        "runai-model-streamer": (_streamer, theirs),
    }
    evict = partial(_evict, root)
    for name, (load, directory) in loaders.items():
        evict()
        require_equal(name, load(directory), state)
    contenders = {name: partial(load, directory) for name, (load, directory) in loaders.items()}
    contenders["safetensors.torch"] = partial(touched, *loaders["safetensors.torch"])  # It maps.
    bench.compare(
        f"Verified load of {model}, cold cache",
        {RAW: _best_raw(bench, model, bare), **contenders},
        at_most={RAW: 1.25, "safetensors.numpy": 1, "safetensors.torch": 1, "fastsafetensors": 1},
        rounds=14,
        nbytes=size_of(state),
        set_up=evict,
    )
    shutil.rmtree(root)


def _best_raw(bench: Bench, model: str, directory: Path) -> Action:
    bench.heading(f"Raw direct reads of {model}, to find the best setting (median of 3)")
    settings = {
        f"{threads} threads of {size} MiB": partial(raw.load_direct, directory, threads, size * MIB)
        for threads, size in SETTINGS
    }
    times = {name: statistics.median(each) for name, each in measure(settings, 3).items()}
    for name, seconds in times.items():
        print(f"  {name:20}  {seconds * 1e3:6.0f} ms")
    return settings[min(times, key=times.__getitem__)]


def _evict(root: Path) -> None:
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _fastsafetensors(directory: Path) -> State:
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(directory / "model")], nogds=True, device="cpu") as file:
        return {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118


def _streamer(directory: Path) -> State:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(directory / "model"))
        return {name: tensor.numpy() for name, tensor in streamer.get_tensors()}
