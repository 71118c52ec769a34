"""Files of any size, as parts that are joined at most 32 at a time."""

import errno
import json
import os
import random
import time

import pytest

import modfs
from modfs.errors import Changed, DataLoss, PermissionDenied, Unavailable
from modfs_gcs import filesystem
from modfs_gcs.writing import composite
from tests.plugins.gcs.relay import answers, refuses
from tests.servers.faults import flips_request, loses_reply, resets
from tests.servers.relay import Reply, passes

PART = 100


@pytest.fixture(autouse=True)
def tiny_parts(site, monkeypatch):
    monkeypatch.setattr(filesystem, "PART_SIZE", PART)
    site.configure(retry_delay=0.001, parallel_streams=True)


def test_by_default_a_stream_outlives_the_pruning_of_its_directory(site, monkeypatch):
    monkeypatch.setattr(filesystem, "PART_SIZE", 256 << 10)
    site.configure(parallel_streams=None)
    run = f"gs://{site.name}/run"
    with modfs.checkpoint.Manager(run, keep_last=1) as manager:
        manager.save(1, {})
        with modfs.open(f"{run}/step-1/log", "wb") as log:
            log.write(content(9000))
            log.flush()
            manager.save(2, {})
    assert modfs.read_bytes(f"{run}/step-1/log") == content(9000)


def content(parts):
    return random.Random(parts).randbytes(parts * PART - 1)


def stream(uri, data):
    with modfs.open(uri, "wb") as file:
        file.write(data)


@pytest.mark.parametrize("parts", [2, 31, 32, 33, 63, 64])
def test_any_number_of_parts_is_joined_in_order(site, parts):
    stream(site / "f", content(parts))
    assert (site.keys(), site.get("f")) == (["f"], content(parts))


@pytest.mark.parametrize("parts", [8, 9, 26, 27, 29])
def test_joins_are_joined_in_turn(site, relay, monkeypatch, parts):
    monkeypatch.setattr(composite, "_MOST_SOURCES", 3)
    stream(site / "f", content(parts))
    assert (site.keys(), site.get("f")) == (["f"], content(parts))
    assert max(len(json.loads(r.body)["sourceObjects"]) for r in relay.seen("compose")) == 3


def test_parts_are_joined_while_the_file_is_written(site):
    site.configure(concurrency=2)
    file = modfs.open(site / "f", "wb")
    file.write(content(100))
    file.flush()
    assert 0 < len(site.keys()) < 40
    file.abort()
    assert site.keys() == []


@pytest.mark.parametrize("fault", ["lost-reply", "reset"])
@pytest.mark.parametrize("position", range(3))
def test_fault_in_any_join_is_not_seen(site, monkeypatch, fault, position):
    monkeypatch.setattr(composite, "_MOST_SOURCES", 3)
    site.server.inject(fault, match="/compose", skip=position)
    stream(site / "f", content(7))
    assert [request.fault for request in site.server.requests if request.fault] == [fault]
    assert (site.keys(), site.get("f")) == (["f"], content(7))


def test_refused_join_keeps_the_old_file_and_no_parts(site, relay):
    site.put("f", b"old")
    relay.on("compose", refuses(403))
    with pytest.raises(PermissionDenied) as caught:
        stream(site / "f", content(40))
    assert caught.value.uri == site / "f"
    assert (site.keys(), site.get("f")) == (["f"], b"old")


def test_attempt_that_lands_late_does_not_replace_the_part_that_is_joined(site, relay):
    def is_delayed(request, forward):
        late.append(lambda: forward(request))
        resets(request, forward)

    def follows_it(request, forward):
        assert late.pop()().status == 412
        return forward(request)

    late = []
    relay.on("POST /upload", passes, is_delayed)
    relay.on("compose", follows_it)
    stream(site / "f", content(2))
    assert (site.keys(), site.get("f"), len(relay.seen("compose"))) == (["f"], content(2), 1)


def test_stream_whose_parts_were_deleted_publishes_nothing(site, relay):
    def sweeps(request, forward):
        site.google.delete_blob(site.keys()[0])
        return forward(request)

    relay.on("compose", sweeps)
    with pytest.raises(Unavailable, match="write the file again"):
        stream(site / "f", bytearray(content(3)))
    assert site.keys() == []


def test_file_that_is_known_to_be_small_has_no_parts_and_keeps_its_md5(site, monkeypatch):
    monkeypatch.setattr(filesystem, "PART_SIZE", 256 << 10)
    modfs.write_bytes(site / "f", bytes(600_000))
    assert site.google.get_blob("f").md5_hash
    assert not [request for request in site.server.requests if "staging" in request.target]


def test_directory_is_probed_once_a_minute(site, relay, monkeypatch):
    for key in "a/1", "a/2", "b/1":
        stream(site / key, content(2))
    assert len(relay.seen("DELETE")) == 2
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 61)
    stream(site / "a/3", content(2))
    assert len(relay.seen("DELETE")) == 3


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "LARGE_FILE", 0)
    monkeypatch.setattr(filesystem, "PART_SIZE", 100_000)
    (path := tmp_path / "local").write_bytes(content(2500))
    return path


def test_local_file_is_sent_from_the_disk_and_again_after_a_fault(site, relay, local):
    relay.on("uploadType=multipart", passes, resets, resets)  # The first is the probe.
    modfs.copy(local, site / "f")
    assert (site.keys(), site.get("f"), relay.is_spent) == (["f"], content(2500), True)


def test_local_file_that_shrinks_before_a_retry_is_changed(site, relay, local):
    relay.on("uploadType=multipart", passes, loses_reply(lambda: local.write_bytes(b"")))
    with pytest.raises(Changed, match="while it was copied"):
        modfs.copy(local, site / "f")
    assert site.keys() == []


@pytest.mark.parametrize("number", [errno.EIO, errno.ECONNRESET, errno.ENOENT, errno.EEXIST])
def test_local_file_that_cannot_be_read_is_named_and_not_retried(site, local, monkeypatch, number):
    reads = []

    def fails(descriptor, buffers, offset):
        reads.append(offset)
        raise OSError(number, "the mount is failing")

    os.truncate(local, 200_000)  # A small last part would be read before its request began.
    monkeypatch.setattr(os, "preadv", fails)
    site.configure(timeout=1, retry_deadline=1)
    with pytest.raises(modfs.errors.Error, match=r"the mount is failing|was deleted") as caught:
        modfs.copy(local, site / "f")
    assert (caught.value.uri, site.keys(), len(reads)) == (str(local), [], len(set(reads)))


def flips_and_loses_reply(request, forward):
    flips_request(request, forward)


@pytest.mark.parametrize("fault", [flips_request, flips_and_loses_reply])
def test_part_that_is_damaged_on_the_way_is_sent_again(site, relay, local, fault):
    relay.on("uploadType=multipart", passes, fault)
    modfs.copy(local, site / "f")
    assert (site.keys(), site.get("f"), relay.is_spent) == (["f"], content(2500), True)


def test_parts_that_are_always_damaged_replace_nothing(site, relay, local):
    site.put("f", b"old")
    relay.on("uploadType=multipart", passes, *[flips_request] * 15)
    with pytest.raises(DataLoss, match="CRC32C") as caught:
        modfs.copy(local, site / "f")
    assert (caught.value.uri, site.keys(), site.get("f")) == (site / "f", ["f"], b"old")


def test_damaged_part_whose_reply_has_no_checksum_is_refused_by_the_join(site, relay, local):
    def hides_damage(request, forward):
        described = json.loads(flips_request(request, forward).body)
        del described["crc32c"]
        return answers(described)(request, forward)

    site.put("f", b"old")
    relay.on("uploadType=multipart", passes, hides_damage)
    with pytest.raises(DataLoss):
        modfs.copy(local, site / "f")
    assert (site.keys(), site.get("f")) == (["f"], b"old")


def test_part_that_is_redirected_is_summed_once(site, relay, local):
    relay.on(
        "uploadType=multipart",
        passes,
        lambda request, forward: Reply(307, b"", {"Location": request.path}),
    )
    modfs.copy(local, site / "f")
    assert (site.get("f"), len(relay.seen("DELETE"))) == (content(2500), 1)  # That is the probe.
