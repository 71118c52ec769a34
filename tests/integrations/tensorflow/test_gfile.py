"""`tf.io.gfile` does on modfs what it does on TensorFlow's own local filesystem."""

import itertools
import os
import time

import pytest
import tensorflow as tf

import modfs
from modfs.integrations.tensorflow import files

gfile = tf.io.gfile
TREE = {"file": b"one\ntwo\nthree", "other": b"x", "full/a": b"a", "full/sub/b": b"", "empty": None}
NAMES = ["file", "full", "full/", "empty", "missing", "missing/x", "file/x"]


def plant(root, tree):
    for name, content in tree.items():
        if content is None:
            modfs.makedirs(f"{root}/{name}")
        else:
            modfs.makedirs(os.path.dirname(f"{root}/{name}"))
            modfs.write_bytes(f"{root}/{name}", content)


def contents(root):
    found = {}
    for directory, subdirectories, names in modfs.walk(root):
        below = directory[len(root) :]
        found |= {f"{below}/{name}/": None for name in subdirectories}
        found |= {f"{below}/{name}": modfs.read_bytes(f"{directory}/{name}") for name in names}
    return found


def result_of(call, *paths):
    try:
        return call(*paths)
    except tf.errors.OpError as error:
        return type(error)


@pytest.fixture
def local(tmp_path):
    (tmp_path / "local").mkdir()
    return str(tmp_path / "local")


@pytest.fixture
def compare(place, local):
    """Return what a call gives and leaves in a fresh tree: through modfs, and on TensorFlow's."""
    numbers = itertools.count()

    def outcome(path, uri, call, names):
        if not modfs.exists(uri):
            plant(uri, TREE)
        return result_of(call, *(f"{path}/{name}" for name in names)), contents(uri)

    def compare(call, *names):
        nonlocal tree
        ours = outcome(f"{place.path}/{tree}", f"{place.uri}/{tree}", call, names)
        theirs = outcome(f"{local}/{tree}", f"{local}/{tree}", call, names)
        if not ours[1] == theirs[1] == untouched:
            tree = next(numbers)
        return ours, theirs

    tree = next(numbers)
    plant(f"{local}/untouched", TREE)
    untouched = contents(f"{local}/untouched")
    return compare


def stat(path):
    found = gfile.stat(path)
    is_recent = abs(found.mtime_nsec / 1e9 - time.time()) < 600
    return found.is_directory or (found.length, is_recent)


def walk(path):
    return sorted((top[len(path) :], sorted(a), sorted(b)) for top, a, b in gfile.walk(path))


def read(path):
    with gfile.GFile(path, "rb") as file:
        steps = [file.read(2), file.readline(), file.tell(), file.size(), list(file), file.read(1)]
        file.seek(-3, os.SEEK_END)
        return [*steps, file.read(100), file.read(0), file.seek(1), file.read()]


def write(path, mode="w"):
    with gfile.GFile(path, mode) as file:
        file.write("ne")
        file.write("")
        file.flush()
        file.write("w")
        return file.tell()


def append(path):
    return write(path, "a")


def write_nothing(path):
    gfile.GFile(path, "w").close()


def write_and_drop(path):
    gfile.GFile(path, "w").write("dropped")


def listdir(path):
    return sorted(gfile.listdir(path))


LOOKS = [gfile.exists, gfile.isdir, stat, listdir, walk, read, gfile.remove, gfile.rmtree]
MAKES = [write, append, write_nothing, write_and_drop, gfile.mkdir, gfile.makedirs]


def needs_real_directories(theirs, name):
    """A flat store makes any parent, and lets a file and a directory have one name."""
    return isinstance(theirs[0], type) and name != "file"


@pytest.mark.parametrize("call", LOOKS, ids=lambda call: call.__name__)
def test_looking_and_deleting_agree_with_the_local_filesystem(place, compare, call):
    for name in NAMES:
        ours, theirs = compare(call, name)
        if place.is_flat and name == "file/x" and theirs[0] is tf.errors.FailedPreconditionError:
            theirs = tf.errors.NotFoundError, theirs[1]
        assert ours == theirs, name


@pytest.mark.parametrize("call", MAKES, ids=lambda call: call.__name__)
def test_making_agrees_with_the_local_filesystem(place, compare, call):
    for name in NAMES:
        ours, theirs = compare(call, name)
        if call is append and modfs.Capability.APPEND not in modfs.capabilities(place.uri):
            assert ours[0] is tf.errors.UnimplementedError
        elif place.is_flat and needs_real_directories(theirs, name):
            assert not isinstance(ours[0], type), name
        else:
            assert ours == theirs, name


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("call", [gfile.copy, gfile.rename], ids=["copy", "rename"])
def test_copying_and_renaming_agree_with_the_local_filesystem(place, compare, call, overwrite):
    pairs = [("file", "new"), ("file", "other"), ("missing", "new"), ("missing", "other")]
    if call is gfile.rename:  # TensorFlow's own copy empties the target before it finds these out.
        pairs += [("file", "file"), ("full", "full/"), ("full", "full/sub/in"), ("full", "file")]
        pairs += [("full", "new"), ("full", "empty"), ("empty", "new"), ("empty", "full")]
    if not place.is_flat:
        pairs += [("file", "empty"), ("file", "missing/x"), ("file", "other/x"), ("file/x", "new")]
    for pair in pairs:
        ours, theirs = compare(lambda source, target: call(source, target, overwrite), *pair)
        assert ours == theirs, pair


def test_copying_a_directory_or_a_file_onto_itself_destroys_nothing(place):
    plant(place.uri, TREE)
    before = contents(place.uri)
    gfile.copy(f"{place.path}/file", f"{place.path}/file", overwrite=True)
    with pytest.raises(tf.errors.FailedPreconditionError):
        gfile.copy(f"{place.path}/full", f"{place.path}/file", overwrite=True)
    assert contents(place.uri) == before


def test_files_are_copied_to_and_from_other_filesystems(place, local):
    data = os.urandom(300_000)
    modfs.write_bytes(f"{local}/a", data)
    gfile.copy(f"{local}/a", f"{place.path}/b")
    gfile.copy(f"{place.path}/b", f"{local}/c")
    assert modfs.read_bytes(f"{place.uri}/b") == modfs.read_bytes(f"{local}/c") == data


def test_a_file_is_renamed_into_another_bucket(memory):
    modfs.write_bytes("memory://elsewhere/a", b"data")
    gfile.rename("memory://elsewhere/a", f"{memory.path}/b")
    assert contents(memory.uri) == {"/b": b"data"}
    assert not modfs.exists("memory://elsewhere/a")


GLOBBED = "a ab abc b1 b2 .hidden A x*y x?y x[y x]y ^ ! - é d/a d/ab d/e/a dd/a d[1]/a"
PATTERNS = r"""
    * ** ? ?? a* *b* .* a d d/ missing missing/* a/* */a */* */*/* **/a d/**/a d*/a* */ d/*/ */e
    [ab] [!a] [^a] [a-b]? b[0-9] b[[:digit:]] [[:upper:]] []] x[]]y x[[]y [!]] [a-] [\!] [ a[ x[y
    x\*y x\?y x\[y \a \d/a d\[1\]/* d[1]/* d[[]1]/a x?y d?a d[/]a é* {a,b1} d/./a d/./* */./a *//a
    a/ a// d/a/ a/. missing/ [a]/
"""


def test_patterns_match_what_they_match_on_the_local_filesystem(place, local):
    for root in place.uri, local:
        plant(root, dict.fromkeys([*GLOBBED.split(), "x\\y"], b""))

    def matches(root):
        found = {pattern: gfile.glob(f"{root}/{pattern}") for pattern in PATTERNS.split()}
        return {key: sorted(path.replace(root, "@") for path in found[key]) for key in found}

    assert matches(place.path) == matches(local)


def test_patterns_work_at_the_top_of_a_bucket(memory):
    top = memory.path.removesuffix("/root")
    assert gfile.glob(f"{top}/r*") == [memory.path]
    assert gfile.glob(top) == [top]


@pytest.mark.parametrize("name", ["a b", "a%20b", "a?b#c", "a+b:c", "日本語", "gs:"])
def test_a_name_is_kept_as_it_is(place, name):
    write(f"{place.path}/{name}")
    assert modfs.listdir(place.uri) == gfile.listdir(place.path) == [name]


def test_a_name_that_is_not_utf_8_is_kept_on_a_disk(disk, file_root):
    path = disk.path.encode() + b"/\xff"
    with pytest.raises(tf.errors.NotFoundError, match="udcff"):
        gfile.remove(path)
    write(path)
    assert os.listdir(file_root.encode()) == [b"\xff"]


def test_a_size_never_comes_from_the_stat_cache(gs, run_python):
    modfs.configure("gs://", stat_cache_max_age=3600)
    modfs.write_bytes(f"{gs.uri}/a", b"short")
    assert modfs.stat(f"{gs.uri}/a").size == 5
    run_python("import modfs, sys; modfs.write_bytes(sys.argv[1], b'much longer')", f"{gs.uri}/a")
    assert modfs.stat(f"{gs.uri}/a").size == 5
    assert gfile.stat(f"{gs.path}/a").length == 11


@pytest.mark.parametrize("size", [2999, 3000, 3001])
def test_what_goes_through_a_copy_arrives_whole(memory, monkeypatch, size):
    monkeypatch.setattr(files, "_LARGEST_LENT", 10)
    monkeypatch.setattr(files, "_COPY_SIZE", 1000)
    data = os.urandom(size)
    with gfile.GFile(f"{memory.path}/a", "wb") as file:
        file.write(data)
    assert gfile.GFile(f"{memory.path}/a", "rb").read() == data
    assert tf.io.read_file(f"{memory.path}/a") == data
