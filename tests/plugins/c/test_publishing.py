"""Only success publishes, whenever the plugin's own files would."""

import os
import shutil
from contextlib import suppress

import pytest

import modfs
from modfs import checkpoint
from modfs.errors import AlreadyExists, Error, ResourceExhausted
from tests.plugins.c.building import WITHOUT_EXTENSION

# As a plugin for a bucket may, it gathers the bytes and stores them on flush, on close, and on a
# cleanup that comes without a close.
GATHERING = """
typedef struct { char *path, *data; size_t size; FILE* stream; bool is_closed; } Gathered;
void open_(const TF_Filesystem* fs, const char* path, TF_WritableFile* file, TF_Status* status) {
  Gathered* it = file->plugin_file = calloc(1, sizeof *it);
  it->path = strdup(path), it->stream = open_memstream(&it->data, &it->size);
}
void append(const TF_WritableFile* file, const char* data, size_t n, TF_Status* status) {
  fwrite(data, 1, n, ((Gathered*)file->plugin_file)->stream);
}
void store(const TF_WritableFile* file, TF_Status* status) {
  Gathered* it = file->plugin_file;
  FILE* out = fopen(it->path, "w");
  fflush(it->stream), fwrite(it->data, 1, it->size, out), fclose(out);
}
void close_(const TF_WritableFile* file, TF_Status* status) {
  store(file, status), ((Gathered*)file->plugin_file)->is_closed = true;
}
void cleanup(TF_WritableFile* file) {
  Gathered* it = file->plugin_file;
  if (!it->is_closed) store(file, NULL);
  fclose(it->stream), free(it->data), free(it->path), free(it);
}
"""
GATHERS = """fs->new_writable_file = open_;
  *writer = (TF_WritableFileOps){cleanup, append, NULL, store, store, close_}"""
PLUGINS = {
    "commits": {},
    "writes in place": {"extension": False},
    "writes in place, and cannot rename": {"changes": "fs->rename_file = NULL", "extension": False},
    "gathers": {"changes": GATHERS, "functions": GATHERING, "extension": False},
    "gathers, and cannot rename": {
        "changes": f"{GATHERS}; fs->rename_file = NULL",
        "functions": GATHERING,
        "extension": False,
    },
}
LARGE = b"new" * 100_000  # More than a file object keeps to itself.


@pytest.fixture(scope="module", params=PLUGINS)
def scheme(request, rig):
    library, scheme = rig.build(**PLUGINS[request.param])
    modfs.load_plugin(library)
    return scheme


@pytest.fixture
def old(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    return tmp_path / "a"


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_flush_and_sync_publish_nothing_and_close_publishes_all(scheme, old):
    with modfs.open(f"{scheme}://{old}", "wb", durable=True) as file:
        file.write(LARGE)
        file.flush()
        file.sync()
        assert (old.read_bytes(), modfs.listdir(f"{scheme}://{old.parent}")) == (b"old", ["a"])
    assert contents(old.parent) == {"a": LARGE}


def test_an_exception_publishes_nothing(scheme, old):
    def write():
        with modfs.open(f"{scheme}://{old}", "wb") as file:
            file.write(LARGE)
            file.flush()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert contents(old.parent) == {"a": b"old"}


def test_a_file_that_is_dropped_publishes_nothing(scheme, old):
    file = modfs.open(f"{scheme}://{old}", "wb")
    file.write(LARGE)
    with pytest.warns(RuntimeWarning, match="never closed"):
        del file
    assert contents(old.parent) == {"a": b"old"}


def test_a_forked_child_cleans_up_nothing_of_its_parents(rig, old, run_python):
    library, scheme = rig.build(
        f"{GATHERS}; writer->cleanup = tell",
        GATHERING + 'void tell(TF_WritableFile* it) { dprintf(1, "cleanup "), cleanup(it); }',
        extension=False,
    )
    program = """if True:
        import os, sys, modfs
        modfs.load_plugin(sys.argv[1])
        file = modfs.open(sys.argv[2], "wb")
        file.write(bytes(300_000))
        if not os.fork():
            sys.exit()
        os.wait()
        print("parent", flush=True)
        file.close()"""
    assert run_python(program, library, f"{scheme}://{old}").split() == ["parent", "cleanup"]
    assert contents(old.parent) == {"a": bytes(300_000)}


@pytest.fixture(scope="module")
def full(rig):
    """The slot that FULL names finds the disk full."""
    library, scheme = rig.build(
        """writer->append = append, writer->sync = sync_, writer->close = close_;
        fs->rename_file = rename_, fs->copy_file = copy""",
        """#define FULL(slot) \\
          if (!strcmp(getenv("FULL"), slot)) TF_SetStatusFromIOError(status, ENOSPC, slot)
        void append(const TF_WritableFile* file, const char* data, size_t n, TF_Status* status) {
          real_writer.append(file, data, n, status);
          FULL("append");
        }
        void sync_(const TF_WritableFile* file, TF_Status* status) { FULL("sync"); }
        void close_(const TF_WritableFile* file, TF_Status* status) { FULL("close"); }
        void rename_(const TF_Filesystem* fs, const char* from, const char* to, TF_Status* status) {
          FULL("rename"); else real.rename_file(fs, from, to, status);
        }
        void copy(const TF_Filesystem* fs, const char* from, const char* to, TF_Status* status) {
          fclose(fopen(to, "w"));
          FULL("copy");
        }""",
        extension=False,
    )
    modfs.load_plugin(library)
    modfs.configure(f"{scheme}://", capabilities=WITHOUT_EXTENSION)
    return scheme


@pytest.mark.parametrize("slot", ["append", "sync", "close", "rename"])
def test_a_failure_at_any_step_keeps_the_old_file(full, old, monkeypatch, slot):
    monkeypatch.setenv("FULL", slot)
    with pytest.raises(ResourceExhausted, match=slot):
        modfs.write_bytes(f"{full}://{old}", LARGE, durable=True)
    assert contents(old.parent) == {"a": b"old"}


@pytest.mark.parametrize(("slot", "cause"), [("copy", "no space"), ("", "shrank")])
def test_a_copy_that_stops_halfway_keeps_the_old_file(full, old, monkeypatch, slot, cause):
    (source := old.with_name("b")).write_bytes(b"new")
    monkeypatch.setenv("FULL", slot)
    with pytest.raises(Error, match=cause):
        modfs.copy(f"{full}://{source}", f"{full}://{old}")
    assert contents(old.parent) == {"a": b"old", "b": b"new"}


def test_an_append_publishes_what_was_flushed_and_no_more(full, old, monkeypatch):
    monkeypatch.setenv("FULL", "")
    file = modfs.open(f"{full}://{old}", "ab")
    file.write(b", flushed")
    file.flush()
    file.write(LARGE)
    file.abort()
    assert contents(old.parent) == {"a": b"old, flushed"}


def test_an_append_that_failed_to_flush_does_not_close_as_a_success(full, old, monkeypatch):
    monkeypatch.setenv("FULL", "close")
    file = modfs.open(f"{full}://{old}", "ab")
    file.write(b"more")
    with pytest.raises(ResourceExhausted):
        file.flush()
    monkeypatch.setenv("FULL", "")
    with pytest.raises(ResourceExhausted, match="an earlier write failed"):
        file.close()


@pytest.mark.parametrize("extension", [True, False])
def test_no_move_or_sync_reaches_a_file_through_a_link_or_another_name(rigged, tmp_path, extension):
    root = rigged(extension=extension)
    modfs.write_bytes(tmp_path / "keep/a", b"precious", parents=True)
    modfs.write_bytes(tmp_path / "new/z", b"", parents=True)
    (tmp_path / "tree").mkdir()
    for name, target in {"tree/link": "../keep", "directory": "keep", "file": "keep/a"}.items():
        (tmp_path / name).symlink_to(target)
    for call in [
        lambda: modfs.move(f"{root}/keep/a", tmp_path / "keep/a"),
        lambda: modfs.move(f"{root}/keep", f"{root}/directory"),
        lambda: modfs.move(f"{root}/file", f"{root}/keep/a"),
        lambda: modfs.move(f"{root}/tree", f"{root}/moved"),
        lambda: modfs.sync(f"{root}/new", f"{root}/tree", delete=True),
    ]:
        with suppress(Error):
            call()
        assert (tmp_path / "keep/a").read_bytes() == b"precious"


def test_a_copy_over_a_private_file_stays_private(rigged, tmp_path):
    root = rigged()
    modfs.write_bytes(f"{root}/source", b"new")
    (tmp_path / "private").touch(0o600)
    modfs.copy(f"{root}/source", f"{root}/private")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("durable", [False, True])
def test_a_write_to_a_link_changes_the_file_that_it_leads_to(rigged, tmp_path, durable):
    root = rigged()
    modfs.write_bytes(tmp_path / "far/old", b"old", parents=True)
    links = {"near": "far/hop", "far/hop": "old", "dangling": tmp_path / "far/new", "loop": "loop"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    with pytest.raises(AlreadyExists), modfs.open(f"{root}/dangling", "xb"):
        pass
    with pytest.raises(Error, match="symbolic links"):
        modfs.write_bytes(f"{root}/loop", b"")
    for name in "near", "dangling":
        modfs.write_bytes(f"{root}/{name}", name.encode(), durable=durable)
    assert contents(tmp_path / "far") == {"hop": b"near", "old": b"near", "new": b"dangling"}
    assert all((tmp_path / name).is_symlink() for name in links)


def test_a_save_over_links_leaves_the_checkpoint_that_they_lead_to(rigged, tmp_path):
    root = rigged()
    checkpoint.save(tmp_path / "base", {"step": 1})
    shutil.copytree(tmp_path / "base", tmp_path / "work", copy_function=os.symlink)
    checkpoint.save(f"{root}/work", {"step": 2})
    assert [checkpoint.load(tmp_path / name)["step"] for name in ("base", "work")] == [1, 2]
