import gzip
import random

import google_crc32c
import pytest

import modfs
from modfs.errors import Changed, DataLoss, Unavailable
from modfs.files.location import locate
from modfs_gcs import crc32c, download
from tests.plugins.gcs.relay import cuts_reply, flips_reply, refuses

KIB, MIB = 1024, 1024 * 1024
DATA = random.Random(0).randbytes(3 * MIB + 17)
MEDIA = "alt=media"


@pytest.fixture
def uri(site):
    site.put("file", DATA)
    return site / "file"


def read(file, offset, size):
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: file.read_into(offset, buffer)])


def ranges(relay):
    return [request.headers.get("Range") for request in relay.seen(MEDIA)]


@pytest.mark.parametrize("cut", [0, 1, 255, 4096, len(DATA) - 1, len(DATA)])
def test_checksums_of_ranges_combine_into_that_of_the_whole(cut):
    first, second = (google_crc32c.value(part) for part in (DATA[:cut], DATA[cut:]))
    assert crc32c.combine(first, second, len(DATA) - cut) == google_crc32c.value(DATA)


def test_stat_agrees_with_googles_client(site, uri):
    blob, stat = site.google.get_blob("file"), modfs.stat(uri)
    assert (stat.size, stat.version) == (len(DATA), blob.generation)
    assert stat.checksum == ("crc32c", f"{google_crc32c.value(DATA):08x}")
    assert stat.mtime_ns / 1e9 == pytest.approx(blob.updated.timestamp(), abs=1e-3)


def test_repeated_stat_is_no_request(relay, uri):
    assert modfs.stat(uri) == modfs.stat(uri)
    assert len(relay.requests) == 1


@pytest.mark.parametrize("data", [b"", b"small"])
def test_small_read_is_one_request(site, relay, data):
    site.put("file", data)
    assert modfs.read_bytes(site / "file") == data
    assert len(relay.requests) == 1


def test_range_is_one_request_even_past_the_end(relay, uri):
    assert modfs.read_bytes(uri, 5, 10) == DATA[5:15]
    assert locate(uri).read_bytes(len(DATA) - 3, 10) == DATA[-3:]
    assert locate(uri).read_bytes(len(DATA)) == b""
    assert len(relay.requests) == 3


def test_large_read_is_split_into_ranges(relay, uri, monkeypatch):
    monkeypatch.setattr(download, "RANGE_SIZE", MIB)
    assert modfs.read_bytes(uri) == DATA
    assert len(relay.requests) == 4


def test_isolated_reads_fetch_no_extra(relay, uri):
    file = locate(uri).open_read()
    for offset in (0, 5000, 100):
        assert read(file, offset, 8) == DATA[offset : offset + 8]
    assert ranges(relay) == ["bytes=0-7", "bytes=5000-5007", "bytes=100-107"]


def test_copy_loop_does_not_spend_a_request_on_each_piece(relay, uri, tmp_path):
    modfs.copy(uri, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == DATA
    assert len(relay.seen(MEDIA)) <= 3


def test_any_mix_of_reads_gives_the_right_bytes(uri):
    file, rng, offset = locate(uri).open_read(), random.Random(1), 0
    for _ in range(200):
        offset = rng.choice([offset, offset, max(offset - 999, 0), rng.randrange(len(DATA))])
        size = rng.choice([1, 1000, 200 * KIB])
        assert read(file, offset, size) == DATA[offset : offset + size]
        offset += size


@pytest.mark.parametrize("admitting", [False, True])
def test_short_reply_is_resumed_at_its_offset_on_the_same_generation(relay, uri, admitting):
    file = locate(uri).open_read()
    relay.on(MEDIA, cuts_reply(MIB, admitting=admitting))
    assert read(file, 0, len(DATA)) == DATA
    assert ranges(relay)[1:] == [f"bytes={MIB}-{len(DATA) - 1}"]
    assert len(relay.seen(f"generation={file.stat.version}")) == 2


def test_reply_that_stays_short_is_not_the_end_of_the_file(site, relay, uri):
    site.configure(retry_deadline=0.1)
    relay.always(MEDIA, cuts_reply(0, admitting=True))
    with pytest.raises(Unavailable, match=f"interrupted at byte 0 of {len(DATA)}"):
        modfs.read_bytes(uri)


def test_reader_of_a_replaced_object_raises_changed(site, uri):
    file = locate(uri).open_read()
    site.put("file", b"new")
    with pytest.raises(Changed):
        read(file, 0, 3)


def test_read_bytes_starts_again_when_the_object_is_replaced(site, relay, uri):
    def replace_and_cut(request, forward):
        reply = cuts_reply(MIB)(request, forward)
        site.put("file", b"new")
        return reply

    relay.on(MEDIA, replace_and_cut)
    assert modfs.read_bytes(uri) == b"new"


def test_whole_read_that_was_damaged_on_the_way_is_fetched_again(relay, uri):
    relay.on(MEDIA, flips_reply)
    assert modfs.read_bytes(uri) == DATA
    assert relay.is_spent


def test_lasting_damage_is_data_loss(relay, uri):
    relay.always(MEDIA, flips_reply)
    with pytest.raises(DataLoss, match="CRC32C"):
        modfs.read_bytes(uri)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)])
def test_pieces_that_add_up_to_the_object_are_checked(relay, uri, order):
    file = locate(uri).open_read()
    relay.on(MEDIA, flips_reply)
    with pytest.raises(DataLoss):
        b"".join(read(file, index * MIB, MIB) for index in order)


def test_gzip_object_reads_as_its_stored_bytes(site):
    stored = gzip.compress(b"text " * 1000)
    blob = site.google.blob("file")
    blob.content_encoding = "gzip"
    blob.upload_from_string(stored)
    modfs.copy(site / "file", site / "copy")
    assert site.google.get_blob("copy").content_encoding == "gzip"
    assert modfs.stat(site / "file").size == len(stored)
    assert modfs.read_bytes(site / "file") == modfs.read_bytes(site / "copy") == stored
    assert modfs.read_bytes(site / "file", 3, 9) == stored[3:12]


def test_server_that_ignores_ranges_still_gives_the_right_bytes(relay, uri):
    def ignore_range(request, forward):
        del request.headers["Range"]
        return forward(request)

    relay.on(MEDIA, ignore_range)
    assert modfs.read_bytes(uri, 2 * MIB + 1, 9) == DATA[2 * MIB + 1 :][:9]


def test_download_that_names_no_generation_is_still_pinned(site, relay, uri):
    def drop_generation(request, forward):
        reply = forward(request)
        reply.headers = {k: v for k, v in reply.headers.items() if "generation" not in k.lower()}
        return reply

    relay.on(MEDIA, drop_generation)
    assert modfs.read_bytes(uri) == DATA
    assert relay.seen(f"generation={site.google.get_blob('file').generation}")


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_passing_failures_are_retried(relay, uri, status):
    relay.on(MEDIA, refuses(status))
    assert modfs.read_bytes(uri, 0, 4) == DATA[:4]
    assert relay.is_spent
