import signal
import subprocess
import sys

import pytest

import modfs
from modfs.errors import InvalidArgument, ResourceExhausted, Unavailable
from modfs_conformance import faults


@pytest.fixture
def uri(root):
    modfs.write_bytes(f"{root}/f", b"old")
    return f"{root}/f"


@pytest.mark.parametrize(
    ("fault", "methods", "content"),
    [
        (faults.Fail(at=1, after=True), ["open_write"], b"old"),
        (faults.Fail(at=2, error=ResourceExhausted), ["open_write", "write", "abort"], b"old"),
        (faults.Fail(at=3), ["open_write", "write", "commit", "abort"], b"old"),
        (faults.Fail(at=3, after=True), ["open_write", "write", "commit"], b"new"),
    ],
)
def test_fault_hits_the_numbered_call_and_ends_with_the_block(uri, fault, methods, content):
    with faults.inject(uri, fault) as calls, pytest.raises(fault.error, match="injected"):
        modfs.write_bytes(uri, b"new")
    assert modfs.read_bytes(uri) == content
    assert [call.method for call in calls] == methods


@pytest.mark.parametrize("forever", [False, True])
def test_only_a_lasting_fault_hits_later_calls(uri, forever):
    def reads():
        try:
            return modfs.read_bytes(uri) == b"old"
        except Unavailable:
            return False

    with faults.inject(uri, faults.Fail(at=2, forever=forever)):
        assert [reads(), reads(), reads()] == [True, False, not forever]


@pytest.mark.parametrize(("after", "content"), [(False, b"old"), (True, b"new")])
def test_die_kills_the_process(tmp_path, after, content):
    (tmp_path / "f").write_bytes(b"old")
    program = (
        "import modfs; from modfs_conformance import faults\n"
        f"with faults.inject('.', faults.Die(at=3, after={after})): modfs.write_bytes('f', b'new')"
    )
    status = subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode
    assert (status, (tmp_path / "f").read_bytes()) == (-signal.SIGKILL, content)


def test_fault_that_could_never_fire_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="from 1"), faults.inject(tmp_path, faults.Die(at=0)):
        pass
