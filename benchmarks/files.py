"""What modfs adds to the cheapest calls on local disk: stat and glob."""

import contextlib
import glob
import os
from collections.abc import Callable
from functools import partial

import fsspec

import modfs
from benchmarks.harness import Bench

STATS = 20_000
DIRECTORIES, FILES_IN_EACH = 100, 200


def run(bench: Bench) -> None:
    local = fsspec.filesystem("file")
    for directory in range(DIRECTORIES):
        parent = bench.scratch / "data" / f"part-{directory}"
        parent.mkdir(parents=True)
        for file in range(FILES_IN_EACH):
            (parent / f"{file}.bin").touch()
    os.sync()

    relative = "data/part-0/0.bin"
    stats = {"os.stat": os.stat, "modfs": modfs.stat, "fsspec": local.info}
    with contextlib.chdir(bench.scratch):
        for kind, path in ("an absolute", os.path.abspath(relative)), ("a relative", relative):
            bench.compare(
                f"stat of {kind} path",
                {name: partial(_repeat, stat, path) for name, stat in stats.items()},
                at_most={"os.stat": 2},
                rounds=21,
                calls=STATS,
            )

    pattern = f"{glob.escape(str(bench.scratch))}/data/*/*.bin"
    if modfs.glob(pattern) != sorted(glob.glob(pattern)):
        raise RuntimeError("modfs.glob and glob.glob found different files")
    globs = {"glob.glob": glob.glob, "modfs": modfs.glob, "fsspec": local.glob}
    bench.compare(
        f"glob of {DIRECTORIES * FILES_IN_EACH:,} files",
        {name: partial(find, pattern) for name, find in globs.items()},
        at_most={"glob.glob": 1.2},
        rounds=15,
    )


def _repeat(stat: Callable[[str], object], path: str) -> None:
    for _ in range(STATS):
        stat(path)
