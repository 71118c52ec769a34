"""Streaming in parts, and the truth about a write whose reply was lost."""

import _thread
import errno
import itertools
import os
import signal
import threading
import time

import pytest

import modfs
from modfs.abi import WriteMode, WriteOptions
from modfs.errors import AlreadyExists, Changed, DataLoss, NotFound, PermissionDenied, Unavailable
from modfs.files.location import locate
from modfs.object_store import MultipartStore, StoreOptions, multipart, publish, ranges
from modfs.object_store.memory import PartPool, part_pool
from tests.object_store.stores import MIB, FiveCalls, NineCalls, Parts, WithIds, lost

REPLACE, CREATE = WriteOptions(WriteMode.REPLACE), WriteOptions(WriteMode.CREATE)
SMALL, LARGE = b"small", os.urandom(3500)


def write(store, data, options=REPLACE, step=None):
    """Write from one buffer that is wiped after each call, as a caller is free to do."""
    with store.open_write("/a", options) as file:
        for start in range(0, len(data), step or len(data) or 1):
            piece = bytearray(data[start:][:step])
            file.write(memoryview(piece))
            piece.clear()  # This fails if a view of it is still held.
        assert file.tell() == len(data)


def content(store):
    return store.find("a")[0]


@pytest.fixture(autouse=True)
def _all_memory_is_given_back():
    yield
    assert (part_pool.lent, part_pool.spares) == (0, [])


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("step", [1, 333, 1000, 1001, 2500, None])
@pytest.mark.parametrize("size", [0, 999, 1000, 1001, 2000, 7777])
def test_any_stream_is_cut_into_parts_of_the_stores_size(size, step, direct, monkeypatch):
    if direct:
        monkeypatch.setattr(multipart, "_LARGE_WRITE", 1001)
    store, data, uploads = NineCalls(), os.urandom(size), []
    store.before["finish"].append(lambda: uploads.extend(store.uploads))
    write(store, data, step=step)
    assert content(store) == data
    sizes = [len(part) for upload in uploads for _, part in sorted(upload.parts.items())]
    expected = [min(1000, size - start) for start in range(0, size, 1000)]
    assert sizes == (expected if size > 1000 else [])
    assert not store.uploads


def test_parts_grow_so_that_the_largest_object_needs_no_more_than_10_000():
    sizes = [MultipartStore.part_size(None, number, None) for number in range(10_000)]
    assert sum(sizes) > 5 << 40
    assert 5 * MIB <= min(sizes) <= max(sizes) <= 4096 * MIB


@pytest.mark.parametrize("step", [700, 5000])
def test_a_stream_follows_parts_that_grow(step, monkeypatch):
    monkeypatch.setattr(multipart, "_LARGE_WRITE", 4000)
    store, data = NineCalls(), os.urandom(15_000)
    store.part_size = lambda number, hint: 500 << number // 2
    write(store, data, step=step)
    assert content(store) == data
    assert store.calls["part"] == 8


def test_the_parts_of_a_stream_travel_side_by_side():
    store = NineCalls()
    store.before["part"] += [threading.Barrier(4, timeout=30).wait] * 4
    write(store, LARGE, step=100)
    assert content(store) == LARGE


def test_an_upload_that_is_in_order_gets_one_part_after_another():
    store, seen = NineCalls(), []
    store.in_order = True
    store.before["part"] += [lambda: seen.append("begin")] * 4
    store.after["part"] += [lambda: (threading.Event().wait(0.01), seen.append("end"))] * 4
    write(store, LARGE)
    assert seen == ["begin", "end"] * 4


def test_a_fast_writer_waits_for_a_slow_store(monkeypatch):
    monkeypatch.setattr(PartPool, "BYTES", 6000)
    store, release = NineCalls(options=StoreOptions(concurrency=32)), threading.Event()
    store.before["part"] += [release.wait] * 100
    writer = threading.Thread(target=write, args=(store, bytes(50_000), REPLACE, 500))
    writer.start()
    writer.join(0.3)
    in_flight = store.calls["part"]
    release.set()
    writer.join()
    assert in_flight <= 6
    assert content(store) == bytes(50_000)


def test_a_writer_goes_on_when_others_hold_all_the_memory(monkeypatch):
    monkeypatch.setattr(PartPool, "BYTES", 0)
    monkeypatch.setattr(PartPool, "FEWEST_PARTS", 0)
    for step in 300, None:
        write(store := NineCalls(), LARGE, step=step)
        assert content(store) == LARGE


def test_an_upload_needs_no_new_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    write(store := NineCalls(), LARGE, step=300)
    assert content(store) == LARGE


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("call", ["start", "part", "finish"])
@pytest.mark.parametrize("kind", [NineCalls, WithIds])
@pytest.mark.parametrize("mode", ["replace", "create", "if_version"])
def test_a_fault_in_any_call_of_an_upload_is_not_seen(mode, kind, call, when):
    store, options = kind(), CREATE
    if mode != "create":
        store.store("a", b"old")
        options = REPLACE._replace(if_version=1 if mode == "if_version" else None)
    getattr(store, when)[call].append(lost())
    write(store, LARGE, options)
    assert content(store) == LARGE
    assert store.head("a").version == (1 if mode == "create" else 2), "it landed twice"


@pytest.mark.parametrize("step", [100, None])
@pytest.mark.parametrize("call", ["part", "finish"])
def test_a_failed_upload_keeps_the_old_file_and_leaves_no_parts(call, step):
    store = NineCalls()
    store.store("a", b"old")
    store.before[call].append(PermissionDenied("no"))
    with pytest.raises(PermissionDenied):
        write(store, LARGE * 3, step=step)
    assert content(store) == b"old"
    assert not store.uploads


def test_a_write_that_failed_cannot_be_committed(monkeypatch):
    monkeypatch.setattr(multipart, "_LARGE_WRITE", 0)
    store = NineCalls()
    store.before["part"].append(PermissionDenied("no"))
    file = store.open_write("/a", REPLACE)
    for attempt in lambda: file.write(memoryview(LARGE)), file.commit:
        with pytest.raises(PermissionDenied):
            attempt()
    assert not store.objects


def test_ctrl_c_stops_the_retries_of_every_part(request):
    # In a shell's background job, Ctrl-C would do nothing.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    store = NineCalls(options=StoreOptions(retry_delay=0.01, retry_deadline=3600))
    store.before["part"] += [lost()] * 8 + [_thread.interrupt_main] + [lost()] * 1000
    with pytest.raises(KeyboardInterrupt):
        write(store, LARGE)
    assert not store.uploads
    assert not store.objects


@pytest.mark.parametrize("call", ["part", "finish"])
def test_an_upload_that_expired_is_not_reported_as_a_missing_file(call):
    store = NineCalls()
    store.before[call].append(store.uploads.clear)
    with pytest.raises(Unavailable, match="write the file again"):
        write(store, LARGE)


@pytest.mark.parametrize("call", ["part", "finish"])
@pytest.mark.parametrize("options", [REPLACE, CREATE])
def test_an_upload_that_expired_begins_again_while_every_byte_is_at_hand(call, options):
    store = NineCalls()
    store.before[call].append(store.uploads.clear)
    with store.open_write("/a", options) as file:
        file.write(memoryview(LARGE))
    assert (content(store), store.calls["start"], store.uploads) == (LARGE, 2, set())


def test_a_stream_of_immutable_pieces_is_not_begun_again_from_one_of_them():
    store = NineCalls()
    store.before["finish"].append(store.uploads.clear)
    file = store.open_write("/a", REPLACE)
    for _ in range(2):
        file.write(memoryview(LARGE))
    with pytest.raises(Unavailable, match="write the file again"):
        file.commit()
    file.abort()
    assert not store.objects


def test_an_upload_that_is_discarded_as_damaged_five_times_is_data_loss():
    def discards():
        raise NotFound("discarded") from DataLoss("wrong checksum")

    store = NineCalls()
    store.before["finish"] += [discards] * 9
    with pytest.raises(DataLoss, match="wrong checksum"), store.open_write("/a", REPLACE) as file:
        file.write(memoryview(LARGE))
    assert (store.calls["finish"], store.objects, store.uploads) == (5, {}, set())


def test_a_rival_that_discards_the_parts_of_a_create_has_won():
    store = NineCalls()
    store.before["finish"].append(lambda: (store.uploads.clear(), store.store("a", b"rival")))
    with pytest.raises(AlreadyExists):
        write(store, LARGE, CREATE)


def test_a_store_that_is_gone_says_so_itself():
    store = NineCalls()
    store.store("b", b"")
    store.before["part"].append(NotFound("no such upload"))
    store.before["list"].append(NotFound("no such bucket"))
    with pytest.raises(NotFound, match="no such bucket"):
        write(store, LARGE)


def copy(source, store, progress=lambda count: None):
    """From a store's file `a`, or from a local path."""
    origin = (source, "/a") if isinstance(source, FiveCalls) else (locate(source).fs, str(source))
    store.copy_from(*origin, "/a", REPLACE, progress)


@pytest.fixture
def local(tmp_path):
    modfs.write_bytes(path := tmp_path / "a", LARGE * 3)
    return path


@pytest.fixture
def remote():
    (source := FiveCalls()).store("a", LARGE * 3)
    return source


class TestACopy:
    @pytest.mark.parametrize("memory", [0, 1 << 20])
    @pytest.mark.parametrize("in_order", [False, True])
    @pytest.mark.parametrize("size", [0, 1000, 1001, 2000, 7777])
    def test_has_every_byte_and_reports_each_once(self, local, size, in_order, memory, monkeypatch):
        monkeypatch.setattr(PartPool, "BYTES", memory)
        monkeypatch.setattr(PartPool, "FEWEST_PARTS", 0)
        store, counts = NineCalls(), []
        store.in_order = in_order
        local.write_bytes(data := os.urandom(size))
        copy(local, store, counts.append)
        assert (content(store), sum(counts), store.uploads) == (data, size, set())
        assert store.calls["part"] == (-(-size // 1000) if size > 1000 else 0)

    def test_reads_its_parts_side_by_side_and_once_each(self, remote):
        store = NineCalls()
        remote.before["read"] += [threading.Barrier(4, timeout=5).wait] * 4
        store.after["part"].append(lost())
        copy(remote, store)
        assert (content(store), remote.calls["read"]) == (LARGE * 3, 11)

    def test_of_a_source_that_grows_has_what_was_there_at_first(self, local):
        (store := NineCalls()).before["start"].append(lambda: os.truncate(local, 20_000))
        copy(local, store)
        assert content(store) == LARGE * 3

    def test_leaves_on_disk_the_parts_that_the_store_takes_as_ranges(self, local, monkeypatch):
        monkeypatch.setattr(Parts, "range_size", 4000)
        monkeypatch.setattr(ranges, "_PIECE_SIZE", 300)
        monkeypatch.setattr(PartPool, "take", None)
        (store := WithIds()).after["part"].append(lost())
        copy(local, store)
        assert (content(store), store.calls["part"]) == (LARGE * 3, 4)

    def test_reports_only_the_parts_that_have_arrived(self, local):
        store, leads = NineCalls(), []
        store.before["part"] += [lambda: time.sleep(0.02)] * 4
        store.after["part"] += [lambda: leads.append(-1)] * 99
        copy(local, store, lambda count: leads.append(1))
        assert max(itertools.accumulate(leads)) == sum(leads) == 0

    @pytest.mark.parametrize("size", [0, 5000, 10_499])
    def test_of_a_source_that_shrinks_publishes_nothing(self, local, size):
        (store := NineCalls()).before["start"].append(lambda: os.truncate(local, size))
        with pytest.raises(Changed, match="shrank"):
            copy(local, store)
        assert (store.objects, store.uploads) == ({}, set())

    def test_of_a_source_whose_mount_says_that_it_is_gone_is_changed(self, local, monkeypatch):
        def fails(*arguments):
            raise FileNotFoundError(errno.ENOENT, "no such file")

        monkeypatch.setattr(os, "preadv", fails)
        with pytest.raises(Changed, match="deleted") as caught:
            copy(local, store := NineCalls())
        assert (caught.value.uri, store.objects, store.uploads) == (local.as_uri(), {}, set())

    @pytest.mark.parametrize("failure", [Changed("replaced"), NotFound("deleted")])
    def test_of_a_source_that_goes_is_changed(self, remote, failure):
        remote.before["read"] += [None, failure]
        with pytest.raises(Changed):
            copy(remote, store := NineCalls())
        assert (store.objects, store.uploads) == ({}, set())

    def test_of_a_damaged_source_publishes_nothing(self, remote):
        data, *rest = remote.objects["a"]
        remote.objects["a"] = data[::-1], *rest
        with pytest.raises(DataLoss):
            copy(remote, store := NineCalls())
        assert (store.objects, store.uploads) == ({}, set())

    def test_that_is_cancelled_stops_retrying_its_source(self):
        source = FiveCalls(options=StoreOptions(retry_delay=3600, retry_deadline=3600))
        source.store("a", LARGE)
        source.before["read"].append(lambda: (is_failing.set(), fail()))
        is_failing = threading.Event()
        with pytest.raises(ZeroDivisionError):
            copy(source, store := NineCalls(), lambda count: is_failing.wait(5) / 0)
        assert (store.objects, store.uploads) == ({}, set())


def beaten(store, call, data):
    """Let a rival write `data` while our first attempt is lost on its way."""

    def rival():
        store.store("a", data)
        raise lost()

    store.before[call].append(rival)
    return store


@pytest.mark.parametrize(
    ("data", "call"), [(SMALL, "put"), (LARGE, "finish")], ids=["put", "parts"]
)
class TestALostReplyToAConditionalWrite:
    def test_is_a_success_if_the_id_is_ours(self, data, call):
        store = WithIds()
        store.after[call].append(lost())
        write(store, data, CREATE)
        assert (store.calls[call], store.calls["read"]) == (1, 0)

    def test_is_a_miss_if_the_id_is_that_of_a_rival_with_the_same_bytes(self, data, call):
        with pytest.raises(AlreadyExists):
            write(beaten(WithIds(), call, data), data, CREATE)

    def test_is_a_miss_if_the_bytes_are_a_rivals(self, data, call):
        store = beaten(NineCalls(), call, data[:-1] + bytes([data[-1] ^ 1]))
        store.store("a", b"old")
        with pytest.raises(Changed):
            write(store, data, REPLACE._replace(if_version=1))

    def test_is_unknown_if_a_rival_may_have_written_the_same_bytes(self, data, call):
        with pytest.raises(Unavailable, match="unknown whether"):
            write(beaten(NineCalls(), call, data), data, CREATE)

    def test_is_repeated_if_the_old_version_had_the_same_bytes(self, data, call):
        store = NineCalls()
        store.store("a", data)
        store.before[call].append(lost())
        write(store, data, REPLACE._replace(if_version=1))
        assert store.head("a").version == 2

    def test_is_unknown_if_the_store_stays_away(self, data, call):
        store = WithIds()
        store.after[call].append(lost())
        store.before["id"] += [lost()] * 10_000
        with pytest.raises(Unavailable, match="unknown whether"):
            write(store, data, CREATE)

    def test_is_a_success_if_the_attempt_lands_late(self, data, call):
        store, ids = WithIds(), []
        store.after[call].append(lambda: (ids.append(store.objects.pop("a")), fail()))
        store.before[call] += [None, lambda: store.objects.update(a=ids[0])]
        write(store, data, CREATE)
        assert content(store) == data


def fail():
    raise lost()


def test_five_calls_repeat_a_plain_write_without_reading_it_back():
    store = FiveCalls()
    store.after["put"].append(lost())
    write(store, SMALL)
    assert store.calls == {"put": 2}


def test_an_account_that_cannot_look_still_writes():
    store = WithIds()
    store.before["put"].append(lost())
    store.before["id"].append(PermissionDenied("it may only write"))
    write(store, SMALL)
    assert content(store) == SMALL


def test_a_request_of_the_stores_own_is_published_once():
    store = WithIds()
    store.after["put"].append(lost())
    publish(store, "a", CREATE, lambda options: store.put("a", SMALL, options))
    assert store.calls["put"] == 1
