"""Failures known from other tools that the conformance suite cannot stage on every scheme."""

import errno
import os
import stat
import zlib

import numpy as np
import pytest

import modfs
from modfs import checkpoint, errors
from modfs.files.location import Location
from modfs_posix import system

MIB = 2**20


def failing(number):
    def fail(*args, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


def test_others_can_read_a_checkpoint_saved_under_umask_022(tmp_path):
    before = os.umask(0o022)
    try:
        checkpoint.save(tmp_path / "run/step", {"w": np.ones(3)})
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}


def test_checkpoint_is_saved_without_hard_links_or_exclusive_renames(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(system, "_libc", lambda name: None)
    for step in (1, 2):
        checkpoint.save(tmp_path / "c", {"w": np.full(3, step)})
        assert checkpoint.load(tmp_path / "c")["w"].tolist() == [step] * 3


@pytest.mark.parametrize(
    ("call", "number", "kind"),
    [
        ("open", errno.EACCES, errors.PermissionDenied),
        ("rename", errno.EACCES, errors.PermissionDenied),
        ("fsync", errno.ENOSPC, errors.ResourceExhausted),
        ("fsync", errno.EDQUOT, errors.ResourceExhausted),
    ],
)
def test_refused_save_says_why_and_keeps_the_old_state(tmp_path, monkeypatch, call, number, kind):
    checkpoint.save(tmp_path, {"w": np.zeros(3)})
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(number))
        with pytest.raises(kind, match=f"(?i){os.strerror(number)}"):
            checkpoint.save(tmp_path, {"w": np.ones(3)})
    assert checkpoint.load(tmp_path)["w"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("ask", [modfs.exists, modfs.is_dir])
def test_denied_is_not_taken_for_absent(tmp_path, monkeypatch, ask):
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", failing(errno.EACCES))
        with pytest.raises(errors.PermissionDenied):
            ask(tmp_path)


def test_nothing_is_staged_in_the_temporary_directory(root, tmp_path, run_python):
    program = """
import os, sys
import numpy as np
import modfs

root, opened = sys.argv[1], []

def watch(event, args):
    if event == "open" and isinstance(args[0], str):
        opened.append(args[0])

sys.addaudithook(watch)
with modfs.open(f"{root}/file", "wb") as file:
    file.write(bytes(20 << 20))
with modfs.open(f"{root}/file", "ab") as file:
    file.write(bytes(20 << 20))
modfs.copy(f"{root}/file", f"{root}/copy")
modfs.checkpoint.save(f"{root}/checkpoint", {"w": np.ones(2 << 20)})
print(modfs.stat(f"{root}/copy").size, [p for p in opened if p.startswith(os.environ["TMPDIR"])])
"""
    (temporary := tmp_path / "temporary").mkdir()
    output = run_python(program, root, env=os.environ | {"TMPDIR": str(temporary)})
    assert output.strip() == f"{40 * MIB} []"


def test_stale_staging_does_not_stop_rmtree(tmp_path, run_python):
    (tmp_path / "dir").mkdir()
    program = "import modfs, os, sys; file = modfs.open(sys.argv[1], 'w'); os._exit(0)"
    run_python(program, tmp_path / "dir/file")
    assert len(os.listdir(tmp_path / "dir")) == 1
    modfs.rmtree(tmp_path / "dir")
    assert os.listdir(tmp_path) == []


def test_glob_lists_only_below_its_literal_prefix(root, monkeypatch):
    for name in ("a/b/c/wanted", "a/other/file"):
        modfs.write_bytes(f"{root}/{name}", b"", parents=True)
    listed = set()

    def watched(method):
        return lambda location: listed.add(location.uri.rstrip("/")) or method(location)

    monkeypatch.setattr(Location, "list_dir", watched(Location.list_dir))
    monkeypatch.setattr(Location, "list_tree", watched(Location.list_tree))
    assert modfs.glob(f"{root}/a/b/**/w*") == [f"{root}/a/b/c/wanted"]
    assert listed == {f"{root}/a/b"}


@pytest.mark.large
def test_more_than_2_gib_passes_in_one_call(root):
    size = 2**31 + MIB + 1
    data = np.zeros(size, np.uint8)  # Its untouched pages take no memory.
    data[:: MIB - 1] = np.random.default_rng(0).integers(1, 256, len(data[:: MIB - 1]))
    data[-1] = 1
    expected = size, zlib.crc32(data)
    modfs.write_bytes(f"{root}/file", data)
    del data

    def summary(seen):
        return len(seen), zlib.crc32(seen)

    assert summary(modfs.read_bytes(f"{root}/file")) == expected
    with modfs.open(f"{root}/file", "rb") as file:
        assert summary(file.read(size)) == expected
    modfs.remove(f"{root}/file")
