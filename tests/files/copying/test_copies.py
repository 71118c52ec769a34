import os
import tracemalloc

import pytest

import modfs
from modfs.abi import WriteMode, WriteOptions
from modfs.errors import Changed, FailedPrecondition, InvalidArgument, NotFound
from modfs.files.location import locate

TREE = {"a": b"1", "d/b": b"22", "d/e/c": b"", "d/m.index.json": b"{}", "d/z": b"333"}


def plant(root, files=TREE):
    for name, data in files.items():
        modfs.write_bytes(f"{root}/{name}", data, parents=True)


def contents(root):
    uris = [uri for uri in modfs.glob(f"{root}/**") if not modfs.is_dir(uri)]
    return {uri.removeprefix(f"{root}/"): modfs.read_bytes(uri) for uri in uris}


@pytest.fixture(params=["file", "memory", "gs"])
def other(request):
    return f"{request.getfixturevalue(f'{request.param}_root')}/other"


def test_copy_crosses_schemes_and_reports_progress(root, other):
    data, reports = os.urandom(3 * 128 * 1024 + 1), []
    modfs.write_bytes(f"{root}/f", data)
    modfs.copy(f"{root}/f", f"{other}/f", parents=True, progress=lambda *r: reports.append(r))
    assert modfs.read_bytes(f"{other}/f") == data
    assert (reports[0], reports[-1]) == ((0, len(data)), (len(data), len(data)))


def test_default_copy_takes_constant_memory(memory_root, tmp_path):
    modfs.write_bytes(f"{memory_root}/f", bytes(32 << 20))
    modfs.stat(tmp_path)
    tracemalloc.start()
    modfs.copy(f"{memory_root}/f", tmp_path / "f")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 128 * 1024


def test_exception_from_progress_cancels_the_copy(root, tmp_path):
    def cancel(done, total):
        if done:
            raise KeyError("cancelled")

    plant(root)
    with pytest.raises(KeyError):
        modfs.copy(f"{root}/a", tmp_path / "f", progress=cancel)
    assert not modfs.exists(tmp_path / "f")


def test_source_that_shrinks_is_changed(root, tmp_path):
    source = tmp_path / "source"
    source.write_bytes(bytes(40 << 20))
    with pytest.raises(Changed) as raised:
        modfs.copy(source, f"{root}/f", progress=lambda done, _: done and os.truncate(source, 5))
    assert raised.value.uri == str(source)
    assert modfs.listdir(root) == []


@pytest.mark.parametrize("call", [modfs.copy, modfs.rename, modfs.move])
def test_transfer_onto_the_same_file_changes_nothing(call, tmp_path):
    file = tmp_path / "f"
    file.write_text("kept")
    (tmp_path / "soft").symlink_to(file)
    os.link(file, tmp_path / "hard")
    for alias in (f"file://localhost{file}", tmp_path / "soft", tmp_path / "hard"):
        call(file, alias)
        call(alias, file)
        assert file.read_text() == "kept"
    assert sorted(os.listdir(tmp_path)) == ["f", "hard", "soft"]


def test_rename_across_filesystems_points_to_move(memory_root, file_root):
    plant(memory_root)
    with pytest.raises(InvalidArgument, match=r"modfs\.move"):
        modfs.rename(f"{memory_root}/a", f"{file_root}/a")


@pytest.mark.parametrize("call", [modfs.copytree, modfs.move])
def test_tree_arrives_whole_with_its_empty_directories(call, root, other):
    plant(f"{root}/src")
    modfs.mkdir(f"{root}/src/empty")
    call(f"{root}/src", other)
    assert contents(other) == TREE
    assert modfs.listdir(f"{other}/empty") == []
    assert modfs.exists(f"{root}/src") == (call is modfs.copytree)


@pytest.mark.parametrize("call", [modfs.copytree, modfs.move])
def test_tree_does_not_go_into_itself(call, root):
    files = {"a/x": b"outer", "a/a/x": b"inner"}
    plant(root, files)
    for target in (f"{root}/a/new/deeper", f"{root}/a/a/../a", root):
        with pytest.raises(InvalidArgument, match="into itself"):
            call(f"{root}/a", target, parents=True)
    assert contents(root) == files


def test_tree_does_not_go_into_itself_through_a_link(tmp_path):
    plant(tmp_path / "src")
    (tmp_path / "link").symlink_to(tmp_path / "src/d/e")
    with pytest.raises(InvalidArgument, match="into itself"):
        modfs.copytree(tmp_path / "src", tmp_path / "link/new")


def test_index_is_published_after_its_neighbours(memory_root, tmp_path):
    def check(done, total):
        assert not (tmp_path / "d/m.index.json").exists() or (tmp_path / "d/z").exists()

    plant(memory_root)
    modfs.copytree(memory_root, tmp_path, progress=check)
    assert contents(tmp_path) == TREE


@pytest.mark.parametrize("target", ["nowhere", ".."])
def test_only_links_to_files_are_followed(file_root, memory_root, target):
    plant(file_root)
    os.symlink("a", f"{file_root}/good")
    os.symlink(target, f"{file_root}/d/bad")
    with pytest.raises(FailedPrecondition, match="d/bad: is a link"):
        modfs.move(file_root, memory_root)
    without_index = {name: data for name, data in TREE.items() if "index" not in name}
    assert contents(memory_root) == {**without_index, "good": b"1"}
    assert modfs.read_bytes(f"{file_root}/a") == b"1"


@pytest.mark.parametrize("key", ["../escaped", "a/../../escaped", "/tmp/escaped", "a//b"])
def test_no_stored_name_leads_outside_the_destination(memory_root, tmp_path, key):
    plant(memory_root, {"fine": b"1"})
    locate(memory_root).fs.put(f"root/{key}", memoryview(b"x"), WriteOptions(WriteMode.REPLACE))
    with pytest.raises(InvalidArgument, match="no URI can address"):
        modfs.copytree(memory_root, tmp_path / "copy")
    assert contents(tmp_path) == {"copy/fine": b"1"}
    modfs.rmtree(memory_root)
    with pytest.raises(NotFound):
        modfs.listdir(memory_root)


def test_move_keeps_a_source_that_changed_meanwhile(file_root, memory_root):
    def meddle(done, total):
        if done == total:
            modfs.write_bytes(f"{file_root}/a", b"newer")

    plant(file_root)
    with pytest.raises(Changed):
        modfs.move(file_root, memory_root, progress=meddle)
    assert contents(file_root) == {**TREE, "a": b"newer"}
