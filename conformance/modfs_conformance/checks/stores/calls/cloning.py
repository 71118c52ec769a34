"""Giving a file's content a second name, as incremental saves do."""

from __future__ import annotations

import pytest

import modfs
from modfs import Capability
from modfs.errors import IsADirectory, NotFound, Unimplemented
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import (
    NEW,
    OLD,
    clone,
    files_below,
    noise,
    plant,
    refused,
)
from modfs_conformance.checks.stores._trees import LONG, digest, files_in
from modfs_conformance.declare import lacks, needs

with_clones = needs(Capability.CLONE)


@with_clones
@pytest.mark.modfs_safety
@pytest.mark.parametrize("size", [0, 3, LONG])
def test_clone_has_every_byte(root: str, size: int) -> None:
    """With CLONE, a clone in another directory equals its source, and the source stays."""
    data = noise(size)
    modfs.write_bytes(f"{root}/a/source", data, parents=True)
    modfs.makedirs(f"{root}/b")
    clone(f"{root}/a/source", f"{root}/b/clone")
    assert files_in(root) == dict.fromkeys(["a/source", "b/clone"], digest(data))
    assert modfs.stat(f"{root}/b/clone").size == size


@with_clones
@pytest.mark.modfs_safety
@pytest.mark.parametrize("name", ["source", "clone"])
@pytest.mark.parametrize("change", ["remove", "write"])
def test_either_name_outlives_a_change_to_the_other(root: str, change: str, name: str) -> None:
    """With CLONE, removing or replacing a source or its clone leaves the other as it was."""
    modfs.write_bytes(f"{root}/source", OLD)
    clone(f"{root}/source", f"{root}/clone")
    expected = {"source": OLD, "clone": OLD, name: NEW}
    if change == "remove":
        modfs.remove(f"{root}/{name}")
        del expected[name]
    else:
        modfs.write_bytes(f"{root}/{name}", NEW)
    assert [modfs.exists(f"{root}/{each}") for each in expected] == [True] * len(expected)
    assert files_below(root) == expected


@with_clones
def test_clone_replaces_a_file(root: str) -> None:
    """With CLONE, a clone takes the place of a file, and a stat shows that at once."""
    plant(root, "source", "a longer file")
    modfs.stat(f"{root}/a longer file")
    clone(f"{root}/source", f"{root}/a longer file")
    assert modfs.stat(f"{root}/a longer file").size == len(b"source")
    assert files_below(root) == {"source": b"source", "a longer file": b"source"}


@with_clones
def test_clone_can_be_made_again(root: str) -> None:
    """With CLONE, repeating a clone succeeds and leaves no staging."""
    plant(root, "source")
    for _ in range(2):
        clone(f"{root}/source", f"{root}/clone")
    assert files_below(root) == {"source": b"source", "clone": b"source"}
    assert locate(root).sweep(float("-inf"), dry_run=True) == []


@with_clones
@pytest.mark.modfs_safety
@pytest.mark.parametrize("source", ["missing", "directory"])
def test_failed_clone_changes_nothing(root: str, source: str) -> None:
    """With CLONE, a missing source is NotFound, a directory IsADirectory, and nothing changes."""
    files = plant(root, "directory/file", "target")
    with refused(NotFound if source == "missing" else IsADirectory):
        clone(f"{root}/{source}", f"{root}/target")
    assert files_below(root) == files


@lacks(Capability.CLONE)
def test_undeclared_clone_is_refused(root: str) -> None:
    """Without CLONE, a clone is Unimplemented and changes nothing."""
    files = plant(root, "source")
    with refused(Unimplemented, f"{root}/clone"):
        clone(f"{root}/source", f"{root}/clone")
    assert files_below(root) == files
