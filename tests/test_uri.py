import pathlib

import pytest

import modfs
from modfs import uri
from modfs.errors import InvalidArgument


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("GS://Bucket/a b?x=1#y%20", ("gs", "Bucket", "/a b?x=1#y%20")),
        ("gs://bucket", ("gs", "bucket", "/")),
        ("file:///a/b", ("file", "", "/a/b")),
        ("/a/gs://b", ("file", "", "/a/gs://b")),
        ("fsspec+s3://b/k", ("fsspec+s3", "b", "/k")),
    ],
)
def test_every_character_is_part_of_the_name(text, parts):
    assert uri.parse(text) == parts


@pytest.mark.parametrize(
    ("path", "clean"), [("/a//b/./c/", "/a/b/c"), ("/a/../../b", "/b"), ("/..", "/")]
)
def test_cleaning_never_climbs_out(path, clean):
    assert uri.clean(path) == clean


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("", "empty"),
        ("/a\0b", "NUL"),
        (pathlib.Path("gs://b/x"), "pathlib"),
        ("my_fs://b/x", "not a scheme"),
        ("file://tmp/x", "three slashes"),
        (None, "NoneType"),
        ("/\ud800", "encoded"),
    ],
)
def test_bad_uri_is_refused_with_its_cause(bad, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (modfs.stat, modfs.makedirs):
        with pytest.raises(InvalidArgument, match=cause):
            call(bad)
    assert list(tmp_path.iterdir()) == []


def test_relative_path_may_hold_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modfs.write_bytes("12:00", b"x")
    modfs.write_bytes("./gs:/b", b"y", parents=True)
    assert modfs.glob("**") == ["12:00", "gs:", "gs:/b"]
