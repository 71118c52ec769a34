"""Incremental saves of gpt2 with rank-8 adapters and Adam's moments, beside full ones."""

import itertools
import json
import os
from collections.abc import Iterable

import numpy as np

import modfs
from benchmarks.gcs_clients import BUCKET, Modfs, serve
from benchmarks.harness import Bench
from benchmarks.models import State, gpt2, size_of
from modfs.checkpoint import Manager

RANK = 8


class Job:
    """Saves the next step each time that it is called."""

    def __init__(self, manager: Manager, state: State) -> None:
        self._manager, self._state, self._steps = manager, state, itertools.count(1)

    def __call__(self) -> None:
        self._manager.save(next(self._steps), self._state)


def run(bench: Bench) -> None:
    frozen = gpt2()
    trained = _adapters(frozen)
    state = frozen | trained
    compare(bench, "on disk", str(bench.scratch), state, trained.values(), 0.5, rounds=12)
    compare(bench, "on disk", f"{bench.scratch}/all", state, state.values(), 1.05, rounds=12)
    with serve("--latency", "0.02", "--bandwidth", "100e6") as url:
        Modfs(url)
        where, root = "on gs://, 20 ms and 100 MB/s", f"gs://{BUCKET}"
        compare(bench, where, f"{root}/some", state, trained.values(), 0.35, rounds=4)
        modfs.rmtree(f"{root}/some")
        compare(bench, where, f"{root}/all", state, state.values(), 1.05, rounds=4)


def compare(
    bench: Bench,
    where: str,
    root: str,
    state: State,
    changing: Iterable[np.ndarray],
    target: float,
    rounds: int,
) -> None:
    arrays = list(changing)
    is_partial = len(arrays) < len(state)
    managers = {
        "full save": Manager(f"{root}/full", keep_last=2),
        "modfs": Manager(f"{root}/incremental", keep_last=2, incremental=True),
    }
    jobs = {name: Job(manager, state) for name, manager in managers.items()}

    def train() -> None:
        for array in arrays:
            array += 1
        os.sync()  # Or the next fsync would pay for deleting the last step's files.

    for job in (*jobs.values(),) * 2:  # With the round that warms up, three saves.
        train()
        job()
    title = f"Incremental save of gpt2, {'1% trainable' if is_partial else 'all changed'}, {where}"
    bench.compare(title, jobs, at_most={"full save": target}, rounds=rounds, set_up=train)

    train()
    jobs["modfs"]()
    step, loaded = managers["modfs"].load_latest() or (0, {})
    if not all(np.array_equal(loaded[name], state[name]) for name in state):
        raise RuntimeError("the last step is not the state that was saved")
    if is_partial:
        share = _bytes_written(f"{root}/incremental/step-{step}") / size_of(state)
        bench.judge(title, f"{share:.1%} of the bytes; target under 5%", share < 0.05)


def _adapters(weights: State) -> State:
    random = np.random.default_rng(0)
    shapes = {
        f"{name}.lora_{side}.{part}": shape
        for name, array in weights.items()
        if name.startswith("h.") and array.ndim == 2
        for side, shape in (("a", (array.shape[0], RANK)), ("b", (RANK, array.shape[1])))
        for part in ("value", "mean", "variance")
    }
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def _bytes_written(step: str) -> int:
    """Of all the step's files but its clones."""
    shards = json.loads(modfs.read_bytes(f"{step}/model.safetensors.index.json"))["modfs"]["shards"]
    clones = {each["name"] for each in shards if each.get("origin", each["name"]) != each["name"]}
    return sum(modfs.stat(f"{step}/{name}").size for name in {*modfs.listdir(step)} - clones)
