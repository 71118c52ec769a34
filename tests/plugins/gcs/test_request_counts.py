"""What each call costs, counted by the server."""

import logging
import re

import numpy as np
import pytest

import modfs
from modfs.files.location import locate
from modfs.threads import map_in_threads
from modfs_gcs.server import Server

MIB = 1024 * 1024
TREE = [f"tree/{a}/{b}/file" for a in range(4) for b in range(4)]


@pytest.fixture
def tree(site):
    for key in TREE:
        modfs.write_bytes(site / key, b"x")
    return site / "tree"


def listings(requests):
    return [r for r in requests if r.method == "GET" and "/o?" in r.target]


@pytest.mark.parametrize("data", [b"", b"small", bytes(MIB)], ids=len)
def test_small_write_is_one_request_and_so_is_a_small_read(site, data):
    modfs.write_bytes(site / "file", data)
    assert len(site.server.requests) == 1
    assert modfs.read_bytes(site / "file") == data
    assert len(site.server.requests) == 2


def test_small_upload_is_one_request_for_each_file(site, tmp_path):
    for name in "abcdefgh":
        (tmp_path / name).write_bytes(b"x")
    modfs.copy(tmp_path / "a", site / "there/first")
    assert len(site.server.requests) == 1
    with site.recording() as requests:
        modfs.copytree(tmp_path, site / "there")
    assert len(requests) <= 8 + 4, requests


def test_repeated_stat_is_no_request(site):
    site.put("file", b"x")
    with site.recording() as requests:
        assert modfs.stat(site / "file") == modfs.stat(site / "file")
        assert modfs.exists(site / "file")
    assert len(requests) == 1


def test_range_is_one_request_even_past_the_end(site):
    site.put("file", b"0123456789")
    with site.recording() as requests:
        assert modfs.read_bytes(site / "file", 5, 2) == b"56"
        assert locate(site / "file").read_bytes(7, 10) == b"789"
        assert locate(site / "file").read_bytes(10) == b""
    assert [request.status for request in requests] == [206, 206, 416]


@pytest.mark.parametrize("name", ["t0", "t7", "t15"])
def test_one_tensor_costs_its_own_bytes_and_little_more(site, name):
    state = {f"t{n}": np.full(MIB // 8, n) for n in range(16)}
    modfs.checkpoint.save(site / "run", state)
    with site.recording() as requests:
        loaded = modfs.checkpoint.load(site / "run", keys=name)
    np.testing.assert_array_equal(loaded[name], state[name])
    assert MIB <= sum(request.sent for request in requests) < MIB + 32 * 1024
    assert len(requests) <= 5, requests


def test_walk_is_one_listing(site, tree):
    with site.recording() as requests:
        assert sum(len(files) for _, _, files in modfs.walk(tree)) == len(TREE)
    assert len(listings(requests)) == 1
    assert len(requests) <= 2, requests  # The other asks, once, whether the bucket has folders.


@pytest.mark.parametrize("pattern", ["**/file", "*/*/file"])
def test_glob_does_not_list_each_directory(site, tree, pattern):
    with site.recording() as requests:
        assert modfs.glob(f"{tree}/{pattern}") == [site / key for key in TREE]
    assert len(listings(requests)) == 1
    assert len(requests) <= 2, requests


def test_rmtree_is_one_listing_and_a_delete_for_each_file(site, tree):
    with site.recording() as requests:
        modfs.rmtree(tree)
    assert site.keys() == []
    assert len(listings(requests)) == 1
    assert len(requests) <= len(TREE) + 3, requests


def test_pool_keeps_a_connection_for_each_thread(caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    with Server(["pooled"], latency=0.05) as server:
        modfs.configure("gs://pooled", endpoint=server.url, anonymous=True)
        for _ in range(3):
            map_in_threads(lambda n: modfs.write_bytes(f"gs://pooled/{n}", b""), range(32), 32)
    assert 0 < caplog.text.count("Starting new HTTP connection") <= 32


def test_no_call_asks_for_the_buckets_metadata(site, tree):
    with modfs.open(site / "log", "a") as file:
        file.write("x")
    modfs.copy(site / "log", site / "copy")
    modfs.rename(site / "copy", site / "renamed")
    modfs.checkpoint.save(site / "run", {"step": 1})
    assert modfs.checkpoint.load(site / "run") == {"step": 1}
    assert modfs.is_dir(site / "")
    assert not modfs.exists(site / "absent")
    modfs.rmtree(tree)
    within = re.compile(rf"/b/{site.name}/(o|folders)\b")
    assert [r for r in site.server.requests if not within.search(r.target)] == []
