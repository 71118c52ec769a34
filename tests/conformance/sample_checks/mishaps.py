import os
import signal
import time

import pytest

import modfs
from modfs import Capability
from modfs.registry import options
from modfs_conformance.declare import lacks, needs


def test_wrong_content(root):
    """What was written
    is read back.

    This paragraph is not part of the rule.
    """
    with modfs.open(f"{root}/file", "wb") as file:
        file.write(b"abcdef")
    with modfs.open(f"{root}/file", "rb") as file:
        assert file.read() == b"abcxyz"


def test_hang(root):
    """It returns."""
    modfs.write_bytes(f"{root}/file", b"data")
    modfs.copy(f"{root}/file", f"{root}/copy", progress=lambda *_: time.sleep(600))


def test_crash(root):
    """It survives."""
    modfs.write_bytes(f"{root}/file", b"data")
    os.kill(os.getpid(), signal.SIGKILL)


def test_skip(root):
    """It cannot excuse itself."""
    pytest.skip("not today")


def test_leaves_an_option_set(root):
    """It may configure."""
    modfs.configure("memory://", stat_cache_max_age=9)


def test_starts_clean(root):
    """It sees nothing of the checks before it."""
    assert modfs.listdir(root) == []
    assert not options.configured.get(("memory", ""))


@needs(Capability.IMPLICIT_DIRECTORIES)
def test_flat(root):
    """It runs on flat stores only."""
    raise AssertionError


@lacks(Capability.APPEND)
def test_without_append(root):
    """It runs where appending is refused."""
    raise AssertionError


def test_tree(tree, scratch, seed):
    """It gets the fixtures that it names."""
    assert modfs.listdir(tree)
    assert list(scratch.iterdir()) == []
    assert seed == 7
