"""The root of a store, which has no name, no marker and no parent."""

from __future__ import annotations

import pytest

import modfs
from modfs.errors import AlreadyExists, DirectoryNotEmpty, FailedPrecondition, IsADirectory
from modfs_conformance.checks.stores._content import NEW, files_below, plant, refused
from modfs_conformance.declare import probed
from modfs_conformance.probes.interface import Probes

pytestmark = probed("spare_store")


@pytest.fixture
def store(root: str, probes: Probes) -> str:
    store = probes.spare_store(root).removesuffix("/")
    # Whatever a mistaken probe has named, it is not harmed.
    assert modfs.listdir(f"{store}/") == [], f"the spare_store probe gave {store}, which is in use"
    return store


@pytest.mark.parametrize("names", [[], ["file", "dir/file"]], ids=["empty", "full"])
def test_root_has_the_outcomes_of_a_directory(store: str, names: list[str]) -> None:
    """The root is a directory, even with nothing in it: it is listed, and never read or made."""
    files, top = plant(store, *names), f"{store}/"
    assert modfs.stat(top).is_dir
    modfs.makedirs(top)
    with refused(AlreadyExists):
        modfs.mkdir(top)
    for call in modfs.read_bytes, modfs.open, modfs.remove, lambda uri: modfs.write_bytes(uri, NEW):
        with refused(IsADirectory):
            call(top)
    assert modfs.listdir(top) == sorted(name.partition("/")[0] for name in names)
    assert files_below(store) == files


def test_root_is_emptied_and_stays(store: str) -> None:
    """`rmdir` never removes the root, and `rmtree` deletes all that is in it."""
    top = f"{store}/"
    plant(store, "file", "dir/file", "empty/")
    with refused(DirectoryNotEmpty):
        modfs.rmdir(top)
    for _ in range(2):
        modfs.rmtree(top)
        assert modfs.listdir(top) == []
    with refused(FailedPrecondition):
        modfs.rmdir(top)
    assert modfs.is_dir(top)


def test_authorities_are_apart(root: str, store: str, probes: Probes) -> None:
    """Two authorities share no file and no identity, though their paths are the same."""
    other = probes.spare_store(root).removesuffix("/")
    files = plant(store, "dir/file")
    assert modfs.listdir(f"{other}/") == []
    modfs.write_bytes(f"{other}/dir/file", NEW, parents=True)
    modfs.copytree(f"{store}/dir", f"{other}/dir")
    assert files_below(other) == files
