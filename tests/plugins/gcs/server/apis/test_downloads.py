import gzip
from email.utils import parsedate_to_datetime

import pytest

MEDIA = "/download/storage/v1/b/data/o/a?alt=media"


@pytest.mark.parametrize("path", [MEDIA, MEDIA.removeprefix("/download")])
def test_a_download_describes_the_stored_object(http, put, path):
    blob = put("a", b"123456789")
    reply = http("GET", path)
    assert reply.content == b"123456789"
    assert reply.headers["x-goog-hash"] == "crc32c=4waSgw==,md5=JfnnlDI7RTiF9RgfG2JNCw=="
    assert reply.headers["x-goog-generation"] == str(blob.generation)
    assert reply.headers["x-goog-stored-content-length"] == "9"
    assert reply.headers["x-goog-stored-content-encoding"] == "identity"
    modified = parsedate_to_datetime(reply.headers["Last-Modified"])
    assert modified == blob.updated.replace(microsecond=0)


@pytest.mark.parametrize(
    ("span", "status", "content_range", "data"),
    [
        ("0-0", 206, "bytes 0-0/10", b"0"),
        ("2-4", 206, "bytes 2-4/10", b"234"),
        ("7-", 206, "bytes 7-9/10", b"789"),
        ("8-99", 206, "bytes 8-9/10", b"89"),
        ("-2", 206, "bytes 8-9/10", b"89"),
        ("-99", 206, "bytes 0-9/10", b"0123456789"),
        ("4-2", 200, None, b"0123456789"),
        ("x", 200, None, b"0123456789"),
    ],
)
def test_a_range_gives_its_bytes(http, put, span, status, content_range, data):
    put("a", b"0123456789")
    reply = http("GET", MEDIA, headers={"Range": f"bytes={span}"})
    assert (reply.status_code, reply.headers.get("Content-Range")) == (status, content_range)
    assert reply.content == data


@pytest.mark.parametrize(("size", "start"), [(0, 0), (3, 3), (3, 4)])
def test_a_range_from_the_end_or_past_it_is_416(http, put, size, start):
    put("a", bytes(size))
    reply = http("GET", MEDIA, headers={"Range": f"bytes={start}-"})
    assert (reply.status_code, reply.headers["Content-Range"]) == (416, f"bytes */{size}")


def test_gzip_is_inflated_and_ranges_ignored_unless_the_request_accepts_it(http, put):
    text = b"text" * 100
    stored = gzip.compress(text)
    blob = put("a", stored, content_encoding="gzip")
    reply = http("GET", MEDIA, headers={"Accept-Encoding": "identity", "Range": "bytes=0-3"})
    assert (reply.status_code, reply.content) == (200, text)
    assert "Content-Encoding" not in reply.headers
    assert reply.headers["x-goog-stored-content-length"] == str(len(stored))
    assert blob.download_as_bytes(raw_download=True, start=0, end=3) == stored[:4]
    assert blob.download_as_bytes() == text


def test_no_transform_keeps_gzip_as_stored(http, put):
    put("a", gzip.compress(b"text"), content_encoding="gzip", cache_control="no-transform")
    reply = http("GET", MEDIA, headers={"Accept-Encoding": "identity"})
    assert reply.headers["Content-Encoding"] == "gzip"
