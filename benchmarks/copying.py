"""Local copies beside shutil's, and a listing from the shell."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import modfs
from benchmarks.harness import MIB, Bench, warm_memory

DIRECTORIES, FILES_EACH, SMALL = 100, 200, 1024
LARGE = 1024 * MIB
LISTED = 100


def run(bench: Bench) -> None:
    _listing(bench)
    _large_file(bench)
    _small_files(bench)


def _fill(directory: Path, count: int) -> None:
    directory.mkdir(parents=True)
    for number in range(count):
        (directory / f"file-{number}").write_bytes(os.urandom(SMALL))


def _small_files(bench: Bench) -> None:
    source, target = bench.scratch / "tree", bench.scratch / "tree-copy"
    for number in range(DIRECTORIES):
        _fill(source / f"directory-{number}", FILES_EACH)
    bench.compare(
        f"Copy a tree of {DIRECTORIES * FILES_EACH:,} files of 1 KiB",
        {
            "shutil.copytree": partial(shutil.copytree, source, target),
            "modfs": partial(modfs.copytree, source, target),
        },
        at_most={"shutil.copytree": 1.0},
        rounds=4,
        tear_down=partial(shutil.rmtree, target),
    )


def _large_file(bench: Bench) -> None:
    source, target = bench.scratch / "large", bench.scratch / "large-copy"
    block = os.urandom(MIB)
    with source.open("wb") as file:
        file.writelines(block for _ in range(LARGE // MIB))
    os.sync()
    bench.compare(
        "Copy a file of 1 GiB",
        {
            "shutil.copyfile": partial(shutil.copyfile, source, target),
            "modfs": partial(modfs.copy, source, target),
        },
        at_most={"shutil.copyfile": 1.1},
        rounds=6,
        nbytes=LARGE,
        set_up=partial(warm_memory, LARGE),
        tear_down=target.unlink,
    )
    source.unlink()


def _listing(bench: Bench) -> None:
    directory = bench.scratch / "listed"
    _fill(directory, LISTED)
    # An installed package has its bytecode; a checkout gets it in the warm-up round.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    start = partial(subprocess.run, env=environment, stdout=subprocess.PIPE, check=True)
    bench.compare(
        f"modfs ls of {LISTED} files, into a pipe",
        {
            "import fsspec, numpy": partial(start, [sys.executable, "-c", "import fsspec, numpy"]),
            "modfs": partial(start, [Path(sys.executable).with_name("modfs"), "ls", directory]),
        },
        at_most={"import fsspec, numpy": 0.75},
        rounds=16,
    )
