import json
import os
import uuid

import pytest
from click.testing import CliRunner

import modfs
from modfs.cli.app import cli
from modfs.files.location import Location


def run(*args, status=0, **keywords):
    result = CliRunner().invoke(cli, args, **keywords)
    assert result.exit_code == status, (result.output, result.exception)
    return result


def make(root, *names):
    for name in names:
        modfs.write_bytes(f"{root}/{name}", name.encode(), parents=True)


def files(root):
    found = (f"{top}/{name}" for top, _, names in modfs.walk(root) for name in names)
    return sorted(uri.removeprefix(f"{root}/") for uri in found)


def test_listings_agree_and_escape_control_characters(root):
    make(root, "d/x", "e\x1b")
    assert run("ls", root).stdout == "d/\ne\\x1b\n"
    assert run("ls", "-R", root).stdout == "d/\nd/x\ne\\x1b\n"
    assert run("ls", "-l", f"{root}/d").stdout.split()[::2] == ["3", "x"]
    rows = json.loads(run("ls", "--json", root).stdout)
    assert [(row["name"], row["size"]) for row in rows] == [("d", None), ("e\x1b", 2)]
    assert run("du", root).stdout == f"3\t{root}/d\n5\t{root}\n"
    assert "size:     3" in run("stat", f"{root}/d/x").stdout


def test_copy_lands_where_coreutils_puts_it(root, gs_root):
    make(root, "s/a", "s/d/b")
    run("mkdir", "-p", f"{root}/out/in")
    run("cp", f"{root}/s", f"{root}/out", status=1)
    run("cp", f"{root}/s/a", f"{root}/s/d/b/", status=1)
    run("cp", "-r", f"{root}/s/", f"{root}/out")
    run("cp", "-r", f"{root}/s/.", f"{root}/out/in")
    run("mv", f"{root}/out", f"{gs_root}/new")
    run("cp", f"{root}/s/a", f"{gs_root}/new/dir/")
    assert files(f"{gs_root}/new") == ["dir/a", "in/a", "in/d/b", "s/a", "s/d/b"]
    assert not modfs.exists(f"{root}/out")


def test_dash_is_a_standard_stream(root):
    run("cp", "-", f"{root}/f", input=b"\xff\0")
    assert run("cp", f"{root}/f", "-").stdout_bytes == b"\xff\0"


def test_name_that_exists_is_never_a_pattern(root):
    make(root, "run[1]/a", "run1/a", "run1/b")
    assert run("cat", f"{root}/run[1]/*").stdout == "run[1]/a"
    run("rm", f"{root}/run[1]/b", status=1)
    run("rm", "-r", f"{root}/run[1]", f"{root}/run[1]")
    run("rm", "-r", "--no-glob", f"{root}/run[1]", status=1)
    assert files(root) == ["run1/a", "run1/b"]


def test_link_to_nothing_is_not_a_pattern(file_root):
    make(file_root, "a1")
    os.symlink("gone", f"{file_root}/a[1]")
    run("rm", f"{file_root}/a[1]")
    assert os.listdir(file_root) == ["a1"]


def test_rivals_and_failures_spare_the_other_sources(root):
    make(root, "a/x", "b/x", "c", "m.index.json", "out/keep")
    sources = [f"{root}/{name}" for name in ("gone", "a/x", "b/x", "c", "m.index.json")]
    assert len(run("mv", *sources, f"{root}/out", status=1).stderr.splitlines()) == 3
    assert files(root) == ["a/x", "b/x", "m.index.json", "out/c", "out/keep"]


def test_index_is_copied_last(memory_root, gs_root, monkeypatch):
    make(memory_root, "a.index.json", "b", "c")
    order = []
    monkeypatch.setattr(modfs, "copy", lambda src, dst, progress: order.append(dst))
    run("cp", f"{memory_root}/*", gs_root)
    assert order[2:] == [f"{gs_root}/a.index.json"]


@pytest.mark.parametrize("path", ["", "/", "/x/..", "//.", "/*", "/**", "/*/*", "/x/../?"])
def test_emptying_a_root_needs_the_flag(path):
    store = f"memory://{uuid.uuid4().hex}"
    make(store, "x/a", "y/b")
    assert "--no-preserve-root" in str(run("rm", "-rf", store + path, status=1).exception)
    assert files(store) == ["x/a", "y/b"]
    run("rm", "-r", "--no-preserve-root", store + path)
    assert not modfs.glob(f"{store}/*/*")


def test_local_and_bucket_roots_are_refused(monkeypatch, tmp_path):
    deleted = []
    for method in ("delete_tree", "delete_file"):
        monkeypatch.setattr(Location, method, lambda self: deleted.append(self.uri))
    (tmp_path / "up").symlink_to("/")
    by_shell = [f"/{name}" for name in os.listdir("/") if name[0] != "."]
    spellings = ["/", "/tmp/..", "file:///", "/*", f"{tmp_path}/up/", f"{tmp_path}/up/*"]
    for words in [by_shell, *([word] for word in [*spellings, "gs://test/", "gs://test/x/.."])]:
        assert "--no-preserve-root" in str(run("rm", "-r", *words, status=1).exception)
    assert deleted == []


def test_completion_offers_commands_and_uris(gs_root):
    make(gs_root, "dir/a", "do it", "other")
    assert run("completion", "bash", "--line", "modfs mk").stdout == "mkdir\n"
    found = run("completion", "bash", "--line", f"modfs cp x {gs_root}/d").stdout
    assert found == f"{gs_root}/dir/\n{gs_root}/do it\n"


def test_a_path_deeper_than_the_recursion_limit_is_copied_moved_and_guarded(file_root):
    store, deep = f"memory://{uuid.uuid4().hex}", "d/" * 1100 + "f"
    make(f"{store}/a", deep)
    run("cp", "-r", f"{store}/a", f"{file_root}/b")
    run("mv", f"{file_root}/b", f"{store}/c")
    assert modfs.read_bytes(f"{store}/c/{deep}") == deep.encode()
    assert "--no-preserve-root" in str(run("rm", f"{store}/*/{deep}", status=1).exception)
