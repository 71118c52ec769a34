"""Checkpoints on this store: whole or refused, and never silently wrong."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pytest

import modfs
import modfs.checkpoint
from modfs import Capability
from modfs.errors import AlreadyExists, DataLoss, Unimplemented
from modfs.files.copying.order import INDEX_NAME
from modfs.files.location import locate
from modfs_conformance.checks.stores._racing import watched
from modfs_conformance.checks.stores._trees import digest, files_in
from modfs_conformance.checks.stores.rules.stat_cache import caching
from modfs_conformance.children import elsewhere
from modfs_conformance.declare import lacks, needs


def _state(step: int) -> dict[str, Any]:
    random = np.random.default_rng(step)
    return {
        "step": step,
        "model": {"weight": random.random((300, 200), np.float32), "bias": random.random(7)},
        "optimizer": {0: (random.integers(99, size=5), np.empty((0, 3))), "0": [None, "adam"]},
    }


def _plain(state: Any) -> Any:
    """Describe a state in a form that `==` compares bit for bit."""
    if isinstance(state, np.ndarray):
        return str(state.dtype), state.shape, digest(state.tobytes())
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(map(_plain, state))
    return state


def _loaded(uri: str) -> Any:
    return _plain(modfs.checkpoint.load(uri))


def _largest_shard(uri: str) -> str:
    shards = [name for name in modfs.listdir(uri) if name != INDEX_NAME]
    return max(shards, key=lambda name: modfs.stat(f"{uri}/{name}").size)


def test_round_trip(root: str) -> None:
    """A checkpoint saved to a new directory verifies, and loads bit for bit."""
    modfs.checkpoint.save(f"{root}/run/step", _state(1))
    modfs.checkpoint.verify(f"{root}/run/step")
    assert _loaded(f"{root}/run/step") == _plain(_state(1))


def test_part_of_a_checkpoint_loads(root: str) -> None:
    """Loading one tensor by name gives that tensor alone."""
    modfs.checkpoint.save(root, _state(1))
    part = modfs.checkpoint.load(root, keys=["model/bias"])
    assert _plain(part) == _plain({"model": {"bias": _state(1)["model"]["bias"]}})


@needs(Capability.CROSS_PROCESS)
def test_another_process_loads_it(root: str) -> None:
    """Once `save` returns, another process loads the checkpoint."""
    modfs.checkpoint.save(root, _state(1))
    assert elsewhere(_loaded, root) == _plain(_state(1))


def test_backup_loads(root: str, scratch: Path) -> None:
    """A checkpoint that is copied out of the store and back still loads."""
    modfs.checkpoint.save(f"{root}/original", _state(1))
    modfs.copytree(f"{root}/original", scratch / "backup")
    modfs.copytree(scratch / "backup", f"{root}/restored")
    assert _loaded(f"{root}/restored") == _plain(_state(1))


@needs(Capability.ATOMIC_REPLACE)
def test_overwrite_replaces_only_the_checkpoint(root: str) -> None:
    """Saving over a checkpoint gives the new state, and deletes the old shards and nothing else."""
    modfs.checkpoint.save(root, _state(1))
    old = set(modfs.listdir(root))
    modfs.write_bytes(f"{root}/config.json", b"{}")
    modfs.checkpoint.save(root, _state(2))
    assert _loaded(root) == _plain(_state(2))
    assert old & set(modfs.listdir(root)) == {INDEX_NAME}
    assert modfs.read_bytes(f"{root}/config.json") == b"{}"


@lacks(Capability.ATOMIC_REPLACE)
def test_overwrite_is_refused(root: str) -> None:
    """Without `ATOMIC_REPLACE`, saving over a checkpoint is `Unimplemented` and changes nothing."""
    modfs.checkpoint.save(root, _state(1))
    before = files_in(root)
    with pytest.raises(Unimplemented, match="ATOMIC_REPLACE"):
        modfs.checkpoint.save(root, _state(2))
    assert files_in(root) == before


def test_save_that_must_not_overwrite_does_not(root: str) -> None:
    """With `overwrite=False`, a checkpoint that is there is `AlreadyExists` and stays."""
    exclusive = Capability.EXCLUSIVE_CREATE in modfs.capabilities(root)
    modfs.checkpoint.save(root, _state(1), overwrite=not exclusive)
    before = files_in(root)
    with pytest.raises(AlreadyExists):
        modfs.checkpoint.save(root, _state(2), overwrite=False)
    assert files_in(root) == before


@pytest.mark.parametrize("damage", ["changed-byte", "cut-short"])
@pytest.mark.parametrize("victim", ["shard", "index"])
def test_damage_is_data_loss(root: str, victim: str, damage: str) -> None:
    """A changed byte or a missing end, in any file, is `DataLoss` that names the file."""
    modfs.checkpoint.save(root, _state(1))
    assert _loaded(root) == _plain(_state(1))
    name = INDEX_NAME if victim == "index" else _largest_shard(root)
    data = bytearray(modfs.read_bytes(f"{root}/{name}"))
    if damage == "changed-byte":
        data[len(data) // 2] ^= 1
    else:
        del data[-2:]
    modfs.write_bytes(f"{root}/{name}", data)
    with pytest.raises(DataLoss, match=name):
        modfs.checkpoint.load(root)
    with pytest.raises(DataLoss, match=name):
        modfs.checkpoint.verify(root)


def test_missing_shard_is_data_loss(root: str) -> None:
    """A missing shard is `DataLoss`, even while the stat cache remembers it."""
    with caching(root):
        modfs.checkpoint.save(root, _state(1))
        name = _largest_shard(root)
        shard = locate(f"{root}/{name}")
        shard.fs.delete_file(shard.path)
        with pytest.raises(DataLoss, match=name):
            modfs.checkpoint.load(root)


@needs(Capability.ATOMIC_REPLACE)
def test_load_overtaken_by_an_overwrite_is_whole(root: str) -> None:
    """A load whose shards are replaced before it reads them gives the old state or the new."""
    modfs.checkpoint.save(root, _state(1))
    pending = [_state(2)]

    def overwrite(done: int, total: int) -> None:
        if pending:
            modfs.checkpoint.save(root, pending.pop())

    seen = _plain(modfs.checkpoint.load(root, progress=overwrite))
    assert seen in (_plain(_state(1)), _plain(_state(2)))
    assert _loaded(root) == _plain(_state(2))


@needs(Capability.ATOMIC_REPLACE)
def test_load_racing_an_overwrite_is_whole(root: str) -> None:
    """While another thread saves over a checkpoint, every load gives one whole state."""
    modfs.checkpoint.save(root, _state(0))

    def save() -> None:
        for step in (1, 2):
            modfs.checkpoint.save(root, _state(step))

    def load() -> None:
        seen = _loaded(root)
        assert seen == _plain(_state(seen["step"]))

    watched(save, load)
    assert _loaded(root) == _plain(_state(2))


@needs(Capability.MEMORY_MAP | Capability.ATOMIC_REPLACE)
def test_mapped_state_is_private(root: str) -> None:
    """A mapped state can be changed without effect on the store, and outlives an overwrite."""
    modfs.checkpoint.save(root, _state(1))
    modfs.checkpoint.load(root, mmap=True)["model"]["weight"][:] = 0
    mapped = modfs.checkpoint.load(root, mmap=True)
    modfs.checkpoint.save(root, _state(2))
    assert _plain(mapped) == _plain(_state(1))
    assert _loaded(root) == _plain(_state(2))
