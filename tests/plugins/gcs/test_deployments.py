"""The plugin against buckets as people really set them up."""

import json
import logging
import traceback

import google.auth
import pytest
import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.oauth2.credentials import Credentials

import modfs
from modfs.errors import DirectoryNotEmpty, PermissionDenied

ROBOT = "robot@example.invalid"
find_default_credentials = google.auth.default


@pytest.fixture
def server(site):
    return site.server


@pytest.fixture
def deploy(site, server):
    """Make a bucket with `settings`, configure it with `options`, and return its URI."""

    def deploy(settings, **options):
        name = f"d-{site.name}"
        server.create_bucket(name, **dict.fromkeys(settings.split(), True))
        modfs.configure(f"gs://{name}", endpoint=server.url, **options)
        return f"gs://{name}"

    return deploy


@pytest.fixture(scope="module")
def private_key():
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return pem.decode()


@pytest.fixture
def key_file(server, private_key, tmp_path):
    key = {
        "type": "service_account",
        "project_id": "robots",
        "client_email": ROBOT,
        "private_key": private_key,
        "token_uri": f"{server.url}/token",
    }
    (tmp_path / "key.json").write_text(json.dumps(key))
    return str(tmp_path / "key.json")


def account(server, role):
    return Credentials(server.add_account(ROBOT, role))


def use_every_kind_of_call(root):
    large = bytes(range(256)) * (80 << 10)
    modfs.makedirs(f"{root}/d/e")
    with modfs.open(f"{root}/d/large", "wb") as file:
        file.write(large)
    for text in "xy":
        with modfs.open(f"{root}/d/a", "a") as file:
            file.write(text)
    modfs.copy(f"{root}/d/a", f"{root}/d/b")
    modfs.rename(f"{root}/d/b", f"{root}/d/e/c")
    assert modfs.is_dir(f"{root}/")
    assert modfs.glob(f"{root}/**/c") == [f"{root}/d/e/c"]
    assert modfs.read_bytes(f"{root}/d/e/c") == b"xy"
    assert modfs.read_bytes(f"{root}/d/large") == large
    modfs.rmtree(f"{root}/d")
    assert modfs.listdir(f"{root}/") == []


def folders(server, root):
    return f"{server.url}/storage/v1/b/{root.removeprefix('gs://')}/folders"


def test_object_permissions_are_enough(server, deploy):
    use_every_kind_of_call(deploy("private", credentials=account(server, "objects")))
    assert all("/folders" in record.target for record in server.requests if record.status == 403)


def test_viewer_reads_and_is_told_which_role_would_write(server, deploy):
    root = deploy("private", credentials=account(server, "user"))
    modfs.write_bytes(f"{root}/a", b"kept")
    token = server.add_account(ROBOT, "viewer")
    for change in (
        lambda: modfs.write_bytes(f"{root}/a", b""),
        lambda: modfs.rename(f"{root}/a", f"{root}/b"),
        lambda: modfs.remove(f"{root}/a"),
    ):
        with pytest.raises(PermissionDenied, match="objectUser") as caught:
            change()
        assert token not in "".join(traceback.format_exception(caught.value))
    assert (modfs.listdir(f"{root}/"), modfs.read_bytes(f"{root}/a")) == (["a"], b"kept")


def test_anonymous_caller_of_a_private_bucket_is_told_to_sign_in(deploy):
    with pytest.raises(PermissionDenied, match=r"anonymous access is denied.*gcloud auth"):
        modfs.exists(deploy("private", anonymous=True) + "/a")


def test_key_file_is_exchanged_again_only_when_its_token_expires(server, deploy, key_file, caplog):
    caplog.set_level(logging.DEBUG)
    server.add_account(ROBOT, "user")
    root = deploy("private", key_file=key_file)
    modfs.write_bytes(f"{root}/a", b"old")
    modfs.write_bytes(f"{root}/a", b"new")
    server.expire_tokens()
    assert modfs.read_bytes(f"{root}/a") == b"new"
    assert [record.status for record in server.requests if record.target == "/token"] == [200, 200]
    assert "Bearer" not in caplog.text


def test_broken_token_exchange_is_retried(server, deploy, key_file):
    server.add_account(ROBOT, "user")
    server.inject("reset", match="^/token")
    modfs.write_bytes(deploy("private", key_file=key_file) + "/a", b"")
    assert [record.status for record in server.requests] == [None, 200, 200]


def test_key_of_a_deleted_account_is_refused_at_once(server, deploy, key_file):
    with pytest.raises(PermissionDenied, match="revoked"):
        modfs.exists(deploy("private", key_file=key_file) + "/a")
    assert len(server.requests) == 1


def test_default_credentials_bring_their_own_project(server, deploy, key_file, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file)
    for name in ("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(google.auth, "default", find_default_credentials)
    server.add_account(ROBOT, "user")
    modfs.write_bytes(deploy("private requester_pays", requester_pays=True) + "/a", b"")
    assert "userProject=robots" in server.requests[-1].target


def test_requester_pays_names_the_project_on_every_call(server, deploy):
    options = {"credentials": account(server, "user"), "project": "payer"}
    use_every_kind_of_call(deploy("private requester_pays", requester_pays=True, **options))
    assert all("userProject=payer" in record.target for record in server.requests)


def test_unpaid_request_names_the_options_to_set(deploy):
    with pytest.raises(PermissionDenied, match="requester_pays=True and project"):
        modfs.exists(deploy("requester_pays", anonymous=True) + "/a")


def test_rapid_writes_to_one_name_wait_their_turn(server, deploy):
    root = deploy("limit_writes", anonymous=True)
    modfs.write_bytes(f"{root}/a", b"first")
    modfs.write_bytes(f"{root}/a", b"second")
    assert modfs.read_bytes(f"{root}/a") == b"second"
    assert 429 in [record.status for record in server.requests]


def test_hierarchical_bucket_is_left_without_folders(server, deploy):
    root = deploy("hierarchical", anonymous=True)
    use_every_kind_of_call(root)
    assert "items" not in requests.get(folders(server, root)).json()


def test_folder_outlives_its_last_file_unlike_a_flat_buckets_directory(deploy):
    root = deploy("hierarchical", anonymous=True)
    modfs.write_bytes(f"{root}/d/a", b"")
    modfs.remove(f"{root}/d/a")
    assert modfs.is_dir(f"{root}/d")


def test_another_tools_empty_folder_is_a_directory(server, deploy):
    root = deploy("hierarchical", anonymous=True)
    requests.post(f"{folders(server, root)}?recursive=true", json={"name": "d/e/"})
    assert modfs.is_dir(f"{root}/d/e")
    assert (modfs.listdir(f"{root}/d"), modfs.listdir(f"{root}/d/e")) == (["e"], [])
    with pytest.raises(DirectoryNotEmpty):
        modfs.rmdir(f"{root}/d")
    server.inject("lost-reply", method="DELETE", match="/folders/")
    modfs.rmdir(f"{root}/d/e")
    assert modfs.listdir(f"{root}/d") == []


def test_object_permissions_do_not_pass_off_a_folder_as_removed(server, deploy):
    root = deploy("private hierarchical", credentials=account(server, "objects"))
    modfs.write_bytes(f"{root}/d/e/a", b"x", parents=True)
    with pytest.raises(PermissionDenied, match="objectUser"):
        modfs.rmtree(f"{root}/d")
    assert modfs.is_dir(f"{root}/d/e")
    assert (modfs.listdir(f"{root}/d"), modfs.listdir(f"{root}/d/e")) == (["e"], [])
    with pytest.raises(PermissionDenied, match="objectUser"):
        modfs.rmdir(f"{root}/d/e")


def test_hierarchical_bucket_conforms_in_listing_and_deleting(server, run_modfs):
    server.create_bucket("tree", hierarchical=True)
    areas = "(listing or deleting or glob) and not pages"
    result = run_modfs("conformance", "gs://tree/", "-k", areas)
    assert result.returncode == 0, result.stdout + result.stderr
    assert any(r.method == "DELETE" and "/folders/" in r.target for r in server.requests)
