"""Paths as people give them."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest
from upath import UPath

import modfs
from modfs import checkpoint
from modfs.errors import InvalidArgument


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


@pytest.fixture
def home(here, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_a_leading_tilde_is_the_home_directory(home):
    modfs.write_bytes("~/a/b", b"12", parents=True)
    assert (home / "a/b").read_bytes() == b"12"
    assert modfs.stat("~/a/b").size == modfs.stat(Path("~/a/b")).size == 2
    assert modfs.glob("~/*/b") == ["~/a/b"]
    assert [top for top, _, _ in modfs.walk("~")] == ["~", "~/a"]
    with checkpoint.Manager("~/run") as manager:
        manager.save(5, {"step": 5})
    assert checkpoint.load(home / "run/step-5") == {"step": 5}
    assert os.listdir() == []


def test_a_tilde_with_a_name_is_that_users_home_if_there_is_such_a_user(home):
    root = pwd.getpwuid(0)
    assert modfs.stat(f"~{root.pw_name}").identity == modfs.stat(root.pw_dir).identity
    for name in "~$draft.docx", "./~":
        modfs.write_bytes(name, b"")
    assert sorted(os.listdir()) == ["~", "~$draft.docx"]


def test_a_directory_named_tilde_that_exists_is_still_meant(home):
    os.mkdir("~")
    modfs.write_bytes("~/a", b"")
    assert (os.listdir("~"), os.listdir(home), modfs.glob("~/*")) == (["a"], [], ["~/a"])


def test_deleting_a_stray_tilde_twice_spares_the_home_directory(home):
    os.mkdir("~")
    modfs.rmtree("~")
    for spelt in "~", "~/", "~/.":
        with pytest.raises(InvalidArgument, match="home directory"):
            modfs.rmtree(spelt)
    assert home.exists()


def test_commands_take_a_tilde_that_the_shell_left(home):
    (home / "a.txt").write_text("a")
    subprocess.run([sys.executable, "-m", "modfs", "cp", "-r", "~", "~/*.txt", "."], check=True)
    assert modfs.glob("**") == ["a.txt", "home", "home/a.txt"]


MAKERS = {
    "mkdir": lambda to, _: modfs.mkdir(to),
    "makedirs": lambda to, _: modfs.makedirs(to),
    "write_bytes": lambda to, _: modfs.write_bytes(f"{to}/a", b"", parents=True),
    "copytree": lambda to, source: modfs.copytree(source, to),
    "move": lambda to, source: modfs.move(source, to, parents=True),
    "sync": lambda to, source: modfs.sync(source, to),
    "save": lambda to, _: checkpoint.save(to, 1),
    "convert": lambda to, source: checkpoint.convert(source, to),
    "Manager": lambda to, _: checkpoint.Manager(to),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_uri_that_passed_for_a_path_makes_no_local_directory(here, tmp_path, maker):
    checkpoint.save(tmp_path / "source", 1)
    for mangled in (
        *map(os.path.abspath, ["gs://b/x", "S3://b", "fsspec+memory://b", "memory://"]),
        Path("gs://b/x"),
        os.path.join(".", "gs://b/x"),
    ):
        with pytest.raises(InvalidArgument, match=r"looks like \S+:// ?\S* ?after"):
            MAKERS[maker](mangled, tmp_path / "source")
    assert os.listdir() == []


def test_such_a_directory_stays_usable_and_is_copied_and_other_colons_are_free(here):
    os.mkdir("gs:")
    checkpoint.save(os.path.abspath("gs://b/x"), 1)
    modfs.makedirs(here / "notes:/12:00/gs:x")
    modfs.copytree(".", "../copy")
    assert checkpoint.load("../copy/gs:/b/x") == 1


class CloudPath:
    def __init__(self, uri, client=None):
        self._uri, self._client = uri, client

    def __str__(self):
        return self._uri

    def __fspath__(self):
        raise AssertionError("this would download the file")


class Client:
    _default_client = None


@pytest.mark.parametrize("make", [UPath, CloudPath, lambda uri: UPath(f"modfs+{uri}")])
def test_a_path_object_of_a_remote_scheme_means_its_uri(root, make):
    root = root if "://" in root else f"file://{root}"
    checkpoint.save(make(f"{root}/a"), {"step": 1})
    assert checkpoint.load(f"{root}/a") == {"step": 1}
    assert len(modfs.glob(make(f"{root}/*"))) == 1
    with checkpoint.Manager(make(f"{root}/run")) as manager:
        manager.save(1, 2)
        assert manager.load_latest() == (1, 2)


def test_a_manager_resumes_with_the_options_of_its_path(gs_root, monkeypatch):
    path = UPath(f"modfs+{gs_root}", timeout=77)
    with checkpoint.Manager(path) as manager:
        manager.save(1, 2)
        monkeypatch.setattr("modfs.files.location.mount_for", None)
        assert manager.load_latest() == (1, 2)


def test_what_a_path_object_holds_besides_its_uri_is_never_dropped():
    for call, path, reason in [
        (modfs.stat, UPath("memory://b/x", token="SECRET"), r"storage options \(token\)"),
        (modfs.stat, UPath("modfs+memory://b/x", token="SECRET"), "token"),
        (modfs.glob, UPath("s3://b/*", key="SECRET"), r"storage options \(key\)"),
        (modfs.stat, CloudPath("memory://b/x", Client()), "own client"),
        (modfs.stat, UPath("memory://b/x").relative_to(UPath("memory://b")), "relative"),
        (modfs.stat, UPath("simplecache::memory://b/x"), "chained"),
    ]:
        with pytest.raises(InvalidArgument, match=reason) as caught:
            call(path)
        assert "SECRET" not in str(caught.value)
