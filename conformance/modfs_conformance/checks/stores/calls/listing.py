"""Listing, walking and globbing, and their agreement with `stat` and `open`."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import pytest

import modfs
from modfs.files.location import locate
from modfs_conformance.checks.stores._content import NEW, plant

_PAGE = 1000
_TREE = ".dot", "a.txt", "b.txt", "c.bin", "d/a.txt", "d/e/a.txt", "d/e/f.bin", "d2/g.txt", "empty/"
_MATCHES = {
    "*": [".dot", "a.txt", "b.txt", "c.bin", "d", "d2", "empty"],
    "*.txt": ["a.txt", "b.txt"],
    "?": ["d"],
    "[ac].*": ["a.txt", "c.bin"],
    "[!a].txt": ["b.txt"],
    "*/": ["d/", "d2/", "empty/"],
    "d/*": ["d/a.txt", "d/e"],
    "d*/*.txt": ["d/a.txt", "d2/g.txt"],
    "*/e/*.bin": ["d/e/f.bin"],
    "**/a.txt": ["a.txt", "d/a.txt", "d/e/a.txt"],
    "d/**": ["d/a.txt", "d/e", "d/e/a.txt", "d/e/f.bin"],
    "**/": ["d/", "d/e/", "d2/", "empty/"],
    "./d/*.txt": ["./d/a.txt"],
    "d/a.txt": ["d/a.txt"],
    "d?a.txt": [],
    "*.none": [],
    "missing/*": [],
    "missing/**": [],
    "a.txt/*": [],
}

safety = pytest.mark.modfs_safety


@safety
def test_listing_holds_the_children_alone(root: str) -> None:
    """A listing names each child once, and no marker, grandchild or neighbour's child."""
    plant(root, *_TREE)
    assert modfs.listdir(root) == _MATCHES["*"]
    assert modfs.listdir(f"{root}/d") == ["a.txt", "e"]
    assert modfs.listdir(f"{root}/empty") == []
    assert sorted(entry.name for entry in locate(root).list_dir()) == _MATCHES["*"]


@safety
def test_listing_longer_than_a_page_is_whole(root: str) -> None:
    """A directory of more than 1,000 entries is listed, walked, globbed and deleted in full."""
    big = f"{root}/big"
    names = [f"{number:04}" for number in range(_PAGE + 5)]
    plant(big, "a-directory/file")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: modfs.write_bytes(f"{big}/{name}", b""), names))

    walked = list(modfs.walk(big))
    listings = {
        "listdir": (modfs.listdir(big), [*names, "a-directory"]),
        "walk": (walked[0][2] + walked[0][1], [*names, "a-directory"]),
        "glob": (modfs.glob(f"{modfs.escape(big)}/**/1*"), [f"{big}/{n}" for n in names[_PAGE:]]),
    }
    for call, (seen, expected) in listings.items():
        wrong = sorted(set(seen) ^ set(expected))
        assert (len(seen), wrong[:5]) == (len(expected), []), f"{call} lost or invented entries"
    modfs.rmtree(big)
    assert modfs.listdir(root) == []


@safety
def test_listing_shows_each_change_at_once(root: str) -> None:
    """A listing is never stale: it shows every write, rename and removal that has returned."""
    assert modfs.listdir(root) == []
    modfs.write_bytes(f"{root}/a", NEW)
    assert modfs.listdir(root) == ["a"]
    modfs.mkdir(f"{root}/dir")
    assert modfs.listdir(root) == ["a", "dir"]
    modfs.rename(f"{root}/a", f"{root}/b")
    assert modfs.listdir(root) == ["b", "dir"]
    modfs.remove(f"{root}/b")
    assert modfs.listdir(root) == ["dir"]


def test_walk_goes_from_the_top_down(root: str) -> None:
    """`walk` yields each directory once, parents first, with its directories and files apart."""
    plant(root, *_TREE)
    assert list(modfs.walk(root)) == [
        (root, ["d", "d2", "empty"], [".dot", "a.txt", "b.txt", "c.bin"]),
        (f"{root}/d", ["e"], ["a.txt"]),
        (f"{root}/d/e", [], ["a.txt", "f.bin"]),
        (f"{root}/d2", [], ["g.txt"]),
        (f"{root}/empty", [], []),
    ]


def test_walk_skips_a_pruned_directory(root: str) -> None:
    """Removing a name from the directories that `walk` yields skips that directory."""
    plant(root, "kept/file", "pruned/deep/file")
    seen = []
    for directory, subdirectories, _ in modfs.walk(root):
        seen.append(directory)
        subdirectories[:] = [name for name in subdirectories if name != "pruned"]
    assert seen == [root, f"{root}/kept"]


@safety
def test_neighbours_with_a_common_prefix_are_not_listed(root: str) -> None:
    """Looking at `step1` shows nothing of `step10` or `step1.txt`, and `step` does not exist."""
    plant(root, "step1/a", "step10/b", "step1.txt", "step1-old/c")
    assert list(modfs.walk(f"{root}/step1")) == [(f"{root}/step1", [], ["a"])]
    assert modfs.listdir(f"{root}/step1") == ["a"]
    assert not modfs.exists(f"{root}/step")


def test_empty_file_and_empty_directory_are_told_apart(root: str) -> None:
    """An empty directory is never an empty file, nor the other way round."""
    modfs.mkdir(f"{root}/data")
    modfs.write_bytes(f"{root}/file", b"")
    assert list(modfs.walk(root)) == [(root, ["data"], ["file"]), (f"{root}/data", [], [])]
    assert (modfs.is_dir(f"{root}/data"), modfs.is_dir(f"{root}/file")) == (True, False)


def test_marker_holds_no_data(root: str) -> None:
    """In an `ObjectStore`, the marker that `mkdir` makes is an empty object."""
    place = locate(f"{root}/dir")
    place.create_dir()
    if list_objects := getattr(place.fs, "list_objects", None):
        entries = list_objects(f"{place.path[1:]}/", False)
        assert [entry for entry in entries if entry.stat and entry.stat.size] == []


@pytest.mark.parametrize("method", ["list_dir", "list_tree"])
def test_entries_agree_with_stat(root: str, method: str) -> None:
    """An entry's kind, and any stat that comes with it, are what `stat` says of that path."""
    plant(root, *_TREE)
    entries = getattr(locate(root), method)()
    below = ["d/a.txt", "d/e", "d/e/a.txt", "d/e/f.bin", "d2/g.txt"] if "tree" in method else []
    assert sorted(entry.name for entry in entries) == sorted(_MATCHES["*"] + below)
    for entry in entries:
        stat = modfs.stat(f"{root}/{entry.name}")
        assert (entry.is_dir, entry.is_link) == (stat.is_dir, False), entry.name
        if entry.stat and not entry.is_dir:
            assert (entry.stat.size, entry.stat.version) == (stat.size, stat.version), entry.name


def test_glob_matches_what_the_pattern_says(root: str) -> None:
    """`*`, `?` and `[...]` stay within a level, `**` crosses levels, and no match is `[]`."""
    plant(root, *_TREE)
    for pattern, names in _MATCHES.items():
        seen = modfs.glob(f"{modfs.escape(root)}/{pattern}")
        assert seen == [f"{root}/{name}" for name in names], f"the pattern {pattern}"


def test_escaped_pattern_matches_only_itself(root: str) -> None:
    """What `escape` returns matches that very name, wildcards and all."""
    plant(root, "run[1]/a*", "run[1]/ab", "run1/a*")
    assert modfs.glob(modfs.escape(f"{root}/run[1]/a*")) == [f"{root}/run[1]/a*"]
    assert modfs.glob(modfs.escape(f"{root}/run[1]") + "/?b") == [f"{root}/run[1]/ab"]
