import json
from pathlib import Path

import pytest

TOY = Path(__file__).parents[2] / "examples" / "modfs_toy_device.py"

BROKEN = """
import os
import numpy as np
import modfs
from modfs.runtime.devices.base import CPU

class Broken(CPU):
    abi_version = 1

    def __init__(self, index):
        self.name, self.index = f"/broken:{index}", index

    @classmethod
    def discover(cls):
        return [cls(0), cls(1)]

    def put(self, array):
        is_lossy = self.index == 0 and array.dtype == np.uint64
        return array.astype(np.uint32).astype(np.uint64) if is_lossy else array

    def supports(self, op):
        return op.name != "Erf"

    def execute(self, op, inputs, attrs):
        if self.index == 1:  # It loses updates.
            now = super().execute(op, inputs, {k: v for k, v in attrs.items() if k != "out"})
            return inputs[0].copy() if op.name == "AssignAddVariable" else now
        if op.name == "Log":
            os.abort()
        if op.name == "AlwaysFails":
            return inputs[0]
        if op.name == "Gather":
            return np.take(*inputs, attrs.get("axis", 0), mode="wrap")
        if op.name == "Exp":
            return np.exp(inputs[0], out=inputs[0])
        result = super().execute(op, inputs, attrs)
        return result.astype(np.float16).astype(result.dtype) if op.name == "Tanh" else result

@modfs.hookimpl
def modfs_devices():
    return {"BROKEN": Broken}
"""


@pytest.fixture
def conformance(run_modfs, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)

    def run(*args):
        result = run_modfs("conformance", "--json", "r.json", *args, cwd=tmp_path)
        (target,) = json.loads((tmp_path / "r.json").read_text())["targets"]
        failed = {c["name"]: c["detail"] for c in target["checks"] if c["outcome"] != "passed"}
        assert result.returncode == bool(failed)
        assert "Checkpoints" not in result.stdout
        return target["device"], failed

    return run


def test_cpu_conforms(conformance):
    assert conformance("--device", "/cpu:0") == ("conforms, with a kernel for every op", {})


def test_example_plugin_conforms(conformance):
    verdict, failed = conformance("--plugin", str(TOY), "--device", "/toy:0")
    assert failed == {}
    assert verdict.startswith("conforms")


def test_each_flaw_fails_its_own_checks_and_no_others(conformance):
    verdict, failed = conformance("--plugin", "broken.py", "--device", "broken:0")
    op = "test_op_agrees_with_the_cpu_or_is_refused[{}]".format
    assert verdict.startswith("DOES NOT CONFORM")
    assert "differs" in failed.pop(op("Tanh"))
    assert "changed an input" in failed.pop(op("Exp"))
    assert "crashed" in failed.pop(op("Log"))
    assert set(failed) == {
        "test_round_trip_keeps_every_bit[uint64]",
        "test_copies_between_devices_keep_every_bit[uint64]",
        "test_variables_return_from_a_checkpoint",
        "test_failed_kernel_is_raised_by_name[sync]",
        "test_failed_kernel_is_raised_by_name[async]",
        "test_unread_failure_is_raised_by_synchronize",
        "test_index_out_of_range_is_refused[3]",
        "test_index_out_of_range_is_refused[-4]",
    }


def test_lost_update_fails_ordering(conformance):
    _, failed = conformance("--plugin", "broken.py", "--device", "broken:1", "-k", "ordering")
    assert "test_reads_and_updates_keep_their_order[sync]" in failed


@pytest.mark.parametrize(
    ("args", "cause"), [(["/absent:0"], "no device"), (["/cpu:0", "memory://x"], "no ROOT_URI")]
)
def test_what_cannot_be_tested_is_an_error(run_modfs, args, cause):
    result = run_modfs("conformance", "--device", *args)
    assert result.returncode != 0
    assert cause in result.stderr
