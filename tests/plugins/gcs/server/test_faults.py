import contextlib
import time

import pytest
import requests

from modfs_gcs.server import Server

KIB = 1024
DATA = bytes(range(256)) * 4 * KIB
OBJECTS = "/storage/v1/b/data/o"
MEDIA = f"{OBJECTS}/a?alt=media"
UPLOAD = f"/upload{OBJECTS}?name=a"


@pytest.fixture
def session(http):
    return http("POST", f"{UPLOAD}&uploadType=resumable").headers["Location"]


def test_rule_counts_only_the_requests_that_it_matches(server, http):
    server.inject(503, method="get", match="/o$", times=2, skip=1)
    paths = [OBJECTS, MEDIA, OBJECTS, OBJECTS, OBJECTS]
    assert [http("GET", path).status_code for path in paths] == [200, 404, 503, 503, 200]
    assert [record.fault for record in server.requests] == [None, None, 503, 503, None]


@pytest.mark.parametrize(("fault", "status"), [("reset", 404), ("lost-reply", 200)])
def test_only_a_lost_reply_takes_effect(server, http, fault, status):
    server.inject(fault)
    with pytest.raises(requests.ConnectionError, match="reset"):
        http("POST", UPLOAD, data=b"x")
    assert server.requests[0].status is None
    assert http("GET", MEDIA).status_code == status


@pytest.mark.parametrize("fault", ["cut", "replace"])
def test_download_is_cut_in_the_middle(server, http, put, fault):
    server.inject(fault)
    put("a", DATA)
    with pytest.raises(requests.RequestException, match=f"{len(DATA) // 2} bytes read"):
        http("GET", MEDIA)
    assert server.requests[-1].sent == len(DATA) // 2
    assert (http("GET", MEDIA).content == DATA) == (fault == "cut")


def test_stall_outlasts_the_client_or_ends_at_its_bound(server):
    server.inject("stall")
    with pytest.raises(requests.ReadTimeout):
        requests.get(server.url, timeout=0.05)
    with Server(stall=0.01) as brief:
        brief.inject("stall")
        with pytest.raises(requests.ConnectionError, match="without response"):
            requests.get(brief.url, timeout=5)


def test_flip_changes_one_byte_in_either_direction(server, http, put):
    def wrong_bytes():
        return sum(a != b for a, b in zip(http("GET", MEDIA).content, b"abcde", strict=True))

    put("a", b"abcde")
    server.inject("flip")
    assert [wrong_bytes(), wrong_bytes()] == [1, 0]
    server.inject("flip", times=2)
    with pytest.raises(Exception, match="match calculated CRC32C"):
        put("a", b"z")
    http("POST", UPLOAD, data=b"abcde")
    assert wrong_bytes() == 1


def test_partly_kept_chunk_can_be_resumed(server, http, session):
    server.inject("partial")
    half = len(DATA) // 2
    reply = http("PUT", session, data=DATA)
    assert (reply.status_code, reply.headers["Range"]) == (308, f"bytes=0-{half - 1}")
    rest = {"Content-Range": f"bytes {half}-{len(DATA) - 1}/{len(DATA)}"}
    http("PUT", session, data=DATA[half:], headers=rest)
    assert http("GET", MEDIA).content == DATA


def test_expired_upload_stays_gone_and_its_id_is_not_logged(server, http, session):
    server.inject("expire")
    assert [http("PUT", session, data=b"x").status_code for _ in range(2)] == [410, 410]
    assert server.requests[-1].target.endswith("upload_id=***")
    server.requests.clear()
    assert not server.requests


def test_empty_pages_lose_no_name(server, bucket, put):
    for name in "abc":
        put(name)
    server.inject("empty-page")
    server.inject("empty-page", skip=1)
    assert [blob.name for blob in bucket.list_blobs(page_size=2)] == ["a", "b", "c"]
    assert [record.fault for record in server.requests[3:]] == ["empty-page", None] * 2


def test_random_faults_follow_the_seed_and_spare_what_has_no_checksum():
    def faults(seed):
        with Server(["data"], fault_rate=0.5, seed=seed, stall=0) as server:
            while not any(record.status == 200 for record in server.requests):
                with contextlib.suppress(requests.RequestException):
                    requests.post(server.url + UPLOAD, data=b"abcdef")
            server.requests.clear()
            for _ in range(50):
                with contextlib.suppress(requests.RequestException):
                    requests.get(server.url + MEDIA, headers={"Range": "bytes=1-4"})
            return [record.fault for record in server.requests]

    drawn = faults(1)
    assert drawn == faults(1) != faults(2)
    assert 15 < drawn.count(None) < 35
    assert {fault for fault in drawn if isinstance(fault, str)} == {"reset", "stall", "cut"}


def test_latency_and_bandwidth_hold_back_both_directions():
    with Server(["data"], latency=0.05, bandwidth=len(DATA) * 20) as server:
        for method, path, body in [("POST", UPLOAD, DATA), ("GET", MEDIA, None)]:
            start = time.monotonic()
            reply = requests.request(method, server.url + path, data=body)
            assert time.monotonic() - start >= 0.1
        assert reply.content == DATA


@pytest.mark.parametrize("option", ["latency", "bandwidth", "fault_rate", "stall"])
def test_senseless_settings_are_refused(option):
    with pytest.raises(ValueError, match=option):
        Server(**{option: -1})


@pytest.mark.parametrize("fault", [200, "rest"])
def test_unknown_fault_is_refused(server, fault):
    with pytest.raises(ValueError, match="lost-reply"):
        server.inject(fault)


def test_outage_refuses_everything_until_it_ends_and_usage_counts_objects(server, http):
    http("POST", f"{UPLOAD}&uploadType=media", data=DATA)
    with server.outage():
        assert [http(method, MEDIA).status_code for method in ("GET", "DELETE")] == [503, 503]
    assert http("GET", MEDIA).content == DATA
    assert server.usage() == len(DATA)
