import gc
import gzip
import io
import json
import zipfile

import numpy as np
import pytest

import modfs
from modfs.errors import FailedPrecondition, InvalidArgument, OutOfRange


@pytest.fixture
def uri(root):
    modfs.write_bytes(f"{root}/f", b"old")
    return f"{root}/f"


def test_standard_libraries_take_the_file_objects(uri):
    with modfs.open(uri, "w") as file:
        json.dump({"é": 1}, file, ensure_ascii=False)
    assert modfs.read_bytes(uri) == '{"é": 1}'.encode()
    with modfs.open(uri, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", "text")
    with modfs.open(uri, "rb") as file, zipfile.ZipFile(file) as archive:
        assert archive.read("a") == b"text"
    with modfs.open(uri, "wb") as file:
        np.save(file, np.arange(100_000))
    with modfs.open(uri, "rb") as file:
        assert np.load(file).sum() == 4_999_950_000


@pytest.mark.parametrize("wrap", [io.TextIOWrapper, lambda file: gzip.open(file, "wt")])  # noqa: SIM115
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_wrapper_that_closes_on_an_error_publishes_nothing(uri, wrap, mode):
    def write():
        with modfs.open(uri, mode) as file, wrap(file) as text:
            text.write("new")
            raise KeyError

    with pytest.raises(KeyError):
        write()
    # A wrapper flushes as it closes, and a flushed append is there for good.
    assert modfs.read_bytes(uri).startswith(b"old")
    assert mode == "ab" or modfs.read_bytes(uri) == b"old"


def test_close_inside_the_block_leaves_the_commit_to_the_block(uri):
    with modfs.open(uri, "w") as file:
        file.write("new")
        file.close()
        assert file.closed
        assert modfs.read_bytes(uri) == b"old"
    assert modfs.read_bytes(uri) == b"new"


@pytest.mark.parametrize(
    "opener",
    [
        lambda uri: modfs.open(uri, "w"),
        lambda uri: modfs.open(uri, "a"),
        lambda uri: io.TextIOWrapper(modfs.open(uri, "wb")),
    ],
)
def test_dropped_writer_warns_and_publishes_nothing(uri, opener):
    def drop():
        try:
            opener(uri).write("new")
        finally:
            gc.collect()

    with pytest.warns(RuntimeWarning, match="never closed"):
        drop()
    assert modfs.read_bytes(uri) == b"old"


def test_close_after_a_failed_write_raises_and_publishes_nothing(uri):
    file = modfs.open(uri, "w", encoding="ascii")
    file.write("new")
    with pytest.raises(UnicodeEncodeError):
        file.write("é")
    with pytest.raises(FailedPrecondition, match="earlier write failed"):
        file.close()
    file.close()
    assert modfs.read_bytes(uri) == b"old"


@pytest.mark.parametrize("mode", ["w", "wb"])
@pytest.mark.parametrize("call", ["tell", "flush", "sync", "abort", "__enter__"])
def test_closed_writer_refuses_calls(memory_root, mode, call):
    file = modfs.open(f"{memory_root}/f", mode)
    file.close()
    with pytest.raises(ValueError, match="closed"):
        getattr(file, call)()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_byte_order_mark_is_written_once(root, encoding):
    for mode in "wa":
        with modfs.open(f"{root}/f", mode, encoding=encoding) as file:
            file.write("é")
    assert modfs.read_bytes(f"{root}/f") == "éé".encode(encoding)


def test_append_publishes_at_flush_and_counts_the_old_size(uri):
    file = modfs.open(uri, "a")
    file.write("12")
    assert (file.tell(), modfs.read_bytes(uri)) == (5, b"old")
    file.sync()
    file.write("lost" * 3_000_000)
    file.abort()
    assert modfs.read_bytes(uri) == b"old12"


def test_large_append_keeps_its_order(uri):
    parts = [b"a" * 1000, b"b" * (9 << 20), b"c" * 200_000, b"d"]
    with modfs.open(uri, "ab", durable=True) as file:
        file.writelines(parts)
    assert modfs.read_bytes(uri) == b"".join([b"old", *parts])


def test_reader_seeks_as_a_builtin_file_does(uri):
    with modfs.open(uri, "rb") as file:
        assert (file.seek(-2, io.SEEK_END), file.read()) == (1, b"ld")
        assert (file.seek(10), file.read(), file.read(1)) == (10, b"", b"")
        assert not zipfile.is_zipfile(file)


def test_read_past_the_end_gives_what_was_there(uri):
    assert modfs.read_bytes(uri, 9) == modfs.read_bytes(uri, 1, 0) == b""
    with pytest.raises(OutOfRange) as raised:
        modfs.read_bytes(uri, 1, 1 << 50)
    assert raised.value.data == b"ld"


@pytest.mark.parametrize("array", [np.arange(6).reshape(2, 3).T, np.zeros((0, 3)), np.float32(1)])
def test_any_buffer_is_written_in_row_major_order(uri, array):
    modfs.write_bytes(uri, array)
    assert modfs.read_bytes(uri) == array.tobytes()


@pytest.mark.parametrize(
    "call",
    [
        lambda uri: modfs.open(uri, "w+"),
        lambda uri: modfs.open(uri, "wb", encoding="utf-8"),
        lambda uri: modfs.open(uri, "w", encoding="no-such"),
        lambda uri: modfs.open(uri, "w", newline="x"),
        lambda uri: modfs.write_bytes(uri, "text"),
        lambda uri: modfs.read_bytes(uri, -1),
        lambda uri: modfs.read_bytes(uri, 0, 1.5),
    ],
)
def test_bad_argument_is_refused_and_loses_nothing(uri, call):
    with pytest.raises(InvalidArgument):
        call(uri)
    assert modfs.read_bytes(uri) == b"old"


def test_forked_child_reads_on_and_leaves_writers_to_its_parent(root, run_python):
    program = """
import os, sys, modfs
root = sys.argv[1]
modfs.write_bytes(f"{root}/r", b"read", parents=True)
with modfs.open(f"{root}/r", "rb") as reader, modfs.open(f"{root}/w", "w") as writer:
    writer.write("parent")
    if not (pid := os.fork()):
        try:
            writer.write("child")
        except modfs.errors.FailedPrecondition:
            print(reader.read())
        sys.exit()
    print(os.waitpid(pid, 0)[1], modfs.exists(f"{root}/w"), reader.read())
print(modfs.read_bytes(f"{root}/w"))
"""
    assert run_python(program, root) == "b'read'\n0 False b'read'\nb'parent'\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda file: file.readable(),
        lambda file: file.seekable(),
        lambda file: file.seek(0),
        lambda file: file.readinto(bytearray(1)),
    ],
)
def test_closed_reader_refuses_calls(memory_root, call):
    modfs.write_bytes(f"{memory_root}/f", b"old")
    with modfs.open(f"{memory_root}/f", "rb") as file:
        assert not file.closed
    for layer in file, file.raw:
        assert layer.closed
        with pytest.raises(ValueError, match="closed"):
            call(layer)
