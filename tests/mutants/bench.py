"""A scratch copy of the code, and a warm session of the suite that forks for each mutant."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.mutants.stores import REPOSITORY

START = "run::root"
"""Stands for loading the plugin and preparing its root."""
ELSEWHERE = "elsewhere"
"""Stands for the lines that a check's child processes run, which are not traced."""
FORK_SERVER = "fork server"
"""Stands among them if a child is no plain fork. The first such child costs more than it shows."""

_COPIED = "modfs", "plugins", "conformance", "examples", "tests/mutants"
_IMPORTED_FROM = ".", "plugins", "conformance", "examples"


class Job(NamedTuple):
    """Checks to run in one fresh process, until one fails."""

    checks: dict[str, tuple[float, float]]
    """For each check's id, the CPU seconds and the idle seconds after which it has hung."""
    edits: dict[str, str]
    """The text to give to some of the files meanwhile."""
    traced: tuple[str, ...] = ()
    """The files in which to note the lines that run."""


class Outcome(NamedTuple):
    check: str
    failure: str = ""
    cpu: float = 0.0
    lines: frozenset[str] = frozenset()
    """Each is a path, a colon and a number, or one of the stand-ins above."""
    offers: frozenset[str] = frozenset()
    """After `START`, the checks that apply to the store."""


class Bench(contextlib.AbstractContextManager):
    """Runs jobs on one store, one at a time.

    Attributes:
        checks: For each check's id, a digest of its module.
    """

    def __init__(self, store, keyword=""):
        self._temporary = tempfile.TemporaryDirectory(prefix="modfs-mutants-")
        top = Path(self._temporary.name).resolve()
        for folder in _COPIED:
            shutil.copytree(REPOSITORY / folder, top / "code" / folder)
        (top / "work").mkdir()
        environment = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
        environment |= {
            "PYTHONPATH": os.pathsep.join(str(top / "code" / part) for part in _IMPORTED_FROM),
            "HOME": str(top / "work"),
            "TMPDIR": str(top / "work"),
            "OPENBLAS_NUM_THREADS": "1",  # Only a process with one thread can be confined.
        }
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            program = "from tests.mutants.worker import main; main()"
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno())],
                cwd=top / "work",
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._output = top / "work/output"
        self.checks = self._ask((store, keyword, top))

    def run(self, job):
        """Return the outcome of `START`, and of each check that ran."""
        return self._ask(job)

    def _ask(self, request):
        self._connection.send(request)
        try:
            return self._connection.recv()
        except EOFError:
            output = self._output.read_text() if self._output.exists() else ""
            raise ChildProcessError(f"the suite's session has died:\n{output}") from None

    def __exit__(self, *exception):
        self._connection.close()  # The worker then ends its mutant, and itself.
        self._process.wait()
        self._temporary.cleanup()
