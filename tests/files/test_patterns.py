import os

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
