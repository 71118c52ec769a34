import os
import signal
import subprocess
import sys

import numpy as np

from examples import transformer
from modfs import checkpoint


def start(uri, steps):
    command = [sys.executable, "-W", "error", transformer.__file__, str(uri)]
    command += ["--steps", str(steps), "--save-every", "5"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    lines = process.communicate(timeout=120)[0].splitlines()
    assert process.returncode == 0
    return lines


def test_killed_run_resumes_bit_for_bit_and_learns(tmp_path):
    with start(tmp_path / "killed", 1_000_000) as process:
        try:
            assert any(line.startswith("saved step 10,") for line in process.stdout)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    reached, _ = checkpoint.Manager(tmp_path / "killed").load_latest()
    runs, steps = [tmp_path / "killed", tmp_path / "unbroken"], reached + 35

    resumed, unbroken = map(finish, [start(uri, steps) for uri in runs])
    assert reached >= 5
    assert (resumed[0], unbroken[0]) == (f"starting from step {reached}", "starting from step 0")
    assert resumed[1:] == unbroken[1 - len(resumed) :]
    np.testing.assert_equal(*(checkpoint.Manager(r).load_latest(framework="numpy") for r in runs))
    assert float(unbroken[-2].split()[-1].rstrip("%")) > 60  # Guessing gets 10.
