"""Saving gpt2 on local disk, and loading it and bert-base-uncased from a warm cache.

safetensors.torch loads by mapping its file. It copies and checks nothing, so it beats the raw read.
"""

import os
import shutil
from functools import partial

from benchmarks.formats import formats_for, require_equal, touched
from benchmarks.harness import Bench, release_heap, warm_cache, warm_memory
from benchmarks.models import State, bert, gpt2, size_of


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

    _warm_load(bench, "gpt2", state)
    _warm_load(bench, "bert-base-uncased", bert())


def _warm_load(bench: Bench, model: str, state: State) -> None:
    formats, root = formats_for(state), bench.scratch / model
    for name, each in formats.items():
        (root / name).mkdir(parents=True)
        each.save(root / name)
        require_equal(name, each.load(root / name), state)
    loads = {name: partial(touched, each.load, root / name) for name, each in formats.items()}
    bench.compare(
        f"Verified load of {model}, warm cache, every page touched",
        loads,
        at_most={"raw, two threads": 1.2},
        nbytes=size_of(state),
        set_up=lambda: (warm_cache(root), release_heap()),
    )
    bench.compare(
        "The same, into memory that was just in use",
        {name: loads[name] for name in ("raw, two threads", "modfs")},
        at_most={},
        nbytes=size_of(state),
        set_up=lambda: (warm_cache(root), warm_memory(2 * size_of(state))),
    )
    shutil.rmtree(root)
