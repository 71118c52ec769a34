import pytest
import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from modfs_gcs.server import Server


@pytest.fixture
def server():
    with Server(buckets=["data", "other"]) as server:
        yield server


@pytest.fixture
def client(server, monkeypatch):
    """Google's own client."""
    monkeypatch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    client = storage.Client(
        "project", AnonymousCredentials(), client_options={"api_endpoint": server.url}
    )
    yield client
    client.close()


@pytest.fixture
def bucket(client):
    return client.bucket("data")


@pytest.fixture
def put(bucket):
    def put(name, data=b"", **attributes):
        blob = bucket.blob(name)
        for key, value in attributes.items():
            setattr(blob, key, value)
        blob.upload_from_string(data)
        return blob

    return put


@pytest.fixture
def http(server):
    """Sends a request as it is written, to a path on the server or to an upload's URL."""
    with requests.Session() as session:
        session.trust_env = False

        def send(method, path, **options):
            url = server.url + path.removeprefix(server.url)
            return session.request(method, url, allow_redirects=False, timeout=30, **options)

        yield send
