"""A damaged source never replaces a good copy, and a damaged copy is mended."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, FailedPrecondition, Unimplemented
from modfs.files.copying.integrity import INDEX_OPENING, seal
from modfs.files.copying.order import CLAIMS_NAME, INDEX_NAME, RECORD_NAME
from modfs.files.location import GuardedReader, Location
from modfs_conformance import faults


def state(n):
    return {"n": np.full(3, n), "empty": np.ones(0), "long": np.arange(140_000), "b": np.int8([1])}


def loaded(uri):
    checkpoint.verify(uri)
    return int(checkpoint.load(uri)["n"][0])


def only(directory, pattern):
    (path,) = Path(directory).glob(pattern)
    return path


def shard(directory):
    return only(directory, "*.safetensors")


def flip(path, offset):
    data = bytearray(modfs.read_bytes(path))
    data[offset] ^= 1
    modfs.write_bytes(path, data)
    return path


def cut(path, size):
    os.truncate(path, size)
    return path


def lose(path):
    path.unlink()
    return path


def files(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*.*")}


@pytest.fixture
def src(tmp_path):
    return str(tmp_path / "src")


@pytest.fixture
def dst(tmp_path):
    return str(tmp_path / "dst")


DAMAGE = {
    "short shard": lambda d: cut(shard(d), 500),
    "header": lambda d: flip(shard(d), 20),
    "second chunk": lambda d: flip(shard(d), 1_100_000),
    "last byte": lambda d: flip(shard(d), -1),
    "lost shard": lambda d: lose(shard(d)),
    "index": lambda d: flip(Path(d, INDEX_NAME), 100),
    "empty index": lambda d: cut(Path(d, INDEX_NAME), 0),
}


@pytest.mark.parametrize("is_newer", [False, True], ids=["same save", "newer save"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_the_copy_still_loads(src, dst, transfer, damage, is_newer):
    checkpoint.save(src, state(1))
    shutil.copytree(src, dst)
    if is_newer:
        checkpoint.save(src, state(2))
    victim = damage(src)
    before = files(src)
    with pytest.raises(DataLoss, match="one by one") as raised:
        transfer(src, dst)
    assert Path(raised.value.uri) == victim
    assert (loaded(dst), files(src)) == (1, before)


def test_the_rest_is_copied_and_nothing_is_deleted(src, root):
    for name in "a", "b":
        checkpoint.save(f"{src}/{name}", state(1))
    modfs.write_bytes(f"{root}/extra", b"")
    flip(shard(f"{src}/a"), -1)
    with pytest.raises(DataLoss):
        modfs.sync(src, root, delete=True)
    assert loaded(f"{root}/b") == 1
    assert modfs.glob(f"{root}/a/*") == []
    assert modfs.exists(f"{root}/extra")


@pytest.mark.parametrize("rotten", [{"copy"}, {"source"}, {"source", "copy"}], ids=len)
@pytest.mark.parametrize("schemes", ["file file", "file gs", "gs file", "gs gs"])
def test_sync_looks_at_both_ends(request, schemes, rotten):
    first, second = (request.getfixturevalue(f"{scheme}_root") for scheme in schemes.split())
    ends = {"source": f"{first}/src", "copy": f"{second}/dst"}
    checkpoint.save(ends["source"], state(1))
    modfs.sync(*ends.values())
    assert modfs.sync(*ends.values()).copied == ()
    for end in rotten:
        flip(*modfs.glob(f"{ends[end]}/*.safetensors"), -1)
    if "source" in rotten:
        with pytest.raises(DataLoss, match="/src/model-"):
            modfs.sync(*ends.values())
    else:
        assert len(modfs.sync(*ends.values()).copied) == 1
    if len(rotten) == 1:
        assert loaded(ends["copy"]) == 1


def test_a_store_does_not_copy_a_rotten_shard_within_itself(gs_root):
    checkpoint.save(f"{gs_root}/src", state(1))
    flip(*modfs.glob(f"{gs_root}/src/*.safetensors"), -1)
    with pytest.raises(DataLoss):
        modfs.copytree(f"{gs_root}/src", f"{gs_root}/dst")
    assert not modfs.exists(f"{gs_root}/dst")


def test_a_shard_is_read_once_on_its_way(src, memory_root, transfer, monkeypatch):
    checkpoint.save(src, state(1))
    size, counts, read_into = shard(src).stat().st_size, [], GuardedReader.read_into
    monkeypatch.setattr(
        GuardedReader, "read_into", lambda *args: counts.append(read_into(*args)) or counts[-1]
    )
    transfer(src, memory_root)
    assert sum(counts) == size


def test_quick_trusts_only_a_shard_that_was_committed(src, dst):
    checkpoint.save(src, state(1))
    os.utime(shard(src), (1, 1))
    modfs.sync(src, dst)
    flip(shard(dst), -1)
    assert modfs.sync(src, dst, quick=True).copied == ()
    os.remove(f"{dst}/{INDEX_NAME}")
    modfs.sync(src, dst, quick=True)
    assert loaded(dst) == 1


def test_bytes_that_flip_on_their_way_are_read_again(src, memory_root, transfer, monkeypatch):
    checkpoint.Manager(src).save(1, state(1))
    record = modfs.read_bytes(f"{src}/step-1/{RECORD_NAME}")
    read_into, read_bytes, flipped = GuardedReader.read_into, Location.read_bytes, set()

    def flip_a_chunk(self, offset, buffer):
        count = read_into(self, offset, buffer)
        if offset and "chunk" not in flipped:
            flipped.add("chunk")
            buffer[0] ^= 1
        return count

    def flip_a_file(self, *args):
        data = read_bytes(self, *args)
        if self.name in flipped:
            return data
        flipped.add(self.name)
        return data[:-1] + b"?"

    with monkeypatch.context() as patch:
        patch.setattr(GuardedReader, "read_into", flip_a_chunk)
        patch.setattr(Location, "read_bytes", flip_a_file)
        transfer(src, memory_root)
    assert flipped >= {"chunk", INDEX_NAME, RECORD_NAME}
    assert loaded(f"{memory_root}/step-1") == 1
    assert modfs.read_bytes(f"{memory_root}/step-1/{RECORD_NAME}") == record


@pytest.mark.parametrize("step", ["", "/step-1"], ids=["checkpoint", "step"])
def test_a_lost_index_does_not_delete_its_copy(src, dst, step):
    checkpoint.Manager(src).save(1, state(1)) if step else checkpoint.save(src, state(1))
    modfs.sync(src, dst)
    os.remove(f"{src}{step}/{INDEX_NAME}")
    with pytest.raises(DataLoss, match="index is missing"):
        modfs.sync(src, dst, delete=True)
    assert loaded(dst + step) == 1


def test_a_step_that_was_being_pruned_is_no_damage(src, dst, transfer):
    manager = checkpoint.Manager(src, keep_last=1)
    manager.save(1, state(1))
    shutil.copytree(f"{src}/step-1", f"{dst}-kept", ignore=shutil.ignore_patterns(INDEX_NAME))
    manager.save(2, state(2))
    os.rename(f"{dst}-kept", f"{src}/step-1")
    transfer(src, dst)
    assert checkpoint.Manager(dst).load_latest()[0] == 2


@pytest.mark.parametrize("name", [f"step-1/{RECORD_NAME}", f"{CLAIMS_NAME}/1.json"])
def test_a_damaged_record_or_claim_does_not_replace_a_sound_one(src, dst, name):
    checkpoint.Manager(src).save(1, state(1))
    modfs.sync(src, dst)
    before = modfs.read_bytes(f"{dst}/{name}")
    flip(f"{src}/{name}", 40)
    with pytest.raises(DataLoss, match=name):
        modfs.sync(src, dst)
    assert modfs.read_bytes(f"{dst}/{name}") == before
    with pytest.warns(RuntimeWarning, match=name):
        modfs.sync(src, f"{dst}-new")
    assert loaded(f"{dst}-new/step-1") == 1


def test_a_newer_format_is_not_passed_off_as_verified(src, dst, transfer):
    checkpoint.save(dst, state(1))
    checkpoint.save(src, state(2))
    index = Path(src, INDEX_NAME)
    index.write_bytes(seal(INDEX_OPENING, index.read_bytes().replace(b'"format":1', b'"format":9')))
    with pytest.raises(Unimplemented, match="upgrade"):
        transfer(src, dst)
    assert loaded(dst) == 1


def save_foreign(directory, n, name):
    os.makedirs(directory)
    safetensors.numpy.save_file({"n": np.full(30, n)}, f"{directory}/{name}")
    if name != "model.safetensors":
        Path(directory, INDEX_NAME).write_text(json.dumps({"weight_map": {"n": name}}))


@pytest.mark.parametrize("size", [0, 200])
@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_another_tools_shard_that_is_cut_short_is_refused(src, dst, transfer, name, size):
    save_foreign(dst, 1, name)
    save_foreign(src, 2, name)
    cut(shard(src), size)
    with pytest.raises(DataLoss, match=name):
        transfer(src, dst)
    assert checkpoint.load(dst)["n"][0] == 1


def test_a_pointer_in_place_of_a_shard_is_copied_where_it_harms_nothing(src, dst, transfer):
    save_foreign(src, 1, "part.safetensors")
    shard(src).write_text("version https://git-lfs.github.com/spec/v1\n")
    before = files(src)
    transfer(src, dst)
    assert files(dst) == before


def test_an_index_is_not_copied_without_its_shards(src, dst, run_modfs):
    checkpoint.save(dst, state(1))
    checkpoint.save(src, state(2))
    result = run_modfs("cp", f"{src}/*.json", dst)
    assert "neither among the sources" in result.stderr
    assert (result.returncode, loaded(dst)) == (1, 1)


def test_a_damaged_checkpoint_can_be_salvaged_file_by_file(src, dst):
    checkpoint.save(src, state(1))
    flip(shard(src), -1)
    for name in modfs.listdir(src):
        modfs.copy(f"{src}/{name}", f"{dst}/{name}", parents=True)
    assert files(dst) == files(src)


def test_two_copies_of_one_checkpoint_may_race(src, dst):
    def overtake(done, total):
        if done and not modfs.exists(f"{dst}/{INDEX_NAME}"):
            modfs.copytree(src, dst)

    checkpoint.save(src, state(1))
    modfs.copytree(src, dst, progress=overtake)
    assert loaded(dst) == 1


def test_a_dry_run_writes_nothing_of_a_run(src, memory_root):
    checkpoint.Manager(src).save(1, state(1))
    with faults.inject(memory_root) as calls:
        result = modfs.sync(src, memory_root, dry_run=True)
    assert {call.method for call in calls} == {"stat", "list_tree"}
    assert result == modfs.sync(src, memory_root)


# Links at the destination.


def farm(original, directory):
    shutil.copytree(original, directory, copy_function=os.symlink)


def test_a_farm_of_links_is_replaced_and_not_written_through(src, dst, transfer, tmp_path):
    checkpoint.Manager(tmp_path / "base").save(1, state(1))
    checkpoint.Manager(src).save(1, state(2))
    farm(tmp_path / "base", dst)
    before = {path: path.read_bytes() for path in tmp_path.glob("base/*/*")}
    transfer(src, dst)
    assert {path: path.read_bytes() for path in before} == before
    assert loaded(f"{dst}/step-1") == 2


@pytest.mark.parametrize("transfer", [modfs.sync, modfs.copytree, modfs.move])
def test_a_link_to_the_source_is_no_copy(src, dst, transfer):
    checkpoint.save(src, state(1))
    farm(src, dst)
    transfer(src, dst)
    shutil.rmtree(src, ignore_errors=True)
    assert loaded(dst) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "part.safetensors"])
def test_a_snapshot_of_another_tool_keeps_its_blobs(src, dst, transfer, tmp_path, name):
    save_foreign(tmp_path / "blobs", 1, name)
    save_foreign(src, 2, name)
    farm(tmp_path / "blobs", dst)
    before = files(tmp_path / "blobs")
    transfer(src, dst)
    assert files(tmp_path / "blobs") == before
    assert checkpoint.load(dst)["n"][0] == 2


@pytest.mark.parametrize("call", [modfs.copy, modfs.move])
def test_an_index_that_goes_alone_replaces_a_link(src, dst, tmp_path, call):
    checkpoint.save(tmp_path / "base", state(1))
    checkpoint.save(src, state(2))
    farm(tmp_path / "base", dst)
    call(f"{src}/{INDEX_NAME}", f"{dst}/{INDEX_NAME}")
    assert loaded(tmp_path / "base") == 1


@pytest.mark.parametrize("inside", ["", "/step-1"], ids=["run", "step"])
def test_a_linked_step_is_refused(src, dst, transfer, tmp_path, inside):
    checkpoint.Manager(tmp_path / "base").save(1, state(1))
    checkpoint.Manager(src).save(1, state(2))
    os.mkdir(dst)
    os.symlink(tmp_path / "base/step-1", f"{dst}/step-1")
    with pytest.raises(FailedPrecondition, match="dst/step-1"):
        transfer(src + inside, dst + inside)
    assert loaded(tmp_path / "base/step-1") == 1


def test_a_plain_file_is_written_through_a_link(src, dst, transfer, tmp_path):
    checkpoint.save(src, state(1))
    Path(src, "notes").write_text("new")
    (tmp_path / "notes").write_text("old")
    os.mkdir(dst)
    os.symlink(tmp_path / "notes", f"{dst}/notes")
    transfer(src, dst)
    assert (tmp_path / "notes").read_text() == "new"
