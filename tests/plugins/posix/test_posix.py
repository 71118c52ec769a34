import errno
import os
import stat
import threading

import pytest

import modfs
from modfs import errors
from modfs.files.location import locate
from modfs_posix import system


@pytest.fixture
def file(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    return tmp_path / "f"


def failing(number):
    def fail(*args, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


def test_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(file, tmp_path):
    file.chmod(0o775)
    before = os.umask(0o027)
    try:
        modfs.write_bytes(file, b"new")
        modfs.copy(file, tmp_path / "copy")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (file, tmp_path / "copy")] == [0o775, 0o640]


def test_read_only_file_is_refused(file, tmp_path):
    file.chmod(0o444)
    (tmp_path / "other").touch()
    with pytest.raises(errors.PermissionDenied, match="read-only"):
        modfs.write_bytes(file, b"new")
    with pytest.raises(errors.PermissionDenied, match="read-only"):
        modfs.rename(tmp_path / "other", file)
    assert file.read_bytes() == b"old"


@pytest.mark.parametrize("target", ["f", "dangling"])
def test_link_is_written_through(file, tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    modfs.write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / target).read_bytes() == b"new"


def test_dot_dot_is_left_to_the_kernel(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")
    modfs.write_bytes(f"{tmp_path}/link/../f", b"x", parents=True)
    assert (tmp_path / "a/f").exists()


def test_pipe_is_written_in_place_and_not_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(errors.FailedPrecondition, match="pipe"):
        modfs.read_bytes(pipe)
    writer = threading.Thread(target=modfs.write_bytes, args=(pipe, b"through"))
    writer.start()
    assert pipe.read_bytes() == b"through"
    writer.join()
    assert pipe.is_fifo()


def test_durable_write_syncs_new_directories_the_file_and_then_its_name(tmp_path, monkeypatch):
    modfs.makedirs(tmp_path, durable=True)
    path, synced = tmp_path / "a/b/f", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    modfs.write_bytes(path, b"x", parents=True, durable=True)
    order = [(tmp_path, False), (tmp_path / "a", False), (path, False), (path.parent, True)]
    assert synced == [(place.stat().st_ino, published) for place, published in order]


@pytest.mark.parametrize("call", ["write", "fsync", "rename"])
def test_full_disk_keeps_the_old_content_and_leaves_no_litter(file, monkeypatch, call):
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(errno.ENOSPC))
        with pytest.raises(errors.ResourceExhausted, match="no space"):
            modfs.write_bytes(file, b"new", durable=True)
    assert (os.listdir(file.parent), file.read_bytes()) == (["f"], b"old")


@pytest.mark.skipif(not system._libc("renameat2"), reason="needs renameat2")
def test_create_works_without_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    first, second = modfs.open(tmp_path / "f", "x"), modfs.open(tmp_path / "f", "x")
    first.close()
    with pytest.raises(errors.AlreadyExists):
        second.close()
    monkeypatch.setattr(system, "_libc", lambda name: None)
    with pytest.raises(errors.Unimplemented, match="hard links"):
        modfs.open(tmp_path / "g", "x").close()
    assert os.listdir(tmp_path) == ["f"]


def test_copy_falls_back_when_the_kernel_declines(file, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "copy_file_range", failing(errno.EXDEV), raising=False)
    modfs.copy(file, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"old"


def test_move_crosses_mounts_and_rename_does_not(file, tmp_path, monkeypatch):
    rename = os.rename
    across = failing(errno.EXDEV)
    monkeypatch.setattr(os, "rename", lambda a, b: across() if a == str(file) else rename(a, b))
    with pytest.raises(errors.InvalidArgument, match=r"modfs\.move"):
        modfs.rename(file, tmp_path / "g")
    modfs.move(file, tmp_path / "g")
    assert (os.listdir(tmp_path), (tmp_path / "g").read_bytes()) == (["g"], b"old")


def test_killed_writer_leaves_hidden_staging_that_sweep_collects(file, tmp_path, run_python):
    run_python("import modfs, os, sys; f = modfs.open(sys.argv[1], 'w'); os._exit(0)", file)
    assert (len(os.listdir(tmp_path)), modfs.listdir(tmp_path)) == (2, ["f"])
    assert locate(tmp_path).sweep(3600) == []
    assert locate(tmp_path).sweep(0, dry_run=True) == locate(tmp_path).sweep(0) != []
    assert os.listdir(tmp_path) == ["f"]


def test_rmtree_follows_no_link(tmp_path):
    modfs.write_bytes(tmp_path / "kept/f", b"", parents=True)
    (tmp_path / "doomed").mkdir()
    for link in ("doomed/link", "link"):
        (tmp_path / link).symlink_to(tmp_path / "kept")
    modfs.rmtree(f"{tmp_path}/link/")
    modfs.rmtree(tmp_path / "doomed")
    assert modfs.glob(tmp_path / "**") == [f"{tmp_path}/kept", f"{tmp_path}/kept/f"]


def test_rmtree_deletes_what_it_can_and_counts_the_rest(tmp_path, monkeypatch):
    for name in ("t/a", "t/d/stuck", "t/d/z", "t/e/z"):
        modfs.write_bytes(tmp_path / name, b"", parents=True)
    unlink, denied = os.unlink, failing(errno.EACCES)
    monkeypatch.setattr(os, "unlink", lambda n, **k: denied() if n == "stuck" else unlink(n, **k))
    with pytest.raises(errors.PermissionDenied, match=r"1 file and 2 directories.*stuck"):
        modfs.rmtree(tmp_path / "t")
    assert modfs.glob(tmp_path / "t/**") == [f"{tmp_path}/t/d", f"{tmp_path}/t/d/stuck"]


@pytest.mark.skipif(not os.path.exists("/proc/version"), reason="needs /proc")
def test_file_that_reports_no_size_is_read_whole(tmp_path):
    modfs.copy("/proc/version", tmp_path / "v")
    with modfs.open("/proc/version", "rb") as file:
        assert file.read() == modfs.read_bytes("/proc/version") == (tmp_path / "v").read_bytes()
    assert (tmp_path / "v").stat().st_size
