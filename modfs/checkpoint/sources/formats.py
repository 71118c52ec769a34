"""What a format tells discovery: how to know its files, and how to open them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from modfs.checkpoint.format.diagnosis import PREFIX_SIZE
from modfs.checkpoint.sources.base import Source
from modfs.errors import InvalidArgument, NotFound, PermissionDenied
from modfs.files.location import Location

DENIALS = (PermissionDenied, InvalidArgument)
"""What a web server may say of a name that it lacks, or for which the query was not signed."""


def is_there(file: Location) -> bool:
    """Look for a file that the user did not name, and that may well be missing."""
    try:
        return bool(file.stat_if_any())
    except DENIALS:
        if file.is_web:
            return False
        raise


@dataclass
class Root:
    """The file from which all else is found: an index, or a file of tensors."""

    directory: Location
    name: str
    """Its path from `directory`."""
    data: bytes | None = None
    """All of it, if it is an index."""

    @property
    def file(self) -> Location:
        return self.directory.child(self.name)

    @cached_property
    def head(self) -> bytes:
        """Its first bytes, read once. A link to a missing file has none."""
        if self.data is not None:
            return self.data[:PREFIX_SIZE]
        try:
            return self.file.read_bytes(0, PREFIX_SIZE)
        except NotFound:
            return b""

    def ends_in(self, *suffixes: str) -> bool:
        """Whether the name has one of these lower-case suffixes, in any letter case."""
        return self.name.lower().endswith(suffixes)


class Folder(NamedTuple):
    """A directory, with the sorted names in it, apart from macOS's `._` files."""

    location: Location
    files: Sequence[str]
    directories: Sequence[str]

    @classmethod
    def of(cls, location: Location) -> Folder:
        entries = [entry for entry in location.list_dir() if not entry.name.startswith("._")]
        files = sorted(entry.name for entry in entries if not entry.is_dir)
        return cls(location, files, sorted(entry.name for entry in entries if entry.is_dir))

    def ending_in(self, *suffixes: str) -> list[str]:
        """Return the files that have one of these lower-case suffixes, in any letter case."""
        return [name for name in self.files if name.lower().endswith(suffixes)]

    def first_of(self, *names: str) -> list[str]:
        """Return the first of these files that is here, alone in a list, or an empty list."""
        return [name for name in names if name in self.files][:1]


class Format(NamedTuple):
    """One row of discovery's table."""

    recognizes: Callable[[Root], bool]
    """Whether a file is a root of this format, by its name and its `head`."""
    open: Callable[[Root, bool], Source]
    """Open a root. The second argument says whether to verify."""
    offers: Callable[[Folder], Iterable[str]]
    """The files that could be a directory's checkpoint, one for each checkpoint.

    Discovery takes the only one that all formats offer, or lists them in its refusal. It drops
    a trainer's side files, and names like `x-00001-of-00002.y` that have no index.
    """
    leads_to: Callable[[Root], Root | None] = lambda file: None
    """The root of which a named or offered file is a part, or to which it points, if any.

    The file may be missing, as a prefix is. This raises if it is a part, and its root is lost.
    """
    is_index: Callable[[str], bool] = lambda name: False
    """Whether a root of this name is read whole, into `data`, before it is recognized.

    A load that meets damage starts again if those bytes have changed meanwhile.
    """
    markers: Sequence[str] = ()
    """The offers that make a whole directory this format's, so that a stray file is no rival."""
    joins_shards: bool = False
    """Whether an offer that is named like a shard opens all the others, with no index."""
