"""Credentials, endpoints, options, errors and secrets."""

import json
import logging
import os
import pickle
import re
import ssl
import sys
import traceback
from datetime import UTC, datetime, timedelta

import pytest

import modfs
from modfs import Capability, errors
from modfs.files.location import locate
from modfs_s3.options import Options
from tests.network.loopback import Forwarder
from tests.network.proxies import HttpProxy, SocksProxy
from tests.network.tls import Authority, TlsFront
from tests.plugins.s3.buckets import FINISH, LARGE, PART, PUT, SMALL, START, amends, refuses
from tests.servers.faults import fails, stalls
from tests.servers.relay import Reply

KEYS = {
    "access_key_id": "AKIA-THE-ID",
    "secret_access_key": "the-secret-key",
    "session_token": "the-session-token",
}


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    """The file of profiles, which is then the only source of credentials."""
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION":
        monkeypatch.delenv(name)
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(path := tmp_path / "config"))
    return path


def keys_named(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = secret\n"


def signers(relay):
    """The key's id and the region of each request."""
    pattern = r"Credential=([^/]+)/\d+/([^/]+)"
    return [re.search(pattern, r.header("Authorization")).groups() for r in relay.requests]


def test_standard_variables_are_enough(make_bucket, relay, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", relay.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-variable")
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "9")
    relay.always(PUT, fails(500))
    with pytest.raises(errors.Unavailable):
        make_bucket(endpoint=None, retry_deadline=0).write("file", SMALL)
    assert signers(relay) == [("from-variable", "eu-west-3")] * 2  # The write, and a look.


def test_profile_gives_keys_region_endpoint_and_signing(make_bucket, relay, profiles, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    profiles.write_text(
        f"[profile work]\n{keys_named('work')}region = ap-south-1\nendpoint_url = {relay.url}\n"
        "s3 =\n  payload_signing_enabled = true\n"
    )
    (bucket := make_bucket(endpoint=None, profile="work")).write("file", SMALL)
    assert (signers(relay), bucket.content("file")) == ([("work", "ap-south-1")], SMALL)
    assert len(relay.requests[0].header("x-amz-content-sha256")) == 64
    with pytest.raises(errors.InvalidArgument, match="play"):
        modfs.stat(make_bucket(profile="play").uri)


def test_missing_credentials_are_named_and_looked_for_again(bucket, relay, profiles):
    with pytest.raises(errors.PermissionDenied, match="anonymous"):
        modfs.listdir(bucket.uri)
    profiles.write_text(f"[default]\n{keys_named('late')}")
    assert modfs.listdir(bucket.uri) == []


def test_anonymous_requests_are_not_signed(make_bucket, relay, profiles):
    (bucket := make_bucket(anonymous=True)).plant("file", ACL="public-read")
    assert modfs.read_bytes(bucket / "file") == SMALL
    assert [request.header("Authorization") for request in relay.requests] == [None]


def test_expired_keys_are_read_again(bucket, relay, profiles):
    def expires(request, forward):
        is_old = "Credential=old" in request.header("Authorization")
        return refuses(400, "ExpiredToken")(request, forward) if is_old else forward(request)

    profiles.write_text(f"[default]\n{keys_named('old')}")
    bucket.write("file", SMALL)
    relay.always("", expires)
    with pytest.raises(errors.PermissionDenied, match="ExpiredToken"):
        modfs.stat(bucket / "file")
    profiles.write_text(f"[default]\n{keys_named('new')}")
    assert modfs.stat(bucket / "file").size == len(SMALL)


def test_failed_refresh_is_tried_again_once_the_source_has_worked(bucket, relay, profiles):
    soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()  # So every request refreshes.
    keys = {"Version": 1, "AccessKeyId": "fresh", "SecretAccessKey": "s", "Expiration": soon}
    script, outage = profiles.with_name("script"), profiles.with_name("outage")
    script.write_text(f"rm {outage} && exit 1; echo '{json.dumps(keys)}'")
    profiles.write_text(f"[default]\ncredential_process = sh {script}\n")
    outage.touch()
    with pytest.raises(errors.PermissionDenied, match="custom-process"):
        bucket.write("file", SMALL)
    bucket.write("file", SMALL)
    outage.touch()
    assert (modfs.read_bytes(bucket / "file"), outage.exists()) == (SMALL, False)


def test_bucket_in_another_region_is_followed_there(bucket, relay):
    relay.on(PUT, lambda *_: Reply(301, b"", {"x-amz-bucket-region": "eu-north-1"}))
    bucket.write("file", SMALL)
    assert modfs.read_bytes(bucket / "file") == SMALL
    assert [region for _, region in signers(relay)] == ["us-east-1", "eu-north-1", "eu-north-1"]


def test_each_request_gets_the_extra_arguments_that_it_takes(make_bucket, relay):
    extra = {"StorageClass": "STANDARD_IA", "SSECustomerAlgorithm": "AES256"}
    bucket = make_bucket(requester_pays=True, extra_args=extra | {"SSECustomerKey": "k" * 32})
    bucket.write("dir/large", LARGE), bucket.write("dir/small", SMALL)
    modfs.copy(bucket / "dir/small", bucket / "dir/copy")
    assert modfs.read_bytes(bucket / "dir/copy") == SMALL
    modfs.rmtree(bucket / "dir")

    def carrying(header):
        return [request for request in relay.requests if request.header(f"x-amz-{header}")]

    assert carrying("request-payer") == relay.requests
    assert carrying("storage-class") == relay.seen(f"{START}|{PUT}")
    on_objects = f"{START}|{PART}|{FINISH}|{PUT}|^(HEAD|GET) [^?]*$"
    assert carrying("server-side-encryption-customer-key") == relay.seen(on_objects)
    assert carrying("copy-source-server-side-encryption-customer-key") == relay.seen("PUT .*copy")


@pytest.mark.parametrize(
    ("endpoint", "is_amazon"),
    [
        (None, True),
        ("https://s3.eu-west-1.amazonaws.com/", True),
        ("https://s3-fips.dualstack.us-gov-west-1.amazonaws.com", True),
        ("https://s3.cn-north-1.amazonaws.com.cn", True),
        ("https://s3-minio-1.us-east-1.elb.amazonaws.com", False),
        ("https://s3.amazonaws.com.example.test", False),
    ],
)
def test_only_amazon_is_trusted_without_a_probe(
    make_bucket, relay, monkeypatch, endpoint, is_amazon
):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with HttpProxy(relay.url, login="nobody:has-this") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        bucket = make_bucket(endpoint=endpoint, retry_deadline=0)
        if is_amazon:
            assert Capability.CONDITIONAL_WRITE in modfs.capabilities(bucket.uri)
        else:
            with pytest.raises(errors.Unavailable, match="proxy"):
                modfs.capabilities(bucket.uri)
    assert bool(proxy.targets) != is_amazon


def test_amazon_is_reached_through_a_proxy_over_tls(make_bucket, relay, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    authority, host = Authority(tmp_path), "s3.eu-west-1.amazonaws.com"
    with TlsFront(relay.url, authority, [host]) as front, HttpProxy(front.url) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        bucket = make_bucket(endpoint=None, region="eu-west-1", addressing_style="path")
        with pytest.raises(errors.Unavailable, match="AWS_CA_BUNDLE"):
            modfs.read_bytes(bucket / "file")
        assert front.connections == 1
        monkeypatch.setenv("AWS_CA_BUNDLE", authority.bundle)
        bucket.configure(timeout=20)
        with modfs.open(bucket / "file", "xb") as file:
            file.write(SMALL)
    [request] = relay.requests
    assert (request.header("If-None-Match"), request.header("Content-MD5")) == ("*", None)
    assert (set(proxy.targets), bucket.content("file")) == ({f"{host}:443"}, SMALL)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.mark.parametrize("kind", [HttpProxy, SocksProxy])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_all_proxy_and_ssl_cert_file_count(
    make_bucket, relay, authority, kind, scheme, monkeypatch
):
    with (
        TlsFront(relay.url, authority, ["store"]) as front,
        kind(front.url if scheme == "https" else relay.url, "m@e:word") as proxy,
    ):
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("//", "//m%40e:word@"))
        monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)
        bucket = make_bucket(endpoint=f"{scheme}://store", retry_deadline=0)
        bucket.write("file", data := LARGE[:300_000])
        assert modfs.read_bytes(bucket / "file") == data


def test_a_roles_keys_come_the_same_way(make_bucket, relay, profiles, authority, monkeypatch):
    profiles.write_text(
        f"[default]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = base\n"
        f"region = us-east-1\n[profile base]\n{keys_named('base')}"
    )
    relay.on("^POST /$", lambda *_: Reply(403, b"<ErrorResponse/>"))
    with TlsFront(relay.url, authority, ["keys.test"]) as front, HttpProxy(front.url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", "https://keys.test")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)
        with pytest.raises(errors.PermissionDenied, match="AssumeRole"):
            modfs.listdir(make_bucket(retry_deadline=0).uri)
    assert proxy.targets == ["keys.test:443"]


def test_no_proxy_takes_a_range(make_bucket, relay, monkeypatch):
    try:
        direct = Forwarder(relay.url, "127.0.0.2")
    except OSError:
        pytest.skip("this system has one loopback address")
    with direct, HttpProxy(relay.url) as proxy:
        bucket = make_bucket(endpoint=f"http://127.0.0.2:{direct.port}")
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.0/30")
        assert modfs.listdir(bucket.uri) == []
    assert proxy.targets == []


def test_amazons_own_bundle_wins_and_is_parsed_once(make_bucket, relay, monkeypatch, tmp_path):
    loads, load, authority = [], ssl.SSLContext.load_verify_locations, Authority(tmp_path)
    relay.always("", amends(lambda reply: reply.headers.update(Connection="close")))
    with TlsFront(relay.url, authority) as front:
        (bucket := make_bucket(endpoint=front.url)).plant("file")
        monkeypatch.setenv("AWS_CA_BUNDLE", authority.bundle)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
        monkeypatch.setattr(
            ssl.SSLContext, "load_verify_locations", lambda *a, **k: loads.append(load(*a, **k))
        )
        assert [modfs.read_bytes(bucket / "file") for _ in range(3)] == [SMALL] * 3
    assert (front.connections, len(loads)) == (3, 1)


def test_certificate_of_another_host_is_refused(make_bucket, relay, authority, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", authority.bundle)
    with (
        TlsFront(relay.url, authority, ["other.test"]) as front,
        pytest.raises(errors.Unavailable, match="mismatch"),
    ):
        modfs.listdir(make_bucket(endpoint=front.url).uri)
    assert relay.requests == []


def test_endpoint_that_names_the_bucket_is_explained(bucket, relay):
    relay.on("list-type", refuses(404, "NoSuchKey"))  # As when the host names it.
    with pytest.raises(errors.InvalidArgument, match="bucket's name out of the endpoint"):
        modfs.listdir(bucket.uri)
    bucket.configure(endpoint=f"{relay.url}/{bucket.name}/")
    with pytest.raises(errors.InvalidArgument, match=f"leave out /{bucket.name}"):
        bucket.write("file", SMALL)
    assert bucket.keys() == []


@pytest.mark.parametrize("body", [b"\n<!DOCTYPE html><p>Sign in<br>", b"<html><p>XML</p></html>"])
@pytest.mark.parametrize("status", [200, 400, 403])
def test_web_page_is_not_taken_for_an_answer(make_bucket, relay, status, body):
    page = Reply(status, body, {"Content-Type": "text/html"})
    relay.always("", lambda *_: page)
    uri = make_bucket(retry_deadline=0) / "file"
    for call in modfs.stat, modfs.read_bytes, modfs.listdir, lambda u: modfs.write_bytes(u, b""):
        with pytest.raises(errors.Error, match=r"web page.*an S3 service"):
            call(uri)


def test_an_object_may_be_a_web_page(bucket):
    bucket.write("index.html", page := b"<!DOCTYPE html>")
    assert modfs.read_bytes(bucket / "index.html") == page


@pytest.mark.parametrize(
    ("action", "kind"),
    [
        (refuses(403, "InvalidAccessKeyId"), errors.PermissionDenied),
        (refuses(403, "InvalidObjectState"), errors.FailedPrecondition),
        (refuses(400, "InvalidToken"), errors.PermissionDenied),
        (refuses(400, "InvalidRequest"), errors.InvalidArgument),
        (refuses(501, "NotImplemented"), errors.Unimplemented),
        (refuses(507, "XMinioStorageFull"), errors.ResourceExhausted),
        (fails(429), errors.ResourceExhausted),
        (fails(502), errors.Unavailable),
    ],
)
def test_refusal_has_its_class(make_bucket, relay, action, kind):
    relay.on("GET", action)
    with pytest.raises(errors.Error) as caught:
        modfs.read_bytes(make_bucket(retry_deadline=0) / "file")
    assert type(caught.value) is kind
    assert type(pickle.loads(pickle.dumps(caught.value))) is kind


def test_silent_server_is_given_up_after_the_timeout(make_bucket, relay):
    relay.on("GET", stalls(5))
    with pytest.raises(errors.Unavailable, match="timeout"):
        modfs.read_bytes(make_bucket(timeout=0.05, retry_deadline=0) / "file")


@pytest.mark.parametrize(
    "options",
    [
        {"access_key_id": "alone"},
        {"anonymous": True, **KEYS},
        {"endpoint": "localhost:9000"},
        {"addressing_style": "sideways"},
        {"part_size": 8},
        {"extra_args": {"IfMatch": "*"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_option_is_refused_by_name(options):
    with pytest.raises(errors.InvalidArgument, match=next(iter(options))):
        modfs.configure("s3://bucket", **options)


def test_options_pickle_and_show_no_secret():
    options = Options(
        **KEYS, endpoint="http://me:the-word@h", extra_args={"SSECustomerKey": "the-"}
    )
    assert pickle.loads(pickle.dumps(options)) == options
    assert not re.search("the-", repr(options), re.IGNORECASE)


def test_no_secret_reaches_an_error_or_a_log(make_bucket, relay, caplog):
    def failure_of(uri):
        with pytest.raises(errors.Error) as caught:
            modfs.read_bytes(uri)
        return "".join(traceback.format_exception(caught.value))

    bucket = make_bucket(**KEYS, retry_deadline=0)
    torn = make_bucket(**KEYS | {"session_token": "the-session-token\n"})
    dead = make_bucket(endpoint="http://me:the-secret-key@127.0.0.1:1", retry_deadline=0)
    relay.on("GET", refuses(403, "InvalidAccessKeyId", " ".join(KEYS.values())))
    inside = "s3://{access_key_id}:{secret_access_key}@bucket/file".format_map(KEYS)
    with caplog.at_level(logging.DEBUG):
        shown = [failure_of(uri) for uri in (bucket / "file", torn / "file", dead / "file")]
        bucket.write("file", SMALL)
        shown.append(caplog.text)
        assert KEYS["secret_access_key"] not in failure_of(inside)
        assert not [word for word in (*KEYS.values(), "Signature") if word in "".join(shown)]
        bucket.keys()  # The program's own use of botocore logs as it did.
    assert "Signature" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_leaves_its_parents_upload_alone(bucket):
    with modfs.open(bucket / "parent", "wb") as file:
        file.write(LARGE)
        if (child := os.fork()) == 0:
            try:
                modfs.write_bytes(bucket / "child", SMALL)
                file.abort()
            finally:
                os._exit(sys.exception() is not None)
        assert os.waitpid(child, 0)[1] == 0
    assert (bucket.content("parent"), bucket.content("child")) == (LARGE, SMALL)


def test_one_object_is_known_by_any_of_its_names(bucket, relay):
    bucket.plant("file")
    other = f"fsspec+{bucket.uri}"
    modfs.configure(other, storage_options={"endpoint_url": relay.url})
    assert locate(f"{other}/file").stat().identity == modfs.stat(bucket / "file").identity
