import base64
import hashlib
import random

import pytest

UPLOAD = "/upload/storage/v1/b/data/o"
CHUNK = 256 << 10
DATA = random.Random(0).randbytes(2 * CHUNK + 5)
SIZE = len(DATA)
WRONG_HASHES = [("crc32c", "crc32c", "AAAAAA=="), ("md5", "md5Hash", "A" * 22 + "==")]


@pytest.fixture
def start(http):
    def start(query="", **options):
        reply = http("POST", f"{UPLOAD}?uploadType=resumable&name=a{query}", **options)
        return reply.headers["Location"]

    return start


@pytest.fixture
def send(http):
    def send(url, first, stop, total="*", headers=None):
        span = f"{first}-{stop - 1}" if stop else "*"
        headers = {"Content-Range": f"bytes {span}/{total}", **(headers or {})}
        return http("PUT", url, data=DATA[first:stop], headers=headers)

    return send


@pytest.mark.parametrize("checksum", ["crc32c", "md5"])
@pytest.mark.parametrize("size", [0, 1, 3 << 20, (8 << 20) + 1])
def test_the_client_uploads_and_verifies_any_size(bucket, size, checksum):
    data = random.Random(size).randbytes(size)
    bucket.blob("a").upload_from_string(data, "model/weights", checksum=checksum)
    blob = bucket.get_blob("a")
    assert (blob.size, blob.content_type) == (size, "model/weights")
    assert blob.download_as_bytes(checksum=checksum) == data


@pytest.mark.parametrize("size", [0, 2 * CHUNK, SIZE])
def test_the_client_streams_a_file_of_unknown_size(bucket, size):
    with bucket.blob("a").open("wb", chunk_size=CHUNK) as file:
        file.write(DATA[:size])
    assert bucket.blob("a").download_as_bytes() == DATA[:size]


@pytest.mark.parametrize("data", [b"\r\n", b"\r", b"\n\nx\n", b"\r\n--x--\r\n"])
def test_multipart_keeps_bytes_that_look_like_framing(put, data):
    assert put("a", data).download_as_bytes() == data


def test_multipart_may_use_bare_line_feeds(http, bucket):
    body = b'--b\nContent-Type: application/json\n\n{"name": "a"}\n--b\n\nx\r\n--b--\n'
    headers = {"Content-Type": "multipart/related; boundary=b"}
    http("POST", f"{UPLOAD}?uploadType=multipart", data=body, headers=headers)
    assert bucket.blob("a").download_as_bytes() == b"x\r"


def test_a_large_object_has_an_md5_only_on_request(http):
    data, path = bytes(2 << 20), f"{UPLOAD}?uploadType=media&name=a"
    assert "md5Hash" not in http("POST", path, data=data).json()
    md5 = base64.b64encode(hashlib.md5(data).digest()).decode()
    assert http("POST", f"{path}&fields=md5Hash", data=data).json() == {"md5Hash": md5}


def test_only_the_last_chunk_publishes(bucket, start, send):
    url = start()
    reply = send(url, 0, 0)
    assert (reply.status_code, reply.headers.get("Range")) == (308, None)
    for reply in (send(url, 0, CHUNK), send(url, 0, 0), send(url, 0, 0, SIZE)):
        assert (reply.status_code, reply.headers["Range"]) == (308, f"bytes=0-{CHUNK - 1}")
    assert not bucket.blob("a").exists()
    assert send(url, CHUNK, SIZE, SIZE).status_code == 200
    assert bucket.blob("a").download_as_bytes() == DATA


def test_bytes_sent_again_are_kept_once(bucket, start, send):
    url = start()
    for stop in (CHUNK, 2 * CHUNK, CHUNK):
        send(url, 0, stop)
    send(url, CHUNK, SIZE, SIZE)
    assert bucket.blob("a").download_as_bytes() == DATA


def test_a_finished_upload_repeats_its_answer_and_does_not_publish_again(bucket, put, start, send):
    url = start()
    answer = send(url, 0, SIZE, SIZE).json()
    put("a", b"newer")
    assert send(url, 0, SIZE, SIZE).json() == send(url, 0, 0).json() == answer
    assert bucket.blob("a").download_as_bytes() == b"newer"


@pytest.mark.parametrize(
    ("content_range", "length"),
    [
        ("bytes 0-9/*", 10),
        (f"bytes 0-{CHUNK}/*", CHUNK + 1),
        (f"bytes {CHUNK}-{SIZE - 1}/{SIZE}", SIZE - CHUNK),
        (f"bytes 0-{SIZE}/*", SIZE + 1),
        ("bytes 0-9/10", 10),
        (f"bytes 0-{SIZE - 1}/{SIZE}", CHUNK),
        ("bytes */*", 1),
        ("0-9", 10),
    ],
    ids=["small", "unaligned", "gap", "excess", "new total", "short", "query", "malformed"],
)
def test_a_bad_chunk_is_refused_and_the_upload_goes_on(
    http, bucket, start, send, content_range, length
):
    url = start(headers={"X-Upload-Content-Length": str(SIZE)})
    reply = http("PUT", url, data=bytes(length), headers={"Content-Range": content_range})
    assert reply.status_code == 400
    send(url, 0, SIZE, SIZE)
    assert bucket.blob("a").download_as_bytes() == DATA


def test_a_cancelled_upload_cannot_publish(http, bucket, start, send):
    url = start()
    send(url, 0, CHUNK)
    assert http("DELETE", url).status_code == 499
    assert send(url, CHUNK, SIZE, SIZE).status_code == 499
    assert not bucket.blob("a").exists()


def test_a_precondition_is_checked_again_on_publishing(bucket, put, start, send):
    url = start("&ifGenerationMatch=0")
    put("a", b"first")
    assert send(url, 0, SIZE, SIZE).status_code == 412
    assert bucket.blob("a").download_as_bytes() == b"first"


@pytest.mark.parametrize(("kind", "field", "value"), WRONG_HASHES)
def test_a_wrong_checksum_keeps_the_old_object(http, bucket, put, start, send, kind, field, value):
    put("a", b"old")
    header = {"X-Goog-Hash": f"{kind}={value}"}
    multipart = f'--b\r\n\r\n{{"{field}": "{value}"}}\r\n--b\r\n\r\nnew\r\n--b--'
    related = {"Content-Type": "multipart/related; boundary=b"}
    for reply in (
        http("POST", f"{UPLOAD}?uploadType=media&name=a", data=b"new", headers=header),
        http("POST", f"{UPLOAD}?uploadType=multipart&name=a", data=multipart, headers=related),
        send(start(), 0, SIZE, SIZE, header),
        send(start(json={field: value}), 0, SIZE, SIZE),
    ):
        assert reply.status_code == 400
        assert "doesn't match" in reply.json()["error"]["message"]
    assert bucket.blob("a").download_as_bytes() == b"old"
