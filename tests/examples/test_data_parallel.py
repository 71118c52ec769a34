import subprocess
import sys

import numpy as np

from examples import data_parallel


def test_training_survives_a_killed_worker_and_matches_one_device():
    command = [sys.executable, data_parallel.__file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    *before, stopped, resumed, saved, verdict = result.stdout.splitlines()
    assert before == [
        "starting from step 0 on 2 workers",
        "saved step 2",
        "killed a worker after step 3",
    ]
    assert stopped.startswith("training stopped")
    assert (resumed, saved) == ("starting from step 2 on 3 workers", "saved step 4")
    assert float(verdict.split()[-1]) < 1e-4


def test_the_run_that_it_must_match_learns():
    truth = np.arange(data_parallel.FEATURES)
    error = data_parallel.train_on_one_device().ravel() - truth
    assert np.linalg.norm(error) < 0.3 * np.linalg.norm(truth)
