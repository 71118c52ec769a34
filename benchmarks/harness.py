"""Times contenders side by side, and judges modfs by its ratios to them."""

import ctypes
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

CHECKOUT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
LEVEL = 1.1
"""Times within a tenth of each other count as level."""

Action = Callable[[], object]


class Verdict(NamedTuple):
    claim: str
    met: bool


class Bench:
    """What a group is given: an empty directory on disk, and ways to measure and to judge."""

    def __init__(self, scratch: Path, rounds: int | None = None) -> None:
        self.scratch = scratch
        self.verdicts: list[Verdict] = []
        self._rounds = rounds

    def compare(
        self,
        title: str,
        contenders: Mapping[str, Action],
        *,
        at_most: Mapping[str, float],
        rounds: int = 12,
        calls: int = 1,
        nbytes: int | None = None,
        set_up: Action | None = None,
        tear_down: Action | None = None,
        warm_up: bool = True,
    ) -> None:
        """Time the contenders, one of which is named "modfs", and print them beside the first.

        `at_most` maps a contender to the multiple of its time that modfs may take. `calls` and
        `nbytes` say how much work one run of a contender does.
        """
        rounds = self._rounds or rounds
        self.heading(f"{title} (median of {rounds})")
        samples = measure(contenders, rounds, set_up, tear_down, warm_up)
        medians = {name: statistics.median(times) for name, times in samples.items()}
        baseline, width = next(iter(medians.values())), max(map(len, medians))
        for name, median in medians.items():
            fastest, slowest = min(samples[name]) / calls, max(samples[name]) / calls
            rate = f"{nbytes / median / 1e6:8,.0f} MB/s" if nbytes else ""
            print(
                f"  {name:{width}}  {_duration(median / calls):>9}  {median / baseline:5.2f}x{rate}"
                f"   ({_duration(fastest)} to {_duration(slowest)})"
            )
        for peer, limit in at_most.items():
            ratio = medians["modfs"] / medians[peer]
            self.judge(title, f"{ratio:.2f}x {peer}; target at most {limit:.3g}x", ratio <= limit)

    def heading(self, title: str) -> None:
        print(f"\n{title}", flush=True)

    def judge(self, title: str, finding: str, met: bool) -> None:
        """Record whether a target holds."""
        self.verdicts.append(Verdict(f"{title}: {finding}", met))
        print(f"  {'met' if met else 'MISSED':6}  {finding}", flush=True)


def measure(
    contenders: Mapping[str, Action],
    rounds: int,
    set_up: Action | None = None,
    tear_down: Action | None = None,
    warm_up: bool = True,
) -> dict[str, list[float]]:
    """Return the seconds that each contender took in each round, after any round to warm up.

    `set_up` and `tear_down` surround each run. They are not timed, nor is freeing the result.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(0 if warm_up else 1, 1 + rounds):
        for name in _order(list(contenders), turn):
            if set_up:
                set_up()
            gc.collect()
            started = time.perf_counter()
            result = contenders[name]()
            samples[name].append(time.perf_counter() - started)
            del result
            if tear_down:
                tear_down()
    return {name: times[-rounds:] for name, times in samples.items()}


def _order(names: list[str], turn: int) -> list[str]:
    """A row of a balanced Latin square, so that no one gains by its place or its forerunner."""
    zigzag = [(n + 1) // 2 if n % 2 else -n // 2 for n in range(len(names))]
    row = [names[(step + turn) % len(names)] for step in zigzag]
    # With an odd number, balance takes the square and its mirror image.
    return row[::-1] if len(names) % 2 and turn % 2 else row


def warm_memory(nbytes: int) -> None:
    """Touch memory and free it.

    A virtual machine hands idle pages back to its host, and whoever is next to touch them waits
    several times longer than for an ordinary page fault. This keeps that out of the timings.
    """
    np.ones(nbytes, np.uint8)


def release_heap() -> None:
    """Have `malloc` give up what the last contender freed, which a new process would not have."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def warm_cache(root: Path) -> None:
    """Have the page cache hold every file below a directory.

    A system may drop idle pages at any time, and a load that reads directly brings none back.
    """
    buffer = bytearray(MIB)
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


@contextmanager
def scratch_directory() -> Iterator[Path]:
    """A directory on the checkout's disk; the system's temporary one is often in memory."""
    parent = CHECKOUT / "build"
    parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as directory:
        yield Path(directory)


def _duration(seconds: float) -> str:
    for unit, scale in ("s", 1.0), ("ms", 1e-3):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"
