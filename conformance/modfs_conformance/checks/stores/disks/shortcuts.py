"""Clones and direct reads, on mounts that offer more of them than this machine's, or less."""

from __future__ import annotations

import errno
import itertools
import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import pytest

import modfs
from modfs import Capability
from modfs.errors import ResourceExhausted, Unimplemented
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import MIB, assert_same, clone, evict, noise, plant
from modfs_conformance.checks.stores.disks._disk import fail, failing, imitating
from modfs_conformance.declare import needs, probed

pytestmark = probed("local_path")

_FICLONE = 0x40049409
_CLONED = {"source": b"source", "clone": b"source"}


def _contents(disk: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in disk.iterdir()}


@needs(Capability.CLONE)
def test_clone_is_whole_on_a_mount_with_reflinks(root: str, disk: Path) -> None:
    """Where the kernel can share blocks between files, a clone is whole and leaves no litter."""

    def reflink(real: Callable[..., Any], descriptor: int, request: int, *args: Any) -> Any:
        if request != _FICLONE:
            return real(descriptor, request, *args)
        os.write(descriptor, os.pread(args[0], MIB, 0))
        return 0

    plant(root, "source", "clone")
    with imitating("fcntl.ioctl", reflink):
        clone(f"{root}/source", f"{root}/clone")
    assert _contents(disk) == _CLONED


@needs(Capability.CLONE)
@pytest.mark.parametrize("code", ["EPERM", "EXDEV", "ENOSPC"])
def test_clone_that_the_mount_refuses_changes_nothing(root: str, disk: Path, code: str) -> None:
    """A clone that cannot be linked is made otherwise, or its error says why it was not."""
    expected = plant(root, "source", "clone")
    refusal = ResourceExhausted if code == "ENOSPC" else Unimplemented
    with failing(["os.link", "fcntl.ioctl"], getattr(errno, code)), suppress(refusal):
        clone(f"{root}/source", f"{root}/clone")
        expected = _CLONED
    assert _contents(disk) == expected


@pytest.mark.parametrize("at", [1, 2])
def test_direct_reader_that_cannot_be_opened_is_none(root: str, disk: Path, at: int) -> None:
    """If the mount refuses direct reads, `open_direct` gives None or a reader, and no leak."""
    modfs.write_bytes(f"{root}/file", data := noise(MIB))
    evict(disk / "file")
    opens = itertools.count(1)

    def refuse(real: Callable[..., int], *args: Any, **more: Any) -> int:
        return fail(errno.EINVAL) if next(opens) == at else real(*args, **more)

    with closing(locate(f"{root}/file").open_read()) as file, imitating("os.open", refuse):
        direct = file.open_direct(0, MIB)
    if direct is not None:
        with closing(direct):
            direct.read_into(0, memoryview(buffer := bytearray(MIB)))
            assert_same(bytes(buffer), data)
    assert str((disk / "file").resolve()) not in _held_files()


def _held_files() -> str:
    """Return text with the name of each file that is open or mapped, where /proc tells them."""
    names = [os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")]
    return "\n".join([*names, *(maps.read_text() for maps in Path("/proc/self").glob("maps"))])
