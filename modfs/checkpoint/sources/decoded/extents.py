"""Ranges of files, read in blocks or scanned as a header."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from modfs.checkpoint.format import diagnosis
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE
from modfs.checkpoint.sources.shard_files import ShardFiles, explain_size, read_range
from modfs.errors import DataLoss, Error
from modfs.files.location import Location
from modfs.files.tuning import is_remote

_T = TypeVar("_T")

RUN_SIZE = 1 << 20
"""The most that is decoded at once."""
_REMOTE_BLOCK = 4 << 20
_FIRST_GLANCE = 512


class Extent(NamedTuple):
    """A range of a file."""

    name: str
    start: int
    size: int

    def within(self, start: int, stop: int) -> Extent:
        """Return what lies in `start:stop`, counted from this range's first byte."""
        start = max(start, 0)
        return Extent(self.name, self.start + start, max(0, min(stop, self.size) - start))


class ExtentFiles(ShardFiles):
    """The open files of one checkpoint, with the size of each that has been looked at."""

    def __init__(self, directory: Location) -> None:
        super().__init__(directory)
        self.sizes: dict[str, int] = {}
        self._block = _REMOTE_BLOCK if is_remote(directory) else RUN_SIZE

    def whole(self, name: str) -> Extent:
        if name not in self.sizes:
            with self.open(name) as file:
                self.sizes[name] = file.stat.size
        return Extent(name, 0, self.sizes[name])

    def require(self, extent: Extent) -> None:
        """Check that a file is long enough to hold a range."""
        if extent.start + extent.size > self.whole(extent.name).size:
            with self.open(extent.name) as file:
                raise self.damage(extent.name, explain_size(file, extent.start + extent.size))

    def read(self, extent: Extent) -> bytes:
        with self.open(extent.name) as file:
            data = read_range(file, extent.start, extent.size)
            if len(data) < extent.size:
                raise self.damage(extent.name, explain_size(file, extent.start + extent.size))
        return data

    def blocks(self, extent: Extent) -> Iterator[bytes]:
        for at in range(0, extent.size, self._block):
            yield self.read(extent.within(at, at + self._block))

    def read_index(self, name: str) -> bytes:
        """Read all of a file that describes others."""
        extent = self.whole(name)
        self.check_limit(name, extent.size, MAX_HEADER_SIZE, "bytes")
        return self.read(extent)

    def check_limit(self, name: str, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.damage(name, f"it has {count} {what}, over the limit of {limit}")

    @contextmanager
    def parsing(self, name: str, format: str) -> Iterator[None]:
        """Report a file that is not shaped as its format says as `DataLoss`."""
        try:
            yield
        except Error as error:
            error.uri = error.uri or self.directory.child(name).uri
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            self.refuse_if_known(name)
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise self.damage(name, f"the file is damaged, or not {format}: {cause:.200}") from None

    def refuse_if_known(self, name: str) -> None:
        """Refuse a file that is plainly something else, such as a Git LFS pointer."""
        head = self.read(self.whole(name).within(0, diagnosis.PREFIX_SIZE))
        if what := diagnosis.identify(head):
            raise self.damage(name, f"the file is {what}")


def read_twice(read: Callable[[], _T]) -> _T:
    """Read, and again if that seems damaged, since one bad transfer proves nothing."""
    try:
        return read()
    except DataLoss:
        return read()


class Scanner:
    """Reads a header forwards. It looks further ahead the longer it goes without a jump."""

    def __init__(self, files: ExtentFiles, name: str) -> None:
        self.position = 0
        self._files = files
        self._file = files.whole(name)
        self._ahead = b""
        self._ahead_at = 0
        self._glance = _FIRST_GLANCE
        self._fetched = 0

    @property
    def left(self) -> int:
        return self._file.size - self.position

    def take(self, size: int) -> bytes:
        at = self.position - self._ahead_at
        if at + size > len(self._ahead):
            self.expect(size)
            self._fetched += size
            self._files.check_limit(
                self._file.name, self._fetched, MAX_HEADER_SIZE, "bytes or more outside its tensors"
            )
            is_jump = at > len(self._ahead)
            self._glance = _FIRST_GLANCE if is_jump else min(2 * self._glance, RUN_SIZE)
            kept = self._ahead[at:]
            stop = self.position + size + self._glance
            self._ahead = kept + self._files.read(
                self._file.within(self.position + len(kept), stop)
            )
            self._ahead_at, at = self.position, 0
        else:
            self._fetched += size
        self.position += size
        return self._ahead[at : at + size]

    def number(self, layout: str) -> Any:
        """Read one number, which `struct` would spell so."""
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def skip(self, size: int) -> Extent:
        self.expect(size)
        self.position += size
        return Extent(self._file.name, self.position - size, size)

    def expect(self, size: int) -> None:
        """Refuse a length or a count for which the rest of the file has no room."""
        if size > self.left:
            raise ValueError(
                f"it is cut short, with {self.left} bytes left where {size} should follow"
            )
