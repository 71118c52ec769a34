"""Copies on the server."""

import errno
import os

import pytest

import modfs
from modfs.abi import WriteMode, WriteOptions
from modfs.errors import AlreadyExists, Changed, Error, Internal, PermissionDenied, Unavailable
from modfs.files.location import locate
from modfs.object_store import FileRange, crc32c
from modfs_s3 import copying, writing
from modfs_s3.client import md5_of
from tests.plugins.s3.buckets import (
    FINISH,
    LARGE,
    MIB,
    PART,
    PUT,
    SMALL,
    after,
    refuses,
    without,
)
from tests.servers.faults import fails, loses_reply
from tests.servers.relay import Relay


@pytest.fixture
def in_parts(monkeypatch):
    monkeypatch.setattr(copying, "LARGEST_WHOLE", 0)
    monkeypatch.setattr(copying, "SMALLEST_IN_PARTS", 5 * MIB)
    monkeypatch.setattr(copying, "_PART_SIZE", 5 * MIB)


def copy(bucket, mode=WriteMode.REPLACE, progress=lambda count: None):
    source, target = locate(bucket / "source"), locate(bucket / "copy")
    target.change(
        target.fs.copy_from, source.fs, source.path, target.path, WriteOptions(mode), progress
    )


def carried_bytes(relay):
    return relay.seen(r"GET [^?]*$") or [request for request in relay.seen("PUT") if request.body]


def test_copy_between_buckets_is_pinned_and_carries_no_byte(make_bucket, relay):
    here, there = make_bucket(), make_bucket()
    version = here.plant("a", ContentEncoding="gzip", ContentType="a/b", Metadata={"by": "me"})
    modfs.copy(here / "a", there / "b")
    modfs.copy(here / "a", there / "b.html")
    assert not carried_bytes(relay)
    assert {r.header("x-amz-copy-source-if-match") for r in relay.seen(PUT)} == {version}
    found = there.boto("head_object", Key="b")
    assert (found["ContentEncoding"], found["ContentType"]) == ("gzip", "a/b")
    assert (found["Metadata"]["by"], there.content("b")) == ("me", SMALL)
    assert there.boto("head_object", Key="b.html")["ContentType"] == "text/html"


def test_copy_to_another_endpoint_goes_through_the_client(bucket, make_bucket, server):
    bucket.plant("file")
    with Relay(server.url) as other:
        modfs.copy(bucket / "file", (there := make_bucket(endpoint=other.url)) / "file")
    assert [request.body for request in other.seen(PUT)] == [there.content("file")] == [SMALL]


def test_denied_copy_goes_through_the_client_only_between_buckets(bucket, make_bucket, relay):
    bucket.plant("file")
    relay.on(PUT, fails(403))
    modfs.copy(bucket / "file", (there := make_bucket()) / "file")
    assert there.content("file") == SMALL
    relay.on(PUT, fails(403))
    with pytest.raises(PermissionDenied):
        modfs.copy(bucket / "file", bucket / "copy")


def test_rename_whose_reply_is_lost_copies_once(make_bucket, relay):
    bucket = make_bucket(conditional_delete=False)
    bucket.plant("old")
    relay.on(PUT, refuses(200, "InternalError"), loses_reply())
    modfs.rename(bucket / "old", bucket / "new")
    assert (len(relay.seen(PUT)), bucket.keys(), bucket.content("new")) == (2, ["new"], SMALL)


def test_source_that_goes_during_a_copy_is_changed(bucket, relay):
    bucket.plant("source")
    relay.on(PUT, after(lambda: bucket.boto("delete_object", Key="source")))
    with pytest.raises(Changed, match="source"):
        copy(bucket)


def test_large_copy_goes_in_parts_and_reports_each_byte_once(bucket, relay, in_parts):
    bucket.plant("source", LARGE)
    relay.on(PART, loses_reply())
    relay.on(FINISH, loses_reply())
    copy(bucket, progress=(counts := []).append)
    assert not carried_bytes(relay)
    assert (sorted(counts), len(relay.seen(FINISH))) == ([1000, 5 * MIB], 1)
    assert bucket.content("copy") == LARGE


def test_large_copy_never_mixes_two_versions(bucket, relay, in_parts):
    bucket.plant("source", LARGE)
    bucket.configure(concurrency=1)
    careless = without("x-amz-copy-source-if-match")
    relay.on(PART, careless, lambda *sent: bucket.plant("source", LARGE[::-1]) and careless(*sent))
    with pytest.raises(Changed):
        copy(bucket)
    assert (bucket.keys(), bucket.uploads()) == (["source"], [])


def test_large_copy_that_fails_leaves_nothing(bucket, relay, in_parts):
    bucket.plant("source", LARGE)
    with pytest.raises(Internal, match="ZeroDivision"):
        copy(bucket, progress=lambda count: 1 / 0)
    relay.on(PART, refuses(404, "NoSuchUpload"))
    with pytest.raises(Unavailable, match="again"):
        copy(bucket)
    assert (bucket.keys(), bucket.uploads()) == (["source"], [])


@pytest.mark.parametrize("data", [b"", SMALL, LARGE], ids=len)
def test_copy_in_mode_x_replaces_nothing(trusting, monkeypatch, data):
    monkeypatch.setattr(copying, "SMALLEST_IN_PARTS", 5 * MIB)
    trusting.plant("source", data), trusting.plant("copy", b"old")
    with pytest.raises(AlreadyExists):  # Though moto, like MinIO, ignores a condition on a copy.
        copy(trusting, WriteMode.CREATE)
    assert (trusting.content("copy"), trusting.uploads()) == (b"old", [])


def test_local_file_is_sent_from_the_disk_with_its_checksums(bucket, relay, tmp_path):
    (local := tmp_path / "local").write_bytes(LARGE)
    relay.on(PART, fails(500))
    modfs.copy(local, bucket / "copy")
    assert bucket.content("copy") == LARGE
    for part in relay.seen(PART):
        crc, md5 = crc32c.encode(crc32c.extend(0, part.body)), md5_of(part.body)
        assert part.header("x-amz-checksum-crc32c") == crc or part.header("Content-MD5") == md5


@pytest.mark.parametrize("number", [errno.EIO, errno.ECONNRESET])
def test_local_file_that_fails_as_it_is_sent_is_named(bucket, tmp_path, monkeypatch, number):
    def fails_to_read(*arguments):
        raise OSError(number, "the mount is failing")

    (local := tmp_path / "local").write_bytes(LARGE)
    bucket.configure(timeout=1, retry_deadline=1)
    monkeypatch.setattr(FileRange, "crc32c", lambda part: 0)
    monkeypatch.setattr(writing, "md5_of", lambda part: "")
    monkeypatch.setattr(os, "preadv", fails_to_read)
    with pytest.raises(Error, match="the mount is failing") as caught:
        modfs.copy(local, bucket / "copy")
    assert (caught.value.uri, bucket.keys(), bucket.uploads()) == (str(local), [], [])


def test_local_file_that_shrinks_on_its_way_is_changed(bucket, tmp_path, monkeypatch):
    def then_shrink(part, checksum=FileRange.crc32c):
        crc = checksum(part)
        local.write_bytes(b"")
        return crc

    (local := tmp_path / "local").write_bytes(LARGE)
    monkeypatch.setattr(FileRange, "crc32c", then_shrink)
    with pytest.raises(Changed, match="shrank"):
        modfs.copy(local, bucket / "copy")
    assert (bucket.keys(), bucket.uploads()) == ([], [])
