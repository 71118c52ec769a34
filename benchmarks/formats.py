"""How modfs and each of its peers durably saves a state in a directory, and loads it again."""

import logging
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orbax.checkpoint as orbax
import safetensors.numpy
import safetensors.torch
import torch

from benchmarks import raw
from benchmarks.models import State
from modfs import checkpoint

logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of every load without a template.


class Format(NamedTuple):
    save: Callable[[Path], object]
    """Given an empty directory."""
    load: Callable[[Path], State]


def formats_for(state: State) -> dict[str, Format]:
    # These conversions share memory, so no peer pays for a copy that its users would not make.
    tensors = {name: torch.from_numpy(array) for name, array in state.items()}

    def arrays(loaded: dict[str, torch.Tensor]) -> State:
        return {name: tensor.numpy() for name, tensor in loaded.items()}

    checkpointer = orbax.PyTreeCheckpointer()
    return {
        "raw, two threads": Format(lambda to: raw.save(to, state), lambda at: raw.load(at, state)),
        "modfs": Format(lambda to: checkpoint.save(to, state), checkpoint.load),
        "safetensors.numpy": Format(
            _synced(lambda to: safetensors.numpy.save_file(state, to / "model")),
            lambda at: safetensors.numpy.load_file(at / "model"),
        ),
        "safetensors.torch": Format(
            _synced(lambda to: safetensors.torch.save_file(tensors, to / "model")),
            lambda at: arrays(safetensors.torch.load_file(at / "model")),
        ),
        "torch": Format(
            _synced(lambda to: torch.save(tensors, to / "model")),
            lambda at: arrays(torch.load(at / "model", weights_only=True)),
        ),
        "Orbax": Format(
            _synced(lambda to: checkpointer.save(to / "model", state)),
            lambda at: checkpointer.restore(at / "model"),
        ),
    }


def touched(load: Callable[[Path], State], directory: Path) -> State:
    """Load, and read a byte of each page, since a loader that maps its file has read nothing."""
    state = load(directory)
    for array in state.values():
        np.frombuffer(array, np.uint8)[:: mmap.PAGESIZE].max()
    return state


def require_equal(loader: str, loaded: State, saved: State) -> None:
    is_alike = loaded.keys() == saved.keys()
    if not (is_alike and all(np.array_equal(loaded[name], saved[name]) for name in saved)):
        raise RuntimeError(f"{loader} did not load what was saved")


def _synced(save: Callable[[Path], object]) -> Callable[[Path], None]:
    """Make a peer's save as durable as that of modfs."""

    def save_and_sync(directory: Path) -> None:
        save(directory)
        for path in (*directory.rglob("*"), directory):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    return save_and_sync
