"""Listings that end on the edge of a page, or cross it at an awkward name."""

from __future__ import annotations

from functools import partial

import pytest

import modfs
from modfs.files.location import locate
from modfs.threads import map_in_threads
from modfs_conformance.checks.stores._content import plant
from modfs_conformance.declare import patience

_PAGES = 100, 128, 200, 250, 256, 500, 512, 1000, 1024


@pytest.mark.modfs_safety
@patience(5)
def test_listing_is_whole_at_the_edge_of_every_page(root: str) -> None:
    """A listing is whole whatever fills its last page, and whatever name a page ends with."""
    top = f"{root}/m"
    plant(root, "a", "m-/file", "m.txt", "m/", "m0/file", "z")
    # A page's token is often its last name, which then has to survive a URL and a collation.
    names = [f"{'aB'[number % 2]} +%41&é{number}" for number in range(_PAGES[-1] + 1)]
    directories = set(names[::3])

    def add(name: str) -> None:
        modfs.write_bytes(f"{top}/{name}{'/file' * (name in directories)}", b"", parents=True)

    done = 0
    # The directory's own marker may take a place on the page.
    for count in (page + step for page in _PAGES for step in (-1, 0, 1)):
        map_in_threads(add, names[done:count], 4)
        done = count
        assert sorted(entry.name for entry in locate(top).list_dir()) == sorted(names[:count])
    assert modfs.listdir(root) == ["a", "m", "m-", "m.txt", "m0", "z"]
    below = [*names, *(f"{name}/file" for name in directories)]
    assert sorted(entry.name for entry in locate(top).list_tree()) == sorted(below)
    modfs.rmtree(top)
    assert modfs.listdir(root) == ["a", "m-", "m.txt", "m0", "z"]


@pytest.mark.modfs_safety
@patience(5)
def test_page_may_hold_nothing_but_directories(root: str) -> None:
    """A listing goes on past a whole page of subdirectories, be they empty or not."""
    names = [f"{number:04d}" for number in range(_PAGES[-1])]
    paths = [f"{name}/{'file' * (number % 2)}" for number, name in enumerate(names)]
    map_in_threads(partial(plant, root), [*paths, "last"], 4)
    listed = sorted((entry.name, entry.is_dir) for entry in locate(root).list_dir())
    assert listed == [*((name, True) for name in names), ("last", False)]
