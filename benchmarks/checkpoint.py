"""Saving and loading gpt2 on local disk.

safetensors.torch loads by mapping its file. It copies and checks nothing, so it beats the raw read.
"""

import mmap
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.formats import Format, formats_for
from benchmarks.harness import Bench, warm_memory
from benchmarks.models import State, gpt2, size_of


def run(bench: Bench) -> None:
    state = gpt2()
    formats = formats_for(state)
    target = bench.scratch / "saved"

    def make_target() -> None:
        target.mkdir()
        os.sync()  # Or the next fsync would pay for deleting the last contender's files.

    bench.compare(
        "Durable save of gpt2, peers with fsync",
        {name: partial(each.save, target) for name, each in formats.items()},
        at_most={"raw, two threads": 1.05, "safetensors.numpy": 1, "safetensors.torch": 1},
        nbytes=size_of(state),
        set_up=make_target,
        tear_down=partial(shutil.rmtree, target),
    )

    for name, each in formats.items():
        (bench.scratch / name).mkdir()
        each.save(bench.scratch / name)
        if not _equal(each.load(bench.scratch / name), state):
            raise RuntimeError(f"{name} did not load what it saved")
    bench.compare(
        "Verified load of gpt2, warm cache, every page touched",
        {name: partial(_touched, each, bench.scratch / name) for name, each in formats.items()},
        at_most={"raw, two threads": 1.3},
        nbytes=size_of(state),
        set_up=partial(warm_memory, 2 * size_of(state)),
    )


def _touched(saved_as: Format, directory: Path) -> State:
    """Load, and read a byte of each page, since a loader that maps its file has read nothing."""
    state = saved_as.load(directory)
    for array in state.values():
        np.frombuffer(array, np.uint8)[:: mmap.PAGESIZE].max()
    return state


def _equal(a: State, b: State) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)
