import time

import pytest

import modfs
from modfs.abi import FileStat, WriteMode, WriteOptions
from modfs.files.location import locate
from modfs.files.stat_cache import StatCache


@pytest.fixture
def store(memory_root):
    uri = memory_root.removesuffix("/root")
    modfs.configure(uri, stat_cache_max_age=600, stat_cache_max_entries=2)
    modfs.write_bytes(f"{uri}/f", b"1")
    assert modfs.stat(f"{uri}/f").size == 1
    return uri


def change_behind_its_back(store, key="f"):
    locate(store).fs.put(key, memoryview(b"22"), WriteOptions(WriteMode.REPLACE))


@pytest.mark.parametrize(
    "refresh",
    [
        lambda store: modfs.flush_caches(),
        lambda store: modfs.open(f"{store}/f").close(),
        lambda store: modfs.read_bytes(f"{store}/f"),
        lambda store: [modfs.stat(store), modfs.stat(f"{store}/root")],
    ],
    ids=["flush", "open", "read", "eviction"],
)
def test_stat_lags_until_refreshed(store, refresh):
    change_behind_its_back(store)
    assert modfs.stat(f"{store}/f").size == 1
    refresh(store)
    assert modfs.stat(f"{store}/f").size == 2


def test_entry_expires(store):
    modfs.configure(store, stat_cache_max_age=0.02)
    modfs.stat(f"{store}/f")
    change_behind_its_back(store)
    time.sleep(0.03)
    assert modfs.stat(f"{store}/f").size == 2


def test_absence_is_not_cached(store):
    assert not modfs.exists(f"{store}/new")
    change_behind_its_back(store, "new")
    assert modfs.exists(f"{store}/new")


def test_own_change_shows_at_once_above_and_below(store):
    for delete, name in ((modfs.remove, "d/f"), (modfs.rmtree, "d")):
        modfs.write_bytes(f"{store}/d/f", b"")
        assert [modfs.exists(f"{store}/d"), modfs.exists(f"{store}/d/f")] == [True, True]
        delete(f"{store}/{name}")
        assert [modfs.exists(f"{store}/d"), modfs.exists(f"{store}/d/f")] == [False, False]


def test_answer_that_raced_with_a_change_is_not_stored():
    cache = StatCache(600, 10, flat=True)
    ticket = cache.discard("/f")
    cache.invalidate("/f")
    cache.store("/f", FileStat(1, 0, False), ticket)
    assert cache.get("/f") is None


def test_only_gs_caches_by_default(root):
    assert (locate(root).mount.cache is not None) == root.startswith("gs://")


def test_a_writer_opened_before_configure_leaves_no_stale_entry():
    uri = "memory://reconfigured/f"
    modfs.write_bytes(uri, b"old")
    with modfs.open(uri, "wb") as file:
        file.write(b"longer")
        modfs.configure("memory://reconfigured", stat_cache_max_age=1000)
        assert modfs.stat(uri).size == 3
    assert modfs.stat(uri).size == 6
