import subprocess
import sys

import pytest

LIST_DEVICES = """
import sys, modfs_cuda, modfs.runtime as rt
assert "cupy" not in sys.modules
print([name for name in rt.Context().devices() if "GPU" in name])
"""
NO_DRIVER = """
class cuda:
    class runtime:
        def getDeviceCount():
            raise RuntimeError("cudaErrorInsufficientDriver")
"""


@pytest.mark.parametrize("cupy", ["raise ImportError", NO_DRIVER], ids=["no-cupy", "no-driver"])
def test_listing_devices_is_quiet_where_no_gpu_can_be_used(tmp_path, cupy):
    (tmp_path / "cupy.py").write_text(cupy)
    command = [sys.executable, "-c", LIST_DEVICES]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[]\n", "")
