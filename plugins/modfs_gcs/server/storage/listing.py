"""Pages of a listing, cut from sorted names in time that depends on the page alone."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_PAGE_SIZE = 1000


@dataclass(frozen=True)
class ListingQuery:
    """Names that begin with `prefix`, from `start` up to but excluding `end`."""

    prefix: str
    start: str
    page_size: int
    delimiter: str = ""
    end: str = ""
    include_trailing_delimiter: bool = False
    include_folders: bool = False


@dataclass
class Page(Generic[T]):
    items: list[T] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)
    next_start: str | None = None


def select(names: Sequence[str], entries: Mapping[str, T], query: ListingQuery) -> Page[T]:
    """One page. Code points sort as their UTF-8 does, so `names` is in the service's order.

    A name without an entry is a folder, which shows only as a prefix.
    """
    page = Page[T]()
    index = bisect.bisect_left(names, max(query.prefix, query.start))
    stop = _after_prefix(names, query.prefix, index)
    if query.end:
        stop = min(stop, bisect.bisect_left(names, query.end))
    while index < stop:
        name = names[index]
        folder = _folder_of(name, query)
        is_item = name in entries and (
            not folder or (query.include_trailing_delimiter and name == folder)
        )
        used = len(page.items) + len(page.prefixes)
        if used and used + is_item + bool(folder) > query.page_size:
            page.next_start = name
            break
        if is_item:
            page.items.append(entries[name])
        if folder:
            page.prefixes.append(folder)
        index = _after_prefix(names, folder, index) if folder else index + 1
    return page


def _folder_of(name: str, query: ListingQuery) -> str:
    """The prefix that stands for `name` in the listing, or "" if it stands for itself."""
    cut = name.find(query.delimiter, len(query.prefix)) if query.delimiter else -1
    return name[: cut + len(query.delimiter)] if cut >= 0 else ""


def _after_prefix(names: Sequence[str], prefix: str, start: int) -> int:
    return bisect.bisect_right(names, prefix, start, key=lambda name: name[: len(prefix)])
