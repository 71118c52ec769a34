import re
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import modfs
from modfs.errors import NotFound
from modfs.files.location import locate
from tests.plugins.gcs.relay import answers, refuses

STAGING = ".modfs-staging-" + "a" * 32
LISTING = r"GET .*/o\?"


def test_listing_goes_on_after_an_empty_page(site, relay):
    def first_page(request, forward):
        request.path = re.sub("pageToken=empty", "", request.path)
        return forward(request)

    site.put("d/a", b"")
    for call, expected in [(modfs.listdir, ["a"]), (modfs.is_dir, True)]:
        relay.on(LISTING, answers({"nextPageToken": "empty"}), first_page)
        assert call(site / "d") == expected
        assert relay.is_spent


def test_other_tools_markers_and_odd_names_are_listed_and_removed(site):
    for key in ["d/", "d/empty/", "d/a//b", "d/a/../b", "d/f", "d0"]:
        site.put(key, b"")
    assert modfs.listdir(site / "d") == ["a", "empty", "f"]
    modfs.rmtree(site / "d")
    assert site.keys() == ["d0"]


def test_names_reach_the_service_as_written(site):
    names = sorted(["a b", "a+b", "a#b", "a?x=1", "100%25", "é", "a&b", 'q"'])
    for name in names:
        modfs.write_bytes(site / f"{name}/{name}", name.encode())
        assert modfs.listdir(site / name) == [name]
        assert modfs.read_bytes(site / f"{name}/{name}") == name.encode()
    assert site.keys() == [f"{name}/{name}" for name in names]


def test_staging_is_hidden_until_a_sweep_collects_it(site):
    for key in ["d/log", f"d/{STAGING}", "d/.modfs-staging-notes"]:
        site.put(key, b"x")
    visible = [".modfs-staging-notes", "log"]
    directory = locate(site / "d")
    assert modfs.listdir(site / "d") == visible
    assert sorted(entry.name for entry in directory.list_tree()) == visible
    assert directory.sweep(3600) == []
    assert [entry.name for entry in directory.sweep(0, dry_run=True)] == [STAGING]
    assert [entry.name for entry in directory.sweep(0)] == [STAGING]
    assert site.keys() == [f"d/{name}" for name in visible]


@pytest.mark.parametrize("remove", [modfs.rmdir, modfs.rmtree])
def test_stale_staging_does_not_keep_a_directory(site, remove):
    site.put(f"d/{STAGING}", b"x")
    remove(site / "d")
    assert site.keys() == []


def test_object_permissions_are_enough(site, relay):
    relay.always(rf"/b/{site.name}(\?|$)|/folders", refuses(403))
    modfs.makedirs(site / "d/e")
    modfs.write_bytes(site / "d/e/f", b"x")
    assert modfs.is_dir(site / "")
    assert modfs.glob(site / "**/f") == [site / "d/e/f"]
    modfs.rmtree(site / "d")
    assert site.keys() == []
    assert not relay.seen(rf"/b/{site.name}(\?|$)")


@pytest.fixture
def folders(relay):
    """The folders API, which the local server lacks, over a set of names."""
    names = {"d/", "d/e/", "d/e/f/", "other/"}

    def serve(request, forward):
        url = urlsplit(request.path)
        name = unquote(url.path.partition("/folders/")[2])
        prefix = name or parse_qs(url.query).get("prefix", [""])[0]
        below = [{"name": n} for n in sorted(names) if n.startswith(prefix)]
        if not name:
            return answers({"items": below})(request, forward)
        if name not in names:
            return refuses(404)(request, forward)
        if request.method == "DELETE":
            if len(below) > 1:
                return refuses(409)(request, forward)
            names.remove(name)
        return answers({"name": name})(request, forward)

    relay.always("/folders", serve)
    return names


def test_empty_folder_is_a_directory(site, relay, folders):
    assert modfs.is_dir(site / "d/e/f")
    assert modfs.listdir(site / "d/e/f") == []
    assert relay.seen("includeFoldersAsPrefixes=true")
    modfs.rmdir(site / "d/e/f")
    with pytest.raises(NotFound):
        modfs.stat(site / "d/e/f")


def test_rmtree_deletes_folders_deepest_first(site, folders):
    site.put("d/e/file", b"x")
    modfs.rmtree(site / "d")
    assert (folders, site.keys()) == ({"other/"}, [])
