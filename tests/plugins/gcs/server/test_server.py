import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from modfs_gcs.server import Server

PYTHON = [sys.executable, "-c"]
COMMAND = [*PYTHON, "from modfs_gcs.server.command import gcs_server; gcs_server()"]
UPLOAD = "/upload/storage/v1/b/data/o?uploadType=media&name=a"


def connect(url):
    return HTTPConnection(urlsplit(url).netloc, timeout=30)


def status(connection, path, method="GET"):
    connection.request(method, path)
    reply = connection.getresponse()
    reply.read()
    return reply.status


def test_one_connection_serves_many_requests_until_close(server):
    connection = connect(server.url)
    assert status(connection, "/storage/v1/b/late", "HEAD") == 404
    first_socket = connection.sock
    server.create_bucket("late")
    assert status(connection, "/storage/v1/b/late", "DELETE") == 204
    assert status(connection, "/storage/v1/b/data") == 200
    assert connection.sock is first_socket
    server.close()
    assert first_socket.recv(1) == b""
    connection.close()


def test_bad_bucket_arguments_are_named(server):
    with pytest.raises(ValueError, match="already exists"):
        server.create_bucket("data")
    with pytest.raises(ValueError, match="Invalid bucket name 'A'"):
        Server(["A"])
    with pytest.raises(TypeError, match="list of names"):
        Server("data")


def test_a_stalled_upload_blocks_nobody_and_publishes_nothing_when_cut(server, bucket, capfd):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 30) as stalled:
        stalled.sendall(f"POST {UPLOAD} HTTP/1.1\r\nContent-Length: 10\r\n\r\nhalf".encode())
        assert not bucket.blob("a").exists()
        stalled.shutdown(socket.SHUT_WR)
        assert stalled.recv(1) == b""
    assert not bucket.blob("a").exists()
    assert capfd.readouterr().err == ""


def test_a_chunked_body_is_accepted(http, bucket):
    http("POST", UPLOAD, data=iter([b"one", b"two"]))
    assert bucket.blob("a").download_as_bytes() == b"onetwo"


@pytest.mark.parametrize(("length", "refusal"), [("many", 400), (str(1 << 62), 413)])
def test_an_impossible_length_is_refused(server, length, refusal):
    connection = connect(server.url)
    connection.request("POST", UPLOAD, headers={"Content-Length": length})
    with connection.getresponse() as reply:
        assert (reply.status, reply.will_close) == (refusal, True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_prints_its_url_first_and_ends_quietly(stop):
    arguments = [*COMMAND, "--port", "0", "--bucket", "one", "--bucket", "two"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            connection = connect(process.stdout.readline().decode().strip())
            assert status(connection, "/storage/v1/b/one") == 200
            assert status(connection, "/storage/v1/b/two") == 200
            process.send_signal(stop)
            assert process.communicate(timeout=30) == (b"", b"")
            assert process.returncode == 0
            connection.close()
        finally:
            process.kill()


def test_a_port_in_use_or_a_bad_bucket_is_one_line(server):
    port = str(urlsplit(server.url).port)
    for arguments, cause in ((["--port", port], "in use"), (["--bucket", "A"], "bucket name")):
        result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=30)
        assert (result.returncode, result.stdout) == (1, "")
        (line,) = result.stderr.splitlines()
        assert cause in line


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import modfs_gcs.server.command", {"http.server", "google_crc32c", "requests"}),
        ("from modfs_gcs.server import Server; Server()", {"google.cloud.storage", "google.auth"}),
    ],
)
def test_imports_stay_light(code, unwanted):
    script = f"{code}; import sys; print(*sys.modules)"
    modules = set(subprocess.check_output([*PYTHON, script], text=True).split())
    assert "modfs_gcs.server" in modules
    assert not modules & unwanted
