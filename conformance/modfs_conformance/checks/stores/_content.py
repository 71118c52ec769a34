"""Making files and trees, and comparing them so that a failure is readable."""

from __future__ import annotations

import functools
import gc
import hashlib
import os
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import modfs
from modfs import Capability
from modfs import uri as uris
from modfs.files.location import locate

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
UNBUFFERED = 128 * KIB
"""A write of this size reaches the plugin at once."""

BIG = 81 * MIB + 13
"""Past the usual limits on one transfer, and more than ten of the usual parts of an upload."""

OLD, NEW = b"the old content", b"new"


def noise(size: int, seed: int = 0) -> bytes:
    """Return bytes without a period, so that a misplaced piece shows."""
    return random.Random(seed).randbytes(size)


def numbered(offset: int, size: int) -> bytes:
    """Return a range of an endless file in which no aligned run of 8 bytes occurs twice."""
    first, skipped = divmod(offset, 8)
    words = np.arange(first + 1, first + 2 + (skipped + size) // 8, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)  # An odd factor keeps them apart, and fills every byte.
    return words.view(np.uint8)[skipped : skipped + size].tobytes()


@functools.cache
def big() -> bytes:
    """Return the first `BIG` bytes of `numbered`."""
    return numbered(0, BIG)


def assert_same(seen: bytes | bytearray, expected: bytes, what: str = "the file") -> None:
    """Compare contents of any size, and say where they part."""
    __tracebackhide__ = True
    if seen != expected:
        common = min(len(seen), len(expected))
        blocks = range(0, common, MIB)
        start = next((at for at in blocks if seen[at : at + MIB] != expected[at : at + MIB]), 0)
        at = next((at for at in range(start, common) if seen[at] != expected[at]), common)
        raise AssertionError(
            f"{what} differs from offset {at}\n"
            f"expected {len(expected):,} bytes, with {expected[at : at + 24]!r} there\n"
            f"seen     {len(seen):,} bytes, with {seen[at : at + 24]!r} there"
        )


@contextmanager
def refused(kind: type[modfs.Error], uri: str | None = None) -> Iterator[None]:
    """Require exactly this class of error, naming `uri` if that is given."""
    __tracebackhide__ = True
    try:
        yield
    except modfs.Error as error:
        if type(error) is not kind:
            raise AssertionError(f"expected {kind.__name__}, seen {error!r}") from error
        if uri not in (None, error.uri):
            raise AssertionError(f"expected an error naming {uri}, seen {error.uri}") from error
    else:
        raise AssertionError(f"expected {kind.__name__}, seen success")


def is_flat(uri: str) -> bool:
    return Capability.IMPLICIT_DIRECTORIES in modfs.capabilities(uri)


def has(uri: str, capability: Capability) -> bool:
    return capability in modfs.capabilities(uri)


def reconnect(uri: str) -> None:
    """Have the next call make a new instance of the filesystem, with no connection and no cache."""
    scheme, authority, _ = uris.parse(uri)
    modfs.configure(f"{scheme}://{authority}")
    gc.collect()  # The old one closes now, in case it holds a lock that the new one needs.


def append_bytes(uri: str, data: bytes) -> None:
    with modfs.open(uri, "ab") as file:
        file.write(data)


def replace_version(uri: str, data: bytes) -> None:
    with locate(uri).open_write(if_version=locate(uri).stat().version) as file:
        file.write(memoryview(data))


def plant(root: str, *names: str) -> dict[str, bytes]:
    """Make files that hold their own names, and return them. A final slash makes a directory."""
    for name in names:
        if name.endswith("/"):
            modfs.makedirs(f"{root}/{name[:-1]}")
        else:
            modfs.write_bytes(f"{root}/{name}", name.encode(), parents="/" in name)
    return {name: name.encode() for name in names if not name.endswith("/")}


def files_below(root: str) -> dict[str, bytes]:
    """Return the content of every file, by its path from `root`."""
    uris = [f"{directory}/{name}" for directory, _, names in modfs.walk(root) for name in names]
    return {uri.removeprefix(f"{root}/"): modfs.read_bytes(uri) for uri in uris}


def assert_checksum_fits(stat: modfs.FileStat, data: bytes) -> None:
    """Require that a checksum, if there is one in a known algorithm, is that of `data`."""
    if stat.checksum is None:
        return
    algorithm, value = stat.checksum
    if algorithm == "crc32c":
        import google_crc32c

        expected = f"{google_crc32c.value(data):08x}"
    elif algorithm == "crc32":
        expected = f"{zlib.crc32(data):08x}"
    elif algorithm in ("md5", "sha1", "sha256", "sha512"):
        expected = hashlib.new(algorithm, data, usedforsecurity=False).hexdigest()
    else:
        expected = value.lower()
    assert value == expected, f"expected the {algorithm} checksum {expected}, seen {value}"


def clone(source: str, target: str) -> None:
    locate(target).clone_from(locate(source))


def evict(path: Path) -> None:
    """Drop a local file from the page cache, where the system can."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
