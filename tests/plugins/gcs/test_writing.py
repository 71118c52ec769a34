import logging
import random
import subprocess
import sys
import traceback

import pytest

import modfs
from modfs.abi import WriteMode
from modfs.errors import AlreadyExists, DataLoss, InvalidArgument, NotFound, Unavailable
from modfs.files.location import locate
from modfs.threads import map_in_threads
from modfs_gcs import writer
from tests.plugins.gcs.relay import (
    drops_request,
    flips_request,
    keeps,
    loses_reply,
    passes,
    refuses,
)

KIB, MIB = 1024, 1024 * 1024
DATA = random.Random(0).randbytes(3 * MIB + 17)
SMALL = DATA[:5000]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_SIZE", MIB)


def write(uri, data, mode=WriteMode.REPLACE, piece=128 * KIB):
    with locate(uri).open_write(mode) as file:
        for start in range(0, len(data), piece):
            file.write(memoryview(data)[start : start + piece])


def append(uri, data):
    with modfs.open(uri, "ab") as file:
        file.write(data)


def test_small_write_is_one_request(site, relay):
    modfs.write_bytes(site / "file", SMALL)
    assert site.get("file") == SMALL
    assert len(relay.requests) == 1


@pytest.mark.parametrize("size", [0, MIB, MIB + 1, 2 * MIB, len(DATA)])
@pytest.mark.parametrize("piece", [100_003, MIB, MIB + 5, len(DATA)])
def test_googles_client_reads_what_was_written(site, size, piece):
    write(site / "file", DATA[:size], piece=piece)
    assert site.get("file") == DATA[:size]


def test_bytes_leave_before_commit_and_abort_cancels_them(site, relay):
    site.put("file", b"old")
    file = locate(site / "file").open_write()
    file.write(memoryview(DATA))
    file.sync()
    assert sum(len(request.body) for request in relay.seen("PUT")) == 3 * MIB
    file.abort()
    assert len(relay.seen("DELETE .*upload_id")) == 1
    assert site.get("file") == b"old"


@pytest.mark.parametrize("kept", [0, 256 * KIB])
@pytest.mark.parametrize("chunk", range(4))
def test_partly_kept_chunk_is_sent_again(site, relay, chunk, kept):
    data = DATA + bytes(512 * KIB)
    relay.on("PUT", *[passes] * chunk, keeps(kept))
    write(site / "file", data)
    assert site.get("file") == data
    assert relay.is_spent


@pytest.mark.parametrize("fault", [drops_request, loses_reply(), refuses(503)])
@pytest.mark.parametrize("chunk", [0, 1, 3])
def test_upload_resumes_where_the_server_says(site, relay, chunk, fault):
    relay.on("PUT", *[passes] * chunk, fault)
    write(site / "file", DATA, WriteMode.CREATE)
    assert site.get("file") == DATA
    assert relay.is_spent


def test_expired_upload_starts_again_while_its_bytes_are_at_hand(site, relay):
    relay.on("PUT", refuses(410))
    write(site / "file", DATA)
    assert site.get("file") == DATA


def test_upload_that_expires_later_keeps_the_old_content(site, relay):
    site.put("file", b"old")
    relay.on("PUT", passes, refuses(410))
    with pytest.raises(Unavailable, match="write the file again"):
        write(site / "file", DATA)
    assert site.get("file") == b"old"


def test_damaged_chunk_is_refused_before_it_replaces_anything(site, relay):
    site.put("file", b"old")
    relay.on("PUT", flips_request)
    with pytest.raises(DataLoss):
        write(site / "file", DATA)
    assert site.get("file") == b"old"


def test_damaged_small_write_is_sent_again(site, relay):
    relay.on("POST", flips_request)
    write(site / "file", SMALL)
    assert site.get("file") == SMALL


@pytest.mark.parametrize("data", [SMALL, DATA], ids=["small", "large"])
def test_create_loses_to_an_object_that_came_meanwhile(site, data):
    file = locate(site / "file").open_write(WriteMode.CREATE)
    file.write(memoryview(data))
    site.put("file", b"theirs")
    with pytest.raises(AlreadyExists):
        file.commit()
    assert site.get("file") == b"theirs"


@pytest.mark.parametrize("mode", WriteMode)
def test_write_whose_reply_is_lost_succeeds_once(site, relay, mode):
    relay.on("POST", loses_reply())
    write(site / "file", SMALL, mode)
    assert site.get("file") == SMALL
    assert len(relay.seen("POST")) == 1


def test_lost_refusal_of_a_create_is_not_taken_for_success(site, relay):
    site.put("file", SMALL)
    relay.on("POST", loses_reply())
    with pytest.raises(AlreadyExists):
        write(site / "file", SMALL, WriteMode.CREATE)


def test_outcome_that_cannot_be_learnt_is_reported_as_unknown(site, relay):
    site.configure(retry_deadline=0.1)
    relay.on("POST", loses_reply())
    relay.always("GET", refuses(503))
    with pytest.raises(Unavailable, match="unknown whether"):
        write(site / "file", SMALL)


def test_remove_whose_reply_is_lost_spares_a_later_object(site, relay):
    site.put("file", b"old")
    relay.on("DELETE", loses_reply(then=lambda: site.put("file", b"new")))
    modfs.remove(site / "file")
    assert site.get("file") == b"new"


def test_remove_of_nothing_is_not_found_on_a_bad_network(site, relay):
    relay.on("", loses_reply())
    with pytest.raises(NotFound):
        modfs.remove(site / "file")


@pytest.mark.parametrize("fault", [passes, drops_request, loses_reply()])
def test_rename_is_one_step_on_the_server(site, relay, fault):
    site.put("a", SMALL)
    site.put("b", b"old")
    relay.on("moveTo", fault)
    modfs.rename(site / "a", site / "b")
    assert (site.keys(), site.get("b")) == (["b"], SMALL)
    assert relay.is_spent
    assert not relay.seen("DELETE|alt=media|upload")


@pytest.mark.parametrize("fault", [passes, drops_request, loses_reply()])
def test_copy_between_buckets_moves_no_bytes_through_the_client(site, new_site, relay, fault):
    other = new_site()
    site.put("a", DATA)
    relay.on("rewriteTo", fault)
    modfs.copy(site / "a", other / "b")
    assert other.get("b") == DATA
    assert relay.is_spent
    assert not relay.seen("alt=media|upload")


def test_copy_follows_rewrite_tokens(site, relay):
    def one_mebibyte(request, forward):
        request.path += f"&maxBytesRewrittenPerCall={MIB}"
        return forward(request)

    site.put("a", DATA)
    relay.always("rewriteTo", one_mebibyte)
    modfs.copy(site / "a", site / "b")
    assert site.get("b") == DATA
    assert len(relay.seen("rewriteToken")) == 3


def test_flush_publishes_an_append_and_keeps_the_metadata(site):
    site.google.blob("log").upload_from_string(b"0", content_type="text/csv")
    with modfs.open(site / "log", "ab") as file:
        file.write(b"1")
        file.flush()
        assert site.get("log") == b"01"
        file.write(DATA)
    assert site.get("log") == b"01" + DATA
    assert site.keys() == ["log"]
    assert site.google.get_blob("log").content_type == "text/csv"


def test_racing_appenders_lose_nothing(site):
    map_in_threads(lambda n: append(site / "log", bytes([n])), range(6), 6)
    assert sorted(site.get("log")) == list(range(6))
    assert site.keys() == ["log"]


@pytest.mark.parametrize("later", [b"", b"2"])
def test_append_whose_reply_is_lost_is_added_once(site, relay, later):
    site.put("log", b"0")
    relay.on("compose", loses_reply(then=lambda: append(site / "log", later)))
    append(site / "log", b"1")
    assert site.get("log") == b"01" + later


def test_failed_append_leaves_no_part(site, relay):
    site.put("log", b"0")
    relay.on("compose", refuses(403))
    with pytest.raises(PermissionError):
        append(site / "log", b"1")
    assert (site.keys(), site.get("log")) == (["log"], b"0")


def test_append_works_on_the_longest_name(site):
    key = "d" * 1022 + "/f"
    append(site / key, b"1")
    assert (site.keys(), site.get(key)) == ([key], b"1")


@pytest.mark.parametrize(
    "key", ["é" * 513, "a\nb", "a\rb", "\udc80", ".modfs-staging-" + "0" * 32], ids=range(5)
)
def test_name_that_cannot_be_stored_is_refused_without_a_request(site, relay, key):
    with pytest.raises(InvalidArgument):
        modfs.write_bytes(site / key, b"")
    assert not relay.requests


def test_upload_url_reaches_no_message_and_no_log(site, relay, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    relay.on("PUT", drops_request, lambda request, _: refuses(400, request.path)(request, None))
    with pytest.raises(InvalidArgument) as caught:
        write(site / "file", DATA)
    secret = relay.seen("PUT")[0].path.partition("upload_id=")[2].partition("&")[0]
    assert "PUT" in caplog.text
    assert secret not in caplog.text + "".join(traceback.format_exception(caught.value))


def test_large_write_works_while_the_interpreter_exits(site):
    script = f"""
import atexit, modfs

@atexit.register
def save():
    with modfs.open({site / "file"!r}, "wb") as file:
        for _ in range(20):
            file.write(bytes({MIB}))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert site.google.get_blob("file").size == 20 * MIB
