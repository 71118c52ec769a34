"""Making files and trees, and comparing them so that a failure is readable."""

from __future__ import annotations

import hashlib
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import modfs
from modfs import Capability

KIB = 1024
MIB = 1024 * KIB
UNBUFFERED = 128 * KIB
"""A write of this size reaches the plugin at once."""

OLD, NEW = b"the old content", b"new"


def noise(size: int, seed: int = 0) -> bytes:
    """Return bytes without a period, so that a misplaced piece shows."""
    return random.Random(seed).randbytes(size)


def assert_same(seen: bytes, expected: bytes, what: str = "the file") -> None:
    """Compare contents of any size, and say where they part."""
    __tracebackhide__ = True
    if seen != expected:
        common = min(len(seen), len(expected))
        at = next((at for at in range(common) if seen[at] != expected[at]), common)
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
