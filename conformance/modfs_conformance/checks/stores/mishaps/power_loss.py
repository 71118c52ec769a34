"""What was called durable is there after a power cut."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import pytest

import modfs
from modfs import Capability, checkpoint
from modfs.abi import WriteMode
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, OLD, has, noise, reconnect
from modfs_conformance.checks.stores._trees import LONG, digest, files_in
from modfs_conformance.checks.stores.mishaps._trials import once_recovered
from modfs_conformance.declare import needs, patience, probed
from modfs_conformance.probes.interface import Probes

pytestmark = [pytest.mark.modfs_safety, probed("power_cut"), patience(5)]

_DATA = noise(LONG)
_Files = dict[str, bytes]


def _write(root: str) -> _Files:
    modfs.write_bytes(f"{root}/a/b/file", _DATA, parents=True, durable=True)
    return {"a/b/file": _DATA}


def _replace(root: str) -> _Files:
    modfs.write_bytes(f"{root}/file", _DATA, durable=True)
    modfs.write_bytes(f"{root}/file", NEW, durable=True)
    return {"file": NEW}


def _create(root: str) -> _Files:
    with locate(f"{root}/file").open_write(WriteMode.CREATE, durable=True) as file:
        file.write(memoryview(_DATA))
    return {"file": _DATA}


def _replace_version(root: str) -> _Files:
    place = locate(f"{root}/file")
    place.write_bytes(OLD, durable=True)
    with place.open_write(durable=True, if_version=place.stat().version) as file:
        file.write(memoryview(NEW))
    return {"file": NEW}


def _append(root: str) -> _Files:
    with modfs.open(f"{root}/log", "ab") as file:
        for data in OLD, NEW:
            file.write(data)
            file.sync()
    return {"log": OLD + NEW}


def _copy(root: str) -> _Files:
    modfs.write_bytes(f"{root}/file", _DATA, durable=True)
    modfs.copy(f"{root}/file", f"{root}/a/copy", parents=True, durable=True)
    return {"a/copy": _DATA}


def _rename(root: str) -> _Files:
    modfs.write_bytes(f"{root}/a/file", _DATA, parents=True)
    modfs.rename(f"{root}/a/file", f"{root}/b/file", parents=True, durable=True)
    return {"b/file": _DATA}


def _clone(root: str) -> _Files:
    modfs.write_bytes(f"{root}/a/file", _DATA, parents=True)
    modfs.makedirs(f"{root}/b")
    locate(f"{root}/b/file").clone_from(locate(f"{root}/a/file"))
    return {"b/file": _DATA}


_CHANGES = [
    *(_write, _replace, _copy, _rename),
    pytest.param(_create, marks=needs(Capability.EXCLUSIVE_CREATE)),
    pytest.param(_replace_version, marks=needs(Capability.CONDITIONAL_WRITE)),
    pytest.param(_clone, marks=needs(Capability.CLONE)),
    pytest.param(_append, marks=needs(Capability.APPEND)),
]


@pytest.mark.parametrize("change", _CHANGES, ids=lambda change: change.__name__[1:])
def test_durable_change_survives(
    root: str, probes: Probes, change: Callable[[str], _Files]
) -> None:
    """Once a durable call has returned, a power cut does not undo it."""
    with probes.power_cut(root):
        files = change(root)
    reconnect(root)
    seen = once_recovered(root, partial(files_in, root))
    assert {name: seen.get(name) for name in files} == {n: digest(d) for n, d in files.items()}


@needs(Capability.CONDITIONAL_WRITE)  # It implies the revision of the ABI that has `sync_dir`.
def test_synced_deletion_survives(root: str, probes: Probes) -> None:
    """Once `sync_dir` has returned, a power cut does not bring back a deleted file."""
    with probes.power_cut(root):
        for name in "deleted", "kept":
            modfs.write_bytes(f"{root}/{name}", OLD, durable=True)
        modfs.remove(f"{root}/deleted")
        locate(root).sync_dir()
    reconnect(root)
    assert once_recovered(root, partial(files_in, root)) == {"kept": OLD}


def test_saved_checkpoint_survives(root: str, probes: Probes) -> None:
    """Once `save` has returned, the checkpoint loads after a power cut."""
    uri, last = f"{root}/run/step", 2 if has(root, Capability.ATOMIC_REPLACE) else 1
    with probes.power_cut(root):
        for step in range(1, last + 1):
            checkpoint.save(uri, {"weights": np.full(50_000, step)})
    reconnect(root)
    once_recovered(root, partial(modfs.listdir, uri))
    assert set(checkpoint.load(uri)["weights"].tolist()) == {last}
