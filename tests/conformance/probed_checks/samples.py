import os

import pytest

import modfs
from modfs_conformance.children import die
from modfs_conformance.declare import large, probed


@probed("usage")
def test_usage_is_the_parents(root, probes, caveat):
    """The probe runs in the worker's parent."""
    for name in "abc":
        modfs.write_bytes(f"{root}/{name}", bytes(12_345))
    assert [len(modfs.read_bytes(f"{root}/{name}")) for name in modfs.listdir(root)] == [12_345] * 3
    caveat("it is slow")
    assert probes.usage(root) == os.getppid()


@pytest.mark.modfs_safety
@probed("usage")
def test_broken_probe(probes):
    """The probe raises."""
    probes.usage("nowhere")


@probed("power_cut")
def test_power():
    """It has no probe."""
    raise AssertionError


@large
def test_gigabytes():
    """It is not asked for."""
    raise AssertionError


@probed("outage")
def test_crash_in_an_outage(root, probes):
    """The worker dies."""
    with probes.outage(root):
        die()
