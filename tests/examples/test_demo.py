import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from examples import demo


def empty_cache(directory):
    return {"HF_HOME": str(directory), "HF_HUB_CACHE": str(directory / "hub")}


@pytest.fixture
def run_demo(tmp_path):
    """Run the demo with an empty model cache, and require both round trips."""

    def run(**variables):
        environment = os.environ | empty_cache(tmp_path) | {"COLUMNS": "100"} | variables
        del environment["STORAGE_EMULATOR_HOST"]  # The demo brings its own server.
        command = [sys.executable, demo.__file__]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        rows = [line for line in result.stdout.splitlines() if "bit for bit" in line]
        assert [row.split()[0] for row in rows] == ["disk", "gs://"]
        assert all(row.count("MB/s") == 2 for row in rows)
        return result.stdout

    return run


@pytest.mark.large
def test_online_the_demo_uses_the_real_model(run_demo):
    output = run_demo()
    assert "104 tensors, 90.9 MB" in output
    assert "generated" not in output


def test_offline_the_demo_generates_weights_and_resumes_its_training(run_demo):
    output = run_demo(HF_HUB_OFFLINE="1")
    assert "(HF_HUB_OFFLINE is set). Using generated weights" in output
    step, accuracy = re.search(r"Restarted, starting from step (\d+):.* ([\d.]+)%", output).groups()
    assert int(step) >= 500
    assert float(accuracy) > 95
    assert "identical weights" in output


def test_a_hub_that_never_answers_does_not_hang_the_demo(run_python, pytestconfig, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = os.environ | empty_cache(tmp_path)
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "HF_HUB_ETAG_TIMEOUT": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        program = "from examples import demo; demo.get_weights()"
        output = run_python(program, env=environment, cwd=pytestconfig.rootpath)
    assert "Using generated weights" in output


def test_the_comparison_is_of_bits_not_of_values():
    zeros, nan = np.zeros(4, np.float32), np.array([np.nan])
    expected = {"nan": nan, "sign": zeros, "dtype": zeros, "shape": zeros, "lost": zeros}
    actual = {
        "nan": nan.copy(),
        "sign": -zeros,
        "dtype": zeros.view(np.int32),
        "shape": zeros.reshape(2, 2),
        "extra": zeros,
    }
    assert demo.differences(expected, actual) == ["sign", "dtype", "shape", "lost", "extra"]


def test_the_demo_fails_if_a_load_differs(tmp_path, monkeypatch):
    monkeypatch.setattr(demo.checkpoint, "load", lambda uri: {"w": np.ones(2)})
    with pytest.raises(SystemExit, match="came back changed: w"):
        demo.save_and_load({"w": np.zeros(2)}, {"disk": str(tmp_path / "model")})
