"""What a store with five calls gets for its reads."""

import os
import threading
from contextlib import closing, contextmanager

import pytest

from modfs.errors import Changed, DataLoss, IsADirectory, NotFound, Unavailable
from modfs.object_store import StoreOptions, content_type, crc32c, download
from tests.object_store.stores import MIB, FiveCalls, lost

LARGE = os.urandom(MIB) * 40 + b"end"


def holding(data, kind=FiveCalls, **named):
    store = kind(**named)
    store.store("a", data)
    return store


def stream(store, step=65536):
    found, buffer = bytearray(), memoryview(bytearray(step))
    with closing(store.open_read("/a")) as file:
        while count := file.read_into(len(found), buffer):
            found += buffer[:count]
    return found


def test_a_large_read_goes_in_ranges_side_by_side():
    store = holding(LARGE)
    together = threading.Barrier(3, timeout=30)
    store.before["read"] += [together.wait] * 3
    assert store.read_bytes("/a", 0, None) == LARGE
    assert store.calls["read"] == 3


@pytest.mark.parametrize(("mebibytes", "requests"), [(16, 16), (31, 16), (61, 16), (62, 17)])
def test_ranges_grow_fourfold_before_a_thread_takes_two(monkeypatch, mebibytes, requests):
    monkeypatch.setattr(download, "RANGE_SIZE", MIB)
    store = holding(data := os.urandom(mebibytes * MIB), options=StoreOptions())
    assert store.read_bytes("/a", 0, None) == data
    assert store.calls["read"] == requests


def test_a_store_of_concurrency_1_is_read_by_the_calling_thread_alone():
    store, threads = holding(LARGE, options=StoreOptions(concurrency=1)), set()
    store.before["read"] += [lambda: threads.add(threading.current_thread())] * 100
    assert store.read_bytes("/a", 0, None) == stream(store) == LARGE
    assert threads == {threading.current_thread()}


def test_small_reads_in_a_row_share_requests_that_are_made_ahead():
    store, threads = holding(LARGE), set()
    store.before["read"] += [lambda: threads.add(threading.current_thread())] * 100
    assert stream(store) == LARGE
    assert store.calls["read"] < 12
    assert len(threads) > 1


def test_scattered_reads_fetch_only_what_they_ask_for():
    class Measured(FiveCalls):
        fetched = 0

        def read_range(self, key, stat, offset, buffer):
            self.fetched += len(buffer)
            return super().read_range(key, stat, offset, buffer)

    store = holding(LARGE, Measured)
    with closing(store.open_read("/a")) as file:
        for offset in range(1, 30 * MIB, 10 * MIB):
            file.read_into(offset, memoryview(bytearray(100)))
    assert store.fetched == 300


@pytest.mark.parametrize("failure", [lost(), TimeoutError(), Unavailable("down")], ids=repr)
def test_a_failure_that_passes_is_not_seen(failure):
    store = holding(b"content")
    for call in "head", "read":
        store.before[call] += [failure] * 3
    assert store.read_bytes("/a", 0, None) == b"content"


def test_a_window_that_failed_in_the_background_is_fetched_again():
    store = holding(LARGE)
    main = threading.current_thread()
    store.before["read"] += [lambda: threading.current_thread() is main or 1 / 0] * 100
    assert stream(store) == LARGE


def test_a_read_that_keeps_bringing_nothing_is_unavailable_and_never_short():
    class Stuck(FiveCalls):
        def read_range(self, key, stat, offset, buffer):
            return 0 if offset else super().read_range(key, stat, 0, buffer[:3])

    with pytest.raises(Unavailable, match="interrupted at byte 3 of 7"):
        holding(b"content", Stuck).read_bytes("/a", 0, None)


class Flipping(FiveCalls):
    flips = 0

    def read_range(self, key, stat, offset, buffer):
        count = super().read_range(key, stat, offset, buffer)
        if self.flips:
            self.flips -= 1
            buffer[0] ^= 1
        return count


def test_bytes_damaged_on_the_way_are_fetched_again():
    store = holding(b"content", Flipping)
    store.flips = 2
    assert store.read_bytes("/a", 0, None) == b"content"


def test_lasting_damage_is_data_loss():
    store = holding(b"content", Flipping)
    store.flips = 100
    with pytest.raises(DataLoss, match="CRC32C"):
        store.read_bytes("/a", 0, None)


def test_reads_that_add_up_to_the_object_are_checked_together():
    store = holding(LARGE, Flipping)
    store.flips = 1
    with pytest.raises(DataLoss, match="CRC32C"):
        stream(store)


def test_a_replaced_object_is_not_called_damaged_where_reads_are_not_pinned():
    class Unpinned(FiveCalls):
        def read_range(self, key, stat, offset, buffer):
            return super().read_range(key, self.find(key)[1], offset, buffer)

    store = holding(b"old", Unpinned)
    with closing(store.open_read("/a")) as file:
        store.store("a", b"new")
        with pytest.raises(Changed):
            file.read_into(0, memoryview(bytearray(3)))


class OneRequest(FiveCalls):
    cut = None

    @contextmanager
    def open_latest(self, key, offset, length):
        with self.call("latest"):
            data, stat, _ = self.find(key)
        body = data[offset : offset + length][: self.cut]

        def receive(buffer):
            buffer[: len(body)] = body
            return len(body)

        yield (stat, receive) if offset < len(data) else None


@pytest.mark.parametrize(("offset", "length"), [(0, None), (2, 3), (2, 100)])
def test_a_store_that_can_is_read_in_one_request(offset, length):
    store = holding(b"content", OneRequest)
    assert store.read_bytes("/a", offset, length) == b"content"[offset:][:length]
    assert store.calls == {"latest": 1}


@pytest.mark.parametrize(("offset", "length"), [(7, None), (0, 0), (1 << 70, 5)])
def test_ranges_that_no_request_can_name_are_empty(offset, length):
    assert holding(b"content", OneRequest).read_bytes("/a", offset, length) == b""


@pytest.mark.parametrize("cut", [None, 0, 5])
def test_the_first_reply_is_followed_by_ranges_of_its_version(cut):
    store = holding(LARGE, OneRequest)
    store.cut = cut
    store.before["latest"].append(lost())
    assert store.read_bytes("/a", 0, None) == LARGE


def test_an_object_replaced_between_two_ranges_is_read_again():
    store = holding(LARGE, OneRequest)
    store.before["read"].append(lambda: store.store("a", b"new"))
    assert store.read_bytes("/a", 0, None) == b"new"


def test_one_request_tells_a_missing_file_from_a_directory():
    store = OneRequest()
    store.store("d/a", b"")
    with pytest.raises(IsADirectory):
        store.read_bytes("/d", 0, None)
    with pytest.raises(NotFound):
        store.read_bytes("/e", 0, None)


@pytest.mark.parametrize("cut", [0, 1, 4, 9])
def test_checksums_of_two_ranges_join(cut):
    first, second = b"123456789"[:cut], b"123456789"[cut:]
    joined = crc32c.combine(crc32c.extend(0, first), crc32c.extend(0, second), len(second))
    assert joined == 0xE3069283 == crc32c.decode(crc32c.encode(joined))


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("site/index.HTML", "text/html"),
        ("data:text/html,a.json", "application/json"),
        ("model.safetensors", "application/octet-stream"),
        ("site.html/", "application/octet-stream"),
    ],
)
def test_the_last_suffix_gives_the_content_type(key, expected):
    assert content_type(key) == expected
    assert content_type("page.html.gz") != "text/html"


def test_a_checksum_that_the_store_disowns_is_no_damage():
    store = FiveCalls()
    store.store("a", b"ours")
    store.objects["a"] = b"else", *store.objects["a"][1:]
    store.vouches_for_checksum = lambda key: False
    assert (store.read_bytes("/a", 0, None), store.calls["read"]) == (b"else", 2)


def test_one_bad_reply_is_read_again_even_if_the_store_doubts_its_checksum():
    store = FiveCalls()
    store.store("a", b"ours")
    sound = store.objects["a"]
    store.objects["a"] = b"else", *sound[1:]
    store.after["read"].append(lambda: store.objects.update(a=sound))
    store.vouches_for_checksum = lambda key: False
    assert store.read_bytes("/a", 0, None) == b"ours"
