import subprocess
import sys
from xml.etree import ElementTree

import pytest

OBSTORE = """
import json, sys
from obstore.store import GCSStore

# With skip_signature alone, a write still asks the cloud's metadata address for a token.
key = {"gcs_base_url": sys.argv[1], "disable_oauth": True}
key |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
store = GCSStore(
    "data",
    base_url=sys.argv[1],
    skip_signature=True,
    service_account_key=json.dumps(key),
    client_options={"allow_http": True},
)
data = bytes(range(256)) * 50_000
store.put("d/a b", data)
store.copy("d/a b", "c")
assert store.get("c").bytes() == data
assert store.get_range("c", start=1, end=3) == data[1:3]
assert store.head("c")["size"] == len(data)
store.delete("c")
assert [item["path"] for item in store.list().collect()] == ["d/a b"]
"""


def texts(reply, path):
    return [element.text for element in ElementTree.fromstring(reply.content).findall(path)]


def test_obstore_can_use_the_server(server):
    pytest.importorskip("obstore")
    subprocess.run([sys.executable, "-c", OBSTORE, server.url], check=True, timeout=60)


def test_both_apis_see_the_same_objects(http, bucket):
    http("PUT", "/data/d%2Fa", data=b"hello")
    assert bucket.blob("d/a").download_as_bytes() == b"hello"
    assert http("GET", "/data/d/a", headers={"Range": "bytes=1-2"}).content == b"el"
    assert http("PUT", "/data/d/a", headers={"x-goog-if-generation-match": "0"}).status_code == 412
    assert http("DELETE", "/data/d/a").status_code == 204
    assert texts(http("GET", "/data/d/a"), "Code") == ["notFound"]


def test_multipart_upload_publishes_only_parts_that_were_sent(http):
    def complete(tags):
        parts = (f"<Part><PartNumber>{n}</PartNumber><ETag>{tags[n]}</ETag></Part>" for n in (1, 2))
        body = f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>"
        return http("POST", url, data=body).status_code

    url = "/data/a?uploadId=" + texts(http("POST", "/data/a?uploads"), "UploadId")[0]
    tags = {n: http("PUT", f"{url}&partNumber={n}", data=str(n)).headers["ETag"] for n in (2, 1)}
    assert complete(tags | {2: "wrong"}) == 400
    assert http("HEAD", "/data/a").status_code == 404
    assert complete(tags) == 200
    assert http("GET", "/data/a").content == b"12"


def test_listing_is_paged(http, put):
    for name in ("a&b", "d/e", "f"):
        put(name)
    url = "/data?list-type=2&delimiter=/&max-keys=2"
    first = http("GET", url)
    assert (texts(first, "*/Key"), texts(first, "*/Prefix")) == (["a&b"], ["d/"])
    last = http("GET", f"{url}&continuation-token={texts(first, 'NextContinuationToken')[0]}")
    assert (texts(last, "*/Key"), texts(last, "IsTruncated")) == (["f"], ["false"])
