"""How the leader's work grows with the ranks, which are simulated by threads.

Two saves are made by all the ranks, to `memory://`, and what the leader is sent is recorded. The
leader then makes them again from the record, in a fresh process, so that its CPU time and its
memory are its own.
"""

import gc
import pickle
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import modfs
from benchmarks.harness import MIB, Bench
from benchmarks.memory import in_fresh_process, peak_memory
from modfs import checkpoint
from modfs.checkpoint.format.index import Stamp
from modfs.checkpoint.format.tensors import OutgoingPiece
from modfs.checkpoint.frameworks import flatten
from modfs.checkpoint.frameworks.flatten import FlatState
from modfs.checkpoint.protocols.team import Link, LinkedTeam, Team
from modfs.checkpoint.saving import pipeline
from modfs.checkpoint.saving.commit import FencedSave
from modfs.files.copying.order import INDEX_NAME
from modfs.files.location import locate
from modfs.threads import map_in_threads
from tests.checkpoint.ranks.threads import Rows, RowsKind, Threads

RANKS = 128, 256, 1024
TENSORS = 1000
STEPS = 0, 1
ROUNDS = 3
SLACK = 1.25
ROOT = "memory://ranks"


class Figures(NamedTuple):
    first: float
    """The leader's CPU seconds for a save with a new plan."""
    later: float
    peak: int
    index: int
    opening: float
    """The seconds that any reader takes to parse the index."""


class Replay(Link):
    def __init__(self, record: list[list[bytes]]) -> None:
        self._record = iter(record)

    def collect(self, message: bytes) -> list[bytes]:
        return [message, *next(self._record)[1:]]

    def deal(self, messages: Sequence[bytes]) -> bytes:
        return messages[0]

    def close(self) -> None:
        pass


def run(bench: Bench) -> None:
    title = f"The leader of a save of {TENSORS:,} sharded tensors (median of {ROUNDS})"
    bench.heading(title)
    folders = {size: bench.scratch / str(size) for size in RANKS}
    map_in_threads(lambda size: in_fresh_process(record, size, folders[size]), RANKS[::-1], 2)
    rounds: dict[int, list[Figures]] = {size: [] for size in RANKS}
    for size in RANKS * ROUNDS:
        rounds[size].append(in_fresh_process(lead_alone, size, folders[size]))
    found = {
        size: Figures(*map(statistics.median, zip(*rounds[size], strict=True))) for size in RANKS
    }

    print("  ranks  first save  later save  peak memory      index  opening it")
    for size, (first, later, peak, index, opening) in found.items():
        print(
            f"  {size:5,}  {first:8.2f} s  {later:8.2f} s  {peak / MIB:7.0f} MiB"
            f"  {index / MIB:5.0f} MiB  {opening:8.2f} s"
        )
    few, many = RANKS[0], RANKS[-1]
    limit = SLACK * many / few
    for what in Figures._fields:
        growth = getattr(found[many], what) / getattr(found[few], what)
        finding = f"{what}: {growth:.1f}x for {many // few}x the ranks; target at most {limit:g}x"
        bench.judge(title, finding, growth <= limit)


def record(size: int, folder: Path) -> None:
    """Have all the ranks save, and keep what the leader was sent and the others' shards."""
    gc.disable()  # It would scan the objects of all the ranks, as no real process has to.
    group, own = Threads(size), _take(LinkedTeam(0, size, Replay([])))

    def save(team: Team) -> None:
        # Splitting its state would be most of each rank's work, and only the offsets differ.
        row = team.rank, 0
        pieces = [
            OutgoingPiece(p.key, p.tensor, p.spec, p.content, row, p.whole) for p in own.tensors
        ]
        for step in STEPS:
            _write(step, own._replace(tensors=pieces), team)

    group.run(save)
    for step in STEPS:
        modfs.remove(f"{ROOT}/{step}/{INDEX_NAME}")
    modfs.copytree(ROOT, folder / "shards", parents=True)
    (folder / "record").write_bytes(pickle.dumps(group.links[0].collected))


def lead_alone(size: int, folder: Path) -> Figures:
    modfs.copytree(folder / "shards", ROOT, parents=True)
    before = peak_memory()
    team = LinkedTeam(0, size, Replay(pickle.loads((folder / "record").read_bytes())))
    seconds = []
    for step in STEPS:
        started = time.process_time()
        _write(step, _take(team), team)
        seconds.append(time.process_time() - started)
    peak = peak_memory() - before
    del team  # And its plan, which no reader has.

    started = time.process_time()
    summary = checkpoint.inspect(last := f"{ROOT}/{STEPS[-1]}", verify=False)
    opening = time.process_time() - started
    if summary.nbytes != size * TENSORS * 16:
        raise RuntimeError(f"the checkpoint has {summary.nbytes:,} bytes")
    return Figures(*seconds, peak, modfs.stat(f"{last}/{INDEX_NAME}").size, opening)


def _take(team: Team) -> FlatState:
    row = np.ones((1, 4), np.float32)
    model = {f"layers.{n}.weight": Rows(row, team.rank, team.size) for n in range(TENSORS)}
    with mock.patch.object(flatten, "kind_of", return_value=RowsKind()):
        return pipeline.take({"model": model}, locate(ROOT), team)


def _write(step: int, state: FlatState, team: Team) -> None:
    directory = locate(f"{ROOT}/{step}")
    fenced = FencedSave("0" * 32, Stamp(1, "", step, None, True), lambda: None)
    pipeline.write(directory, state, overwrite=True, progress=None, team=team, fenced=fenced)
