"""Other processes: fresh ones, killed ones and forked ones."""

from __future__ import annotations

import gc
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

import modfs
from modfs import Capability
from modfs.errors import Changed, FailedPrecondition
from modfs_conformance.checks.stores._content import noise
from modfs_conformance.checks.stores._racing import MEETING_TIMEOUT, RACERS, meet_at, try_to_create
from modfs_conformance.checks.stores._trees import LONG, digest, files_in, write_files
from modfs_conformance.children import Child, die, elsewhere, fork_and_exit
from modfs_conformance.declare import lacks, needs

OLD, NEW = b"old", b"new and longer"
RACES = 8


def _read_then_change(root: str) -> dict[str, bytes | str]:
    seen = files_in(root)
    write_files(root, {"replaced": NEW, "added": NEW})
    modfs.remove(f"{root}/removed")
    return seen


@needs(Capability.CROSS_PROCESS)
@pytest.mark.modfs_safety
def test_processes_see_each_others_commits(root: str) -> None:
    """What one process committed another lists and reads at once, whatever it had seen before."""
    files = {"replaced": OLD, "removed": OLD}
    write_files(root, files)
    assert files_in(root) == files
    assert modfs.stat(f"{root}/replaced").size == len(OLD)
    assert not modfs.exists(f"{root}/added")

    assert elsewhere(_read_then_change, root) == files

    assert modfs.listdir(root) == ["added", "replaced"]
    assert modfs.stat(f"{root}/added").size == len(NEW)
    with modfs.open(f"{root}/replaced", "rb") as file:
        assert file.read() == NEW
    assert files_in(root) == {"added": NEW, "replaced": NEW}


def _race_to_create(root: str, scratch: Path, racer: int) -> list[bool]:
    modfs.listdir(root)  # Connect before the start.
    meet_at(scratch / "start", racer, timeout=20)
    return [
        try_to_create(
            f"{root}/{race}",
            b"%d" % racer,
            partial(meet_at, scratch / str(race), racer, MEETING_TIMEOUT),
        )
        for race in range(RACES)
    ]


@needs(Capability.EXCLUSIVE_CREATE | Capability.CROSS_PROCESS)
@pytest.mark.modfs_safety
def test_one_racing_process_creates_the_file(root: str, scratch: Path) -> None:
    """Of several processes that create one file, exactly one succeeds, and the file is its own."""
    with ExitStack() as stack:
        rivals = [
            stack.enter_context(Child(_race_to_create, root, scratch, racer))
            for racer in range(1, RACERS)
        ]
        won = [_race_to_create(root, scratch, 0), *(rival.result() for rival in rivals)]
    for race in range(RACES):
        winners = [b"%d" % racer for racer in range(RACERS) if won[racer][race]]
        assert winners == [modfs.read_bytes(f"{root}/{race}")]


def _die_writing(root: str) -> None:
    modfs.write_bytes(f"{root}/committed", NEW, durable=True)
    with modfs.open(f"{root}/old", "wb") as old, modfs.open(f"{root}/new", "wb") as new:
        for file in (old, new):
            file.write(noise(LONG))
            file.sync()
        die()


@needs(Capability.ATOMIC_REPLACE | Capability.CROSS_PROCESS)
@pytest.mark.modfs_safety
def test_killed_writer_publishes_nothing(root: str) -> None:
    """A killed writer leaves what it had committed, and nothing that shows or gets in the way."""
    top = f"{root}/directory"
    write_files(top, {"old": OLD})
    with pytest.raises(ChildProcessError):
        elsewhere(_die_writing, top)
    assert files_in(top) == {"old": OLD, "committed": NEW}
    write_files(top, {"old": NEW, "new": NEW})
    assert files_in(top) == {"old": NEW, "new": NEW, "committed": NEW}
    modfs.rmtree(top)
    assert modfs.listdir(root) == []


def _die_appending(uri: str) -> None:
    with modfs.open(uri, "ab") as file:
        file.write(NEW)
        file.flush()
        die()


@needs(Capability.APPEND | Capability.CROSS_PROCESS)
def test_flushed_log_outlives_its_writer(root: str) -> None:
    """Bytes that an appender flushed are still there after it is killed."""
    modfs.write_bytes(f"{root}/log", OLD)
    with pytest.raises(ChildProcessError):
        elsewhere(_die_appending, f"{root}/log")
    assert files_in(root) == {"log": OLD + NEW}


@needs(Capability.FORK_SAFE)
def test_parent_and_children_read_at_once(root: str) -> None:
    """After a fork, the parent and its children all read the right bytes, and nobody hangs."""
    write_files(root, {str(number): noise(LONG, number) for number in range(3)})
    expected = files_in(root)

    def read(name: str) -> set[bytes | str]:
        return {digest(modfs.read_bytes(f"{root}/{name}")) for _ in range(8)}

    with Child(read, "1", fork=True) as first, Child(read, "2", fork=True) as second:
        seen = {"0": read("0"), "1": first.result(), "2": second.result()}
    assert seen == {name: {content} for name, content in expected.items()}
    assert files_in(root) == expected


@needs(Capability.FORK_SAFE)
def test_forked_child_writes(root: str) -> None:
    """A forked child can write, and with `CROSS_PROCESS` its parent reads the result."""
    modfs.write_bytes(f"{root}/file", OLD)

    def write() -> bytes:
        modfs.write_bytes(f"{root}/file", NEW)
        return modfs.read_bytes(f"{root}/file")

    with Child(write, fork=True) as child:
        assert child.result() == NEW
    if Capability.CROSS_PROCESS in modfs.capabilities(root):
        assert modfs.read_bytes(f"{root}/file") == NEW


@needs(Capability.FORK_SAFE)
def test_inherited_reader_goes_on(root: str) -> None:
    """A child reads on from a file that its parent opened, without moving or closing it there."""
    data = noise(LONG)
    modfs.write_bytes(f"{root}/file", data)
    with modfs.open(f"{root}/file", "rb") as file:
        assert file.read(10) == data[:10]

        def read_rest() -> bytes | str:
            with file:
                return digest(file.read())

        with Child(read_rest, fork=True) as child:
            assert child.result() == digest(data[10:])
        assert read_rest() == digest(data[10:])


@needs(Capability.FORK_SAFE | Capability.PINNED_READ)
def test_inherited_reader_keeps_its_version(root: str) -> None:
    """In a child, a file that the parent opened gives that version or raises `Changed`."""
    modfs.write_bytes(f"{root}/file", b"old")
    with modfs.open(f"{root}/file", "rb") as file:
        modfs.write_bytes(f"{root}/file", b"new")
        with Child(file.read, fork=True) as child, suppress(Changed):
            assert child.result() == b"old"


@lacks(Capability.FORK_SAFE)
def test_forked_child_is_refused(root: str) -> None:
    """Without `FORK_SAFE`, a child's use of the scheme raises, and the parent goes on."""
    modfs.write_bytes(f"{root}/file", OLD)
    with (
        Child(modfs.read_bytes, f"{root}/file", fork=True) as child,
        pytest.raises(FailedPrecondition, match="FORK_SAFE"),
    ):
        child.result()
    assert files_in(root) == {"file": OLD}


@pytest.mark.modfs_safety
@pytest.mark.parametrize("ending", ["close", "abort", "drop"])
def test_child_leaves_its_parents_writer_alone(root: str, ending: str) -> None:
    """A forked child never commits, aborts or adds to a file that its parent is writing."""
    data = noise(2 * LONG)
    modfs.write_bytes(f"{root}/file", OLD)
    files = [modfs.open(f"{root}/file", "wb")]  # In a list, so that the child can let go of it.
    files[0].write(data[:LONG])

    def meddle() -> bool:
        refused = False
        try:
            files[0].write(b"from the child")
        except FailedPrecondition:
            refused = True
        if ending != "drop":
            getattr(files[0], ending)()
        files.clear()
        gc.collect()
        return refused

    with Child(meddle, fork=True) as child:
        assert child.result(), "the child's write was not refused"
    with files[0] as file:
        if Capability.ATOMIC_REPLACE in modfs.capabilities(root):
            assert digest(modfs.read_bytes(f"{root}/file")) == OLD
        file.write(data[LONG:])
    assert files_in(root) == {"file": digest(data)}


_left_open: list[object] = []


def _outlive_a_child_and_exit(root: str) -> None:
    data = noise(2 * LONG)
    modfs.write_bytes(f"{root}/read", data)
    with modfs.open(f"{root}/written", "wb") as writer, modfs.open(f"{root}/read", "rb") as reader:
        writer.write(data[:LONG])
        fork_and_exit()
        writer.write(reader.read()[LONG:])
    _left_open.append(unfinished := modfs.open(f"{root}/unfinished", "wb"))
    unfinished.write(data)


@pytest.mark.modfs_safety
@needs(Capability.CROSS_PROCESS)
def test_ordinary_exit_ends_no_file_wrongly(root: str) -> None:
    """Exit handlers publish no unfinished file, and a forked child's spare its parent's files."""
    with Child(_outlive_a_child_and_exit, root, exits=True) as child:
        child.result()
    assert files_in(root) == dict.fromkeys(["read", "written"], digest(noise(2 * LONG)))
