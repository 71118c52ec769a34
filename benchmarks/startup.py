"""What a short script pays to use modfs at all."""

import os
import subprocess
import sys
from functools import partial

from benchmarks.harness import Bench

PROGRAMS = {
    "import fsspec, numpy": "import fsspec, numpy",
    "modfs": "import modfs; modfs.stat('file')",
    "bare Python": "pass",
}


def run(bench: Bench) -> None:
    (bench.scratch / "file").touch()
    # An installed package has its bytecode; a checkout gets it in the warm-up round.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    start = partial(subprocess.run, cwd=bench.scratch, env=environment, check=True)
    bench.compare(
        "A process that imports modfs and stats a file",
        {name: partial(start, [sys.executable, "-c", code]) for name, code in PROGRAMS.items()},
        at_most={"import fsspec, numpy": 0.5},
        rounds=21,
    )
