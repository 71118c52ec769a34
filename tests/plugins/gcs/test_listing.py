import pytest

import modfs
from modfs.files.location import locate

STAGING = ".modfs-staging-" + "a" * 32


def test_listing_goes_on_after_an_empty_page(site):
    site.put("d/a", b"")
    for call, expected in [(modfs.listdir, ["a"]), (modfs.is_dir, True)]:
        site.server.inject("empty-page", times=2)
        with site.recording() as requests:
            assert call(site / "d") == expected
        assert [request.fault for request in requests].count("empty-page") == 2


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
