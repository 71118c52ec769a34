import pytest

NAMES = ["a", "a-b", "a/", "a//x", "a/b", "a/c/d", "a/c/e", "a0", "b/\U0010ffffz", "\uffff", "😀"]


@pytest.mark.parametrize("page_size", [1, 2, None])
@pytest.mark.parametrize(
    ("query", "items", "prefixes"),
    [
        ({}, sorted(NAMES, key=str.encode), []),
        ({"prefix": "a/c"}, ["a/c/d", "a/c/e"], []),
        ({"prefix": "b/"}, ["b/\U0010ffffz"], []),
        ({"prefix": "c"}, [], []),
        ({"delimiter": "/"}, ["a", "a-b", "a0", "\uffff", "😀"], ["a/", "b/"]),
        ({"prefix": "a/", "delimiter": "/"}, ["a/", "a/b"], ["a//", "a/c/"]),
        ({"prefix": "a/c", "delimiter": "/d"}, ["a/c/e"], ["a/c/d"]),
        ({"start_offset": "a/b", "end_offset": "a0"}, ["a/b", "a/c/d", "a/c/e"], []),
        (
            {"prefix": "a", "delimiter": "/", "include_trailing_delimiter": True},
            ["a", "a-b", "a/", "a0"],
            ["a/"],
        ),
    ],
)
def test_a_listing_is_the_same_at_any_page_size(bucket, put, query, items, prefixes, page_size):
    for name in reversed(NAMES):
        put(name)
    pages = list(bucket.list_blobs(page_size=page_size, **query).pages)
    assert [blob.name for page in pages for blob in page] == items
    assert [prefix for page in pages for prefix in page.prefixes] == prefixes


def test_a_page_holds_a_thousand_at_most(http):
    for number in range(1001):
        http("POST", f"/upload/storage/v1/b/data/o?uploadType=media&name={number:04}")
    first = http("GET", "/storage/v1/b/data/o?maxResults=5000").json()
    assert len(first["items"]) == 1000
    http("DELETE", "/storage/v1/b/data/o/0000")
    last = http("GET", "/storage/v1/b/data/o", params={"pageToken": first["nextPageToken"]}).json()
    assert [item["name"] for item in last["items"]] == ["1000"]
    assert "nextPageToken" not in last


def test_an_empty_listing_has_no_items_key(http):
    assert http("GET", "/storage/v1/b/data/o").json() == {"kind": "storage#objects"}


def test_a_reply_holds_only_the_fields_asked_for(http, put):
    put("a", b"x", metadata={"k": "v", "other": "w"})
    put("b")
    reply = http("GET", "/storage/v1/b/data/o?maxResults=1&fields=items(metadata/k,size),kind")
    item = {"metadata": {"k": "v"}, "size": "1"}
    assert reply.json() == {"items": [item], "kind": "storage#objects"}
