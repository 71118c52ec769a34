import itertools
import json
import os
from contextlib import suppress

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable
from modfs.files.copying.sync import Sync
from modfs_conformance import faults


def sync(src, dst, **flags):
    job = Sync(**flags)
    job.run(src, dst)
    return job


def put(root, files):
    for name, data in files.items():
        modfs.write_bytes(f"{root}/{name}", data, parents=True)


def contents(root):
    found = {}
    for name in modfs.listdir(root):
        uri = f"{root}/{name}"
        found[name] = contents(uri) if modfs.stat(uri).is_dir else modfs.read_bytes(uri)
    return found


def test_only_what_differs_is_copied_even_at_the_same_size(root, tmp_path):
    local = str(tmp_path / "local")
    for src, dst in (local, f"{root}/copy"), (f"{root}/copy", local):
        put(src, {"a": b"1", "d/b": b"2"})
        sync(src, dst)
        put(src, {"a": b"3"})
        job = sync(src, dst)
        assert (job.copied, job.unchanged) == ({"a": 1}, {"d/b"})
        assert contents(dst) == {"a": b"3", "d": {"b": b"2"}}


def test_a_kept_checksum_spares_the_download(file_root, gs_root):
    put(file_root, {"a": b"123"})
    sync(file_root, gs_root)
    with faults.inject(gs_root) as calls:
        assert sync(gs_root, file_root).unchanged == {"a"}
    assert {call.method for call in calls} == {"stat", "list_tree"}


@pytest.mark.parametrize(("mtime", "expected"), [(1, b"1"), (2**32, b"2")])
def test_quick_trusts_only_a_newer_copy(file_root, memory_root, mtime, expected):
    put(memory_root, {"a": b"1"})
    put(file_root, {"a": b"2"})
    os.utime(f"{file_root}/a", (mtime, mtime))
    sync(file_root, memory_root, quick=True)
    assert contents(memory_root) == {"a": expected}


def test_files_and_directories_trade_places_only_with_delete(root):
    src, dst = f"{root}/src", f"{root}/dst"
    put(src, {"a": b"1", "b/c": b"2"})
    put(dst, {"a/x": b"3", "b": b"4", "extra/y": b"5"})
    before = contents(dst)
    with pytest.raises(FailedPrecondition, match="--delete"):
        sync(src, dst)
    assert set(sync(src, dst, delete=True, dry_run=True).copied) == {"a", "b/c"}
    assert contents(dst) == before
    sync(src, dst, delete=True)
    assert contents(dst) == contents(src)


def test_nested_directories_are_refused(root):
    put(root, {"in/a": b"1"})
    for pair in (root, f"{root}/in"), (f"{root}/in", root):
        with pytest.raises(InvalidArgument, match="inside"):
            sync(*pair, delete=True)
    sync(root, f"{root}/", delete=True)
    assert contents(root) == {"in": {"a": b"1"}}


def test_a_doubtful_source_deletes_nothing(file_root, memory_root):
    put(memory_root, {"old": b"1"})
    with pytest.raises(NotFound):
        sync(f"{file_root}/missing", memory_root, delete=True, allow_empty=True)
    put(file_root, {"new": b"2"})
    with faults.inject(file_root, faults.Fail(at=2, forever=True)), pytest.raises(Unavailable):
        sync(file_root, memory_root, delete=True)
    os.symlink("nowhere", f"{file_root}/link")
    with pytest.raises(FailedPrecondition, match="link"):
        sync(file_root, memory_root, delete=True)
    assert contents(memory_root) == {"old": b"1", "new": b"2"}


def test_a_link_at_the_destination_is_not_entered(file_root):
    put(file_root, {"src/d/a": b"1", "dst/x": b"", "outside/b": b"2"})
    os.symlink("../outside", f"{file_root}/dst/d")
    sync(f"{file_root}/src", f"{file_root}/dst", delete=True)
    assert contents(f"{file_root}/outside") == {"b": b"2"}
    assert contents(f"{file_root}/dst") == {"d": {"a": b"1"}}


class Plain:
    def save(self, uri, n):
        checkpoint.save(uri, {"w": np.full(4, n)}, overwrite=True)

    def load(self, uri):
        return int(checkpoint.load(uri)["w"][0])


class Managed:
    def save(self, uri, n):
        with checkpoint.Manager(uri, keep_last=1) as manager:
            manager.save(n, {"w": np.full(4, n)})

    def load(self, uri):
        steps = [f"{uri}/{name}" for name in sorted(modfs.listdir(uri))]
        whole = [step for step in steps if modfs.exists(f"{step}/model.safetensors.index.json")]
        return [Plain().load(step) for step in whole][-1]


class Foreign:
    def save(self, uri, n):
        index = json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}}).encode()
        put(uri, {"a.bin": b"%d" % n, "b.bin": b"%d" % n, "m.index.json": index})

    def load(self, uri):
        shards = json.loads(modfs.read_bytes(f"{uri}/m.index.json"))["weight_map"].values()
        (value,) = {modfs.read_bytes(f"{uri}/{shard}") for shard in shards}
        return int(value)


def saving_at(at, kind, src, step):
    """Return a `step` for the faulty filesystem that overwrites `src` just before call `at`."""

    def overwrite(fs, method, path, action):
        if len(fs.calls) == at - 1:
            fs.calls.append(faults.Call("save", src))
            kind.save(src, 3)
        return step(fs, method, path, action)

    return overwrite


def outdated_copies(kind, root):
    for at in itertools.count(1):
        src, dst = f"{root}/{at}/src", f"{root}/{at}/dst"
        kind.save(src, 1)
        sync(src, dst)
        kind.save(src, 2)
        yield at, src, dst


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("kind", [Plain(), Managed(), Foreign()])
def test_a_checkpoint_loads_wherever_sync_is_interrupted(memory_root, kind, after):
    seen = set()
    for at, src, dst in outdated_copies(kind, memory_root):
        fault = faults.Fail(at=at, after=after, forever=True)
        with faults.inject(dst, fault) as calls, suppress(Unavailable):
            sync(src, dst, delete=True)
        seen.add(kind.load(dst))
        sync(src, dst, delete=True)
        assert contents(dst) == contents(src)
        if len(calls) < at:
            break
    assert seen == {1, 2}


@pytest.mark.parametrize("kind", [Plain(), Managed(), Foreign()])
def test_a_checkpoint_loads_whenever_the_source_is_overwritten(memory_root, kind, monkeypatch):
    step = faults.FaultyFileSystem._call
    seen = set()
    for at, src, dst in outdated_copies(kind, memory_root):
        monkeypatch.setattr(faults.FaultyFileSystem, "_call", saving_at(at, kind, src, step))
        with faults.inject(src) as calls:
            sync(src, dst, delete=True)
        seen.add(kind.load(dst))
        if len(calls) < at:
            break
    assert seen == {2, 3}


@pytest.mark.parametrize("index", [b"{", b'{"weight_map": {"a": "gone"}}'])
def test_a_broken_index_does_not_replace_a_sound_one(memory_root, file_root, index):
    Foreign().save(file_root, 1)
    put(memory_root, {"m.index.json": index})
    with pytest.raises(modfs.Error, match="names"):
        sync(memory_root, file_root, delete=True)
    assert Foreign().load(file_root) == 1


def test_copytree_publishes_only_the_index_whose_shards_it_copied(memory_root, monkeypatch):
    step = faults.FaultyFileSystem._call
    seen = set()
    for at, src, dst in outdated_copies(Plain(), memory_root):
        monkeypatch.setattr(faults.FaultyFileSystem, "_call", saving_at(at, Plain(), src, step))
        with faults.inject(src) as calls, suppress(NotFound, FailedPrecondition):
            modfs.copytree(src, dst)
        seen.add(Plain().load(dst))
        if len(calls) < at:
            break
    assert seen == {1, 2, 3}


def test_the_public_call_says_what_it_did(root):
    put(root, {"src/b": b"22", "src/a": b"1", "src/same": b"", "dst/same": b"", "dst/old/x": b""})
    result = modfs.sync(f"{root}/src", f"{root}/dst", delete=True)
    assert (result.copied, result.unchanged, result.copied_bytes) == (("a", "b"), ("same",), 3)
    assert result.deleted[0] == "old/x"
    with pytest.raises(AttributeError):
        result.copied = ()
    with pytest.raises(InvalidArgument, match="needs delete"):
        modfs.sync(f"{root}/src", f"{root}/dst", allow_empty=True)
