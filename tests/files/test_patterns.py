import itertools
import os
import random
import re
import sys

import pytest

import modfs

FILES = [".hidden", "a.txt", "b.log", "run1/a.txt", "run1/deep/c.txt", "run[1]/a.txt"]


@pytest.fixture
def tree(root):
    for name in FILES:
        modfs.write_bytes(f"{root}/{name}", b"x", parents=True)
    return root


def test_patterns_match_the_same_on_every_scheme(tree):
    for pattern, names in {
        "*": [".hidden", "a.txt", "b.log", "run1", "run[1]"],
        "*/": ["run1/", "run[1]/"],
        "?.*": ["a.txt", "b.log"],
        "[!a].???": ["b.log"],
        "*/a.txt": ["run1/a.txt", "run[1]/a.txt"],
        "*/*/*": ["run1/deep/c.txt"],
        "run[1]/a.txt": ["run1/a.txt"],
        "run[[]1]/*": ["run[1]/a.txt"],
        "**/*.txt": ["a.txt", "run1/a.txt", "run1/deep/c.txt", "run[1]/a.txt"],
        "run1/**": ["run1/a.txt", "run1/deep", "run1/deep/c.txt"],
        "run1/**.txt": ["run1/a.txt", "run1/deep/c.txt"],
        "**/deep[!x]c.txt": [],
        "./a.*": ["./a.txt"],
        "a.txt": ["a.txt"],
        "a.txt/": [],
        "a.txt/*": [],
        "missing/**": [],
        "[z-a]": [],
        "run[": [],
    }.items():
        assert modfs.glob(f"{tree}/{pattern}") == [f"{tree}/{name}" for name in names], pattern


def test_escaped_uri_matches_only_itself(tree):
    assert modfs.glob(modfs.escape(f"{tree}/run[1]/a.txt")) == [f"{tree}/run[1]/a.txt"]


def test_matches_keep_the_form_of_the_pattern(tmp_path):
    (tmp_path / "a").touch()
    assert modfs.glob(f"FILE://{tmp_path}/*") == [f"FILE://{tmp_path}/a"]
    assert "/tmp" in modfs.glob("/tm?")


def test_walk_agrees_with_os_walk_and_can_be_pruned(tree, tmp_path):
    modfs.copytree(tree, tmp_path / "copy")

    def visit(walk, top):
        for directory, directories, files in walk(top):
            directories[:] = sorted(set(directories) - {"deep"})
            yield directory.removeprefix(top), list(directories), sorted(files)

    assert list(visit(modfs.walk, tree)) == list(visit(os.walk, str(tmp_path / "copy")))


def test_links_to_directories_are_listed_and_not_entered(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list(modfs.walk(tmp_path)) == [(str(tmp_path), ["loop"], [])]
    assert modfs.glob(tmp_path / "**") == [f"{tmp_path}/loop"]
    assert modfs.glob(tmp_path / "*/*") == [f"{tmp_path}/loop/loop"]


def matches_by_trying_everything(levels, path):
    parts = []
    for number, level in enumerate(levels, 1):
        slash = "/" * (number < len(levels))
        wild = {"*": "[^/]*", "?": "[^/]"}
        text = re.sub(r"\*+|\?", lambda token, wild=wild: wild.get(token[0], ".*"), level)
        parts.append("(?:.*/)?" if level == "**" and slash else text + slash)
    return re.fullmatch("".join(parts), path)


def test_wildcards_miss_no_match_that_trying_every_split_finds(memory_root):
    names = ["a", "b", "ab", "aba", "bab"]
    paths = ["/".join(steps) for n in (1, 2, 3) for steps in itertools.product(names, repeat=n)]
    for path in paths:
        modfs.makedirs(f"{memory_root}/{path}")
    rng, matched = random.Random(0), 0
    tokens = ["a", "b", "*", "*", "**", "?"]
    for _ in range(1500):
        levels = [
            "".join(rng.choices(tokens, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 4))
        ]
        expected = sorted(p for p in paths if matches_by_trying_everything(levels, p))
        found = modfs.glob("/".join([memory_root, *levels]))
        assert found == [f"{memory_root}/{path}" for path in expected], levels
        matched += bool(found)
    assert matched > 500


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("0" * 200, "*0" * 60 + "*"),
        ("0" * 200, "**0" * 60 + "**"),
        ("0" * 200, "*[0-9]?" * 40 + "*"),
        ("0/" * 80 + "0", "**/" * 40 + "*"),
        ("0/" * 80 + "0", "**/0/" * 30 + "*"),
        ("00000000/" * 60 + "0", "**/*0*0*/" * 25 + "**0*"),
    ],
    ids=["stars", "double stars", "sets", "levels", "levels between names", "both"],
)
def test_many_wildcards_do_not_try_every_split(memory_root, path, pattern):
    # Any of these has more splits than a machine could try in years.
    modfs.write_bytes(f"{memory_root}/{path}", b"", parents=True)
    assert modfs.glob(f"{memory_root}/{pattern}x") == []
    assert f"{memory_root}/{path}" in modfs.glob(f"{memory_root}/{pattern}")


def test_a_pattern_may_be_very_long(memory_root):
    modfs.write_bytes(f"{memory_root}/a/b", b"", parents=True)
    for pattern in "*/" + "x/" * 20_000, "*/" * 5000, "**/x/" * 5000, "[" * 1_000_000 + "/":
        assert modfs.glob(f"{memory_root}/{pattern}*") == []
    detour = "a/../" * 2000
    assert modfs.glob(f"{memory_root}/*/../{detour}a/*") == [f"{memory_root}/a/../{detour}a/b"]


def test_a_tree_may_be_deeper_than_the_stack(tmp_path):
    depth = sys.getrecursionlimit() + 50
    levels = [str(tmp_path) + "/d" * number for number in range(1, depth + 1)]
    for level in levels:
        modfs.mkdir(level)
    try:
        assert modfs.glob(str(tmp_path) + "/*" * depth) == levels[-1:]
        assert modfs.glob(f"{tmp_path}/**/d") == levels
        assert [directory for directory, _, _ in modfs.walk(levels[0])] == levels
    finally:
        for level in reversed(levels):
            modfs.rmdir(level)
