import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import modfs
from modfs import Capability, errors

DATA = random.Random(0).randbytes(300_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.server.files.get(self.path, 404)
        if isinstance(data, int):
            self.send_error(data)
            return
        span = self.headers["Range"] if self.server.kind == "ranges" else None
        if span and not data:
            self.send_error(416)
            return
        self.send_response(206 if span else 200)
        self.send_header("ETag", f'"{hash(data)}"')
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            data = data[first : last + 1]
        if self.server.kind != "no-length":
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=["ranges", "no-ranges", "no-length"])
def site(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.kind, server.files = request.param, {"/a": DATA, "/empty": b""}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_reads_are_right_whether_or_not_ranges_are_served(site):
    assert modfs.stat(f"{site.url}/a").size == len(DATA)
    assert modfs.read_bytes(f"{site.url}/a") == DATA
    assert modfs.read_bytes(f"{site.url}/empty") == b""
    with modfs.open(f"{site.url}/a", "rb") as file:
        file.seek(200_000)
        assert file.read(10) == DATA[200_000:200_010]


def test_the_query_is_sent_as_written(site):
    site.files["/a?sig=x%2Fy%41//../z&n=*"] = b"signed"
    assert modfs.read_bytes(f"{site.url}/a?sig=x%2Fy%41//../z&n=*") == b"signed"


def test_a_replaced_file_is_never_read_as_a_mixture(site):
    with modfs.open(f"{site.url}/a", "rb") as file:
        site.files["/a"] = bytes(len(DATA))
        if site.kind == "ranges":
            with pytest.raises(errors.Changed):
                file.read()
        else:
            assert file.read() == DATA


@pytest.mark.parametrize(
    ("status", "kind"),
    [(404, errors.NotFound), (403, errors.PermissionDenied), (503, errors.Unavailable)],
)
def test_a_refusal_is_not_taken_for_a_missing_file(site, status, kind):
    site.files["/a"] = status
    with pytest.raises(kind, match=str(status)):
        modfs.stat(f"{site.url}/a")


def test_the_web_is_read_only(site):
    assert Capability.WRITE not in modfs.capabilities(site.url.replace("http", "https"))
    with pytest.raises(errors.Unimplemented, match="WRITE"):
        modfs.write_bytes(f"{site.url}/a", b"")
