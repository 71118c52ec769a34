"""Writing a file, which only a successful close publishes."""

from __future__ import annotations

import array
import gc
import gzip
import io
import zipfile
from contextlib import suppress

import pytest

import modfs
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import (
    KIB,
    MIB,
    NEW,
    OLD,
    UNBUFFERED,
    assert_same,
    files_below,
    noise,
)

# The copy buffer, the unit of a resumable upload, and common sizes of an upload's parts.
_EDGES = {"128KiB": 128 * KIB, "256KiB": 256 * KIB, "5MiB": 5 * MIB, "8MiB": 8 * MIB}
_SIZES = {"0": 0, "1": 1} | {
    f"{name}{step:+}": edge + step for name, edge in _EDGES.items() for step in (-1, 0, 1)
}

safety = pytest.mark.modfs_safety
new_or_replaced = pytest.mark.parametrize("before", [{}, {"file": OLD}], ids=["new", "replaced"])


class _Interruption(Exception):
    pass


def _prepare(root: str, before: dict[str, bytes]) -> str:
    for name, data in before.items():
        modfs.write_bytes(f"{root}/{name}", data)
    return f"{root}/file"


def _assert_untouched(root: str, before: dict[str, bytes]) -> None:
    assert modfs.listdir(root) == sorted(before), "an unfinished write changed the listing"
    assert modfs.exists(f"{root}/file") == bool(before), "an unfinished write made the file"
    for name, data in before.items():
        assert_same(modfs.read_bytes(f"{root}/{name}"), data, "the old content")


@safety
@pytest.mark.parametrize("size", _SIZES.values(), ids=_SIZES)
def test_every_byte_arrives(root: str, size: int) -> None:
    """A file of any size holds exactly what was written in one call."""
    uri, data = f"{root}/file", noise(size)
    modfs.write_bytes(uri, data)
    assert modfs.stat(uri).size == size
    assert_same(modfs.read_bytes(uri), data)


@safety
@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([], id="none"),
        pytest.param([0, 1, UNBUFFERED, 0, 7, 2 * UNBUFFERED + 1, 3], id="uneven"),
        pytest.param([MIB] * 8, id="ending-on-a-chunk"),
        pytest.param([3 * MIB + 1] * 6, id="straddling-chunks"),
    ],
)
def test_pieces_arrive_in_order_and_tell_counts_them(root: str, pieces: list[int]) -> None:
    """A file written in pieces is those pieces in order, and `tell` is the bytes written so far."""
    uri, data, position = f"{root}/file", noise(sum(pieces)), 0
    modfs.write_bytes(uri, OLD)
    with modfs.open(uri, "wb") as file:
        assert file.tell() == 0
        for size in pieces:
            assert file.write(data[position : position + size]) == size
            position += size
            assert file.tell() == position
    assert_same(modfs.read_bytes(uri), data)


@safety
@pytest.mark.parametrize("size", [0, 3, UNBUFFERED + 1])
def test_replacing_leaves_no_old_tail(root: str, size: int) -> None:
    """A short file written over a long one keeps none of the long one."""
    uri = f"{root}/file"
    modfs.write_bytes(uri, noise(3 * UNBUFFERED, seed=1))
    modfs.write_bytes(uri, noise(size))
    assert_same(modfs.read_bytes(uri), noise(size))
    assert modfs.stat(uri).size == size


@safety
def test_callers_buffer_is_not_kept(root: str) -> None:
    """A writer takes the bytes during the call, so the caller may reuse its buffer at once."""
    uri, buffer = f"{root}/file", bytearray(UNBUFFERED)
    with modfs.open(uri, "wb") as file:
        for seed in range(3):
            buffer[:] = noise(UNBUFFERED, seed)
            file.write(buffer)
        buffer[:] = bytes(UNBUFFERED)
    assert_same(modfs.read_bytes(uri), b"".join(noise(UNBUFFERED, seed) for seed in range(3)))

    modfs.write_bytes(uri, buffer)
    buffer[:] = noise(UNBUFFERED)
    assert_same(modfs.read_bytes(uri), bytes(UNBUFFERED))


@safety
@pytest.mark.parametrize("hint", [0, UNBUFFERED - 1, 2 * UNBUFFERED], ids=["0", "low", "high"])
def test_size_hint_may_be_wrong(root: str, hint: int) -> None:
    """A file holds what was written, whatever `size_hint` had announced."""
    uri, data = f"{root}/file", noise(UNBUFFERED)
    with locate(uri).open_write(size_hint=hint) as file:
        file.write(memoryview(data))
    assert_same(modfs.read_bytes(uri), data)


def test_any_buffer_is_written_as_its_bytes(root: str) -> None:
    """Typed and strided buffers are written as the bytes that they show."""
    for view in (memoryview(array.array("d", range(20_000))), memoryview(noise(100))[::3]):
        modfs.write_bytes(f"{root}/file", view)
        assert_same(modfs.read_bytes(f"{root}/file"), view.tobytes())


def test_text_is_utf8_unless_told_otherwise(root: str) -> None:
    """Text is stored as UTF-8 or in the encoding that was named, with its line ends as given."""
    uri, text = f"{root}/file", "é\r\n字\n\x1a\0"
    for encoding in (None, "utf-16"):
        with modfs.open(uri, "w", encoding=encoding, newline="") as file:
            file.write(text)
        assert modfs.read_bytes(uri) == text.encode(encoding or "utf-8")


@safety
@new_or_replaced
@pytest.mark.parametrize("call", ["flush", "sync"])
def test_nothing_is_published_before_close(root: str, before: dict[str, bytes], call: str) -> None:
    """In mode w, `flush` and `sync` publish nothing and lose nothing; staging is never listed."""
    uri, data = _prepare(root, before), noise(UNBUFFERED + 5)
    with modfs.open(uri, "wb") as file:
        file.write(data)
        getattr(file, call)()
        _assert_untouched(root, before)
        assert file.tell() == len(data)
        file.write(NEW)
    assert_same(modfs.read_bytes(uri), data + NEW)
    assert modfs.listdir(root) == ["file"]


@safety
@new_or_replaced
@pytest.mark.parametrize("size", [0, UNBUFFERED, 9 * MIB], ids=["0", "128KiB", "9MiB"])
def test_abort_publishes_nothing(root: str, before: dict[str, bytes], size: int) -> None:
    """An abort leaves the old content and no litter, however much was written."""
    file = modfs.open(_prepare(root, before), "wb")
    file.write(bytes(size))
    file.abort()
    file.close()
    _assert_untouched(root, before)


@safety
@new_or_replaced
@pytest.mark.parametrize("mode", ["wb", "w"])
def test_exception_publishes_nothing(root: str, before: dict[str, bytes], mode: str) -> None:
    """An exception in a writer's `with` block leaves the old content and no litter."""
    with suppress(_Interruption), modfs.open(_prepare(root, before), mode) as file:
        file.write(bytes(UNBUFFERED) if mode == "wb" else "x" * UNBUFFERED)
        raise _Interruption
    _assert_untouched(root, before)


@new_or_replaced
@pytest.mark.parametrize("mode", ["wb", "w"])
def test_dropped_writer_warns_and_publishes_nothing(
    root: str, before: dict[str, bytes], mode: str
) -> None:
    """A writer that is dropped unclosed warns, and leaves the old content and no litter."""
    held = [modfs.open(_prepare(root, before), mode)]
    held[0].write(bytes(UNBUFFERED) if mode == "wb" else "x" * UNBUFFERED)

    def drop() -> None:
        held.clear()
        gc.collect()

    with pytest.warns(RuntimeWarning, match="never closed"):
        drop()
    _assert_untouched(root, before)


def test_finished_writers_leave_nothing_to_sweep(root: str) -> None:
    """Neither a commit nor an abort leaves staging behind, not even hidden from listings."""
    modfs.write_bytes(f"{root}/file", noise(UNBUFFERED))
    file = modfs.open(f"{root}/file", "wb")
    file.write(noise(UNBUFFERED))
    file.abort()
    assert locate(root).sweep(0, dry_run=True) == []


def test_wrapper_that_closes_on_an_error_publishes_nothing(root: str) -> None:
    """Inside the `with` block a wrapper's `close` only ends the writing; the block decides."""
    uri = _prepare(root, {"file": OLD})
    with suppress(_Interruption), modfs.open(uri, "wb") as file, io.TextIOWrapper(file) as text:
        text.write("x" * UNBUFFERED)
        raise _Interruption
    _assert_untouched(root, {"file": OLD})

    with modfs.open(uri, "wb") as file:
        file.write(NEW)
        file.close()
        _assert_untouched(root, {"file": OLD})
    assert modfs.read_bytes(uri) == NEW


def test_standard_wrappers_round_trip(root: str) -> None:
    """What `gzip` and `zipfile` write through a file object, they read back through one."""
    uri, data = f"{root}/file", noise(UNBUFFERED + 1)
    with modfs.open(uri, "wb") as file, gzip.GzipFile(fileobj=file, mode="wb") as packed:
        packed.write(data)
    assert_same(gzip.decompress(modfs.read_bytes(uri)), data)
    with modfs.open(uri, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("member", data)
    with modfs.open(uri, "rb") as reader, zipfile.ZipFile(reader) as archive:
        assert_same(archive.read("member"), data)


def test_close_after_a_failed_write_publishes_nothing(root: str) -> None:
    """Once a write has failed, `close` raises and the old content stays."""
    file = modfs.open(_prepare(root, {"file": OLD}), "w", encoding="ascii")
    file.write("x" * UNBUFFERED)
    with pytest.raises(UnicodeError):
        file.write("é")
    with pytest.raises(modfs.Error):
        file.close()
    _assert_untouched(root, {"file": OLD})


def test_closed_writer_refuses_all_but_close(root: str) -> None:
    """`close` commits, a second one does nothing, and any other call is then a ValueError."""
    uri = f"{root}/file"
    file = modfs.open(uri, "wb")
    file.write(OLD)
    file.close()
    assert modfs.read_bytes(uri) == OLD
    modfs.write_bytes(uri, NEW)
    file.close()
    for call in (lambda: file.write(b"x"), file.tell, file.flush, file.sync, file.abort):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert modfs.read_bytes(uri) == NEW


@safety
def test_overlapping_writers_do_not_mix(root: str) -> None:
    """Writers that are open at once keep their bytes apart, and the last to commit wins."""
    names = ["file", "file", "file", "other"]
    files = [modfs.open(f"{root}/{name}", "wb") for name in names]
    for seed, file in enumerate(files):
        file.write(noise(UNBUFFERED + seed, seed))
    files[1].close()
    files[2].abort()
    assert_same(modfs.read_bytes(f"{root}/file"), noise(UNBUFFERED + 1, 1))
    files[0].close()
    files[3].close()
    assert_same(modfs.read_bytes(f"{root}/file"), noise(UNBUFFERED, 0))
    assert_same(modfs.read_bytes(f"{root}/other"), noise(UNBUFFERED + 3, 3))


@safety
def test_durable_write_makes_its_parents(root: str) -> None:
    """A durable write into new directories works as any other does."""
    modfs.write_bytes(f"{root}/a/b/file", OLD, parents=True, durable=True)
    modfs.write_bytes(f"{root}/a/b/file", NEW, parents=True, durable=True)
    assert files_below(root) == {"a/b/file": NEW}


def test_version_changes_with_the_content(root: str) -> None:
    """A version, where one is given, changes with the content even at one size, and only then."""
    uri, previous = f"{root}/file", None
    for data in (b"one", b"two", b"six", b"ten"):
        modfs.write_bytes(uri, data)
        version = modfs.stat(uri).version
        assert version is None or version != previous, "the content changed; the version did not"
        modfs.read_bytes(uri)
        modfs.flush_caches()
        assert modfs.stat(uri).version == version, "the version changed; the content did not"
        previous = version
