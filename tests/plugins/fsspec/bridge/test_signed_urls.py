import logging
import os
import shutil
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
import torch
from upath import UPath

import modfs
from modfs import checkpoint, errors
from modfs.cli import main
from tests.checkpoint.support import flip, shards

QUERY = "?expires=1&sig=se/cr%2Bet/SIGNATURE"
LOGIN = "user:PASSWORD"
WEIGHTS = {"w": np.arange(4, dtype="float32")}
TENSORFLOW = Path(__file__).parents[3] / "checkpoint/data/tensorflow/blocks"


class Handler(BaseHTTPRequestHandler):
    """Serves a directory to those who bring the query."""

    def do_GET(self):
        name, mark, query = self.path.partition("?")
        file = self.server.root / unquote(name).strip("/")
        self.server.logins.add(self.headers["Authorization"])
        if name.startswith("/loop"):
            self.reply(302, b"", Location="/loop?token=SIGNATURE2")
        elif name.startswith("/garbage"):
            self.wfile.write(f"nonsense {self.path}\r\n\r\n".encode())
        elif mark + query != QUERY:
            self.send_error(403, f"wrong: {query}")
        elif file.is_file():
            self.reply(200, file.read_bytes())
        elif self.server.absent == 200:
            self.reply(*((200, b"<html>a listing</html>") if file.is_dir() else (404, b"")))
        else:
            self.send_error(self.server.absent, f"no {self.path}")

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path):
    root = tmp_path / "site"
    checkpoint.save(root / "ours", WEIGHTS)
    for directory in "single", "sharded":
        (root / directory).mkdir()
    safetensors.numpy.save_file(WEIGHTS, root / "single/model.safetensors")
    safetensors.numpy.save_file(WEIGHTS, root / "sharded/model-00001-of-00001.safetensors")
    (root / "sharded/model.safetensors.index.json").write_text(
        '{"weight_map": {"w": "model-00001-of-00001.safetensors"}}'
    )
    shutil.copy(root / "single/model.safetensors", root / "download")
    np.savez(root / "weights.npz", **WEIGHTS)
    torch.save({"w": torch.from_numpy(WEIGHTS["w"])}, root / "weights.pt")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.absent, server.logins = root, 403, set()
        server.url = f"http://{LOGIN}@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(monkeypatch, capfd):
    def run(*words):
        monkeypatch.setattr("sys.argv", ["modfs", *words])
        monkeypatch.setattr("warnings.formatwarning", None)  # So that it is put back.
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capfd.readouterr())

    return run


def assert_discreet(text):
    assert not [word for word in ("SIGNATURE", "expires", "PASSWORD") if word in text]


def all_about(error):
    """Everything that an error says, with its whole chain, shown or not."""
    if error is None:
        return ""
    own = [*traceback.format_exception(error), repr(error), repr(vars(error)), repr(error.args)]
    return "".join([*own, all_about(error.__cause__), all_about(error.__context__)])


@pytest.mark.parametrize("absent", [200, 400, 403, 404])
def test_a_checkpoint_loads_however_the_server_answers_for_what_is_no_file(site, absent):
    site.absent = absent
    for name in (
        *("ours", "ours/", "ours/model.safetensors.index.json", "single", "sharded"),
        *("single/model.safetensors", "sharded/model.safetensors.index.json"),
        *("weights.pt", "download", "weights.npz"),
    ):
        assert checkpoint.load(f"{site.url}/{name}{QUERY}")["w"].tolist() == [0, 1, 2, 3], name
    assert site.logins == {"Basic dXNlcjpQQVNTV09SRA=="}


def test_a_prefix_a_saved_model_a_path_object_and_a_bare_host_keep_their_query(site):
    shutil.copytree(TENSORFLOW, site.root, dirs_exist_ok=True)
    expected = checkpoint.inspect(TENSORFLOW).tensors
    assert checkpoint.inspect(f"{site.url}/ckpt{QUERY}").tensors == expected
    shutil.copytree(TENSORFLOW.parent / "saved_model", site.root / "saved")
    assert checkpoint.inspect(f"{site.url}/saved{QUERY}") == checkpoint.inspect(site.root / "saved")
    assert checkpoint.verify(UPath(f"{site.url}/ours{QUERY}")).tensors == 1
    site.root /= "ours"
    assert checkpoint.verify(site.url + QUERY).tensors == 1


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("{url}/ours{query}x", errors.PermissionDenied),
        ("{url}/absent{query}", errors.NotFound),
        ("{url}/ours{query}", errors.DataLoss),
        ("{url}/loop{query}", errors.Internal),
        ("{url}/garbage{query}", errors.Internal),
        ("{url}00000/a{query}", errors.Error),
        ("http://user:PASSWORD/x@127.0.0.1/a{query}", errors.Error),
        ("{url}/a\0{query} SIGNATURE", errors.InvalidArgument),
    ],
)
def test_no_error_or_log_has_the_query_or_the_password(site, caplog, url, kind):
    site.absent = 404
    flip(shards(site.root / "ours")[0], -1)
    caplog.set_level(logging.DEBUG)
    with pytest.raises(kind, match=r"127\.0\.0\.1") as caught:
        checkpoint.load(url.format(url=site.url, query=QUERY))
    assert_discreet(all_about(caught.value) + caplog.text)


def test_a_url_that_was_taken_for_a_path_or_written_to_is_not_given_away(site):
    url = f"{site.url}/ours{QUERY}"
    for spelt in url, Path(url), os.path.abspath(site.root / url):
        for call in modfs.makedirs, modfs.listdir, lambda at: checkpoint.save(at, WEIGHTS):
            with pytest.raises(errors.Error) as caught:
                call(spelt)
            assert_discreet(all_about(caught.value))


def test_a_warning_names_the_url_without_its_secrets(site):
    with pytest.warns(RuntimeWarning, match=r"127\.0\.0\.1.*/ours") as caught:
        checkpoint.restore(f"{site.url}/ours{QUERY}", {"w": np.ones(1)}, strict=False)
    assert_discreet(str([str(each.message) for each in caught]))


def test_cp_names_the_file_without_the_query_and_no_command_prints_it(site, tmp_path, command):
    url = f"{site.url}/weights.pt{QUERY}"
    assert command("cp", url, str(tmp_path)) == (0, "")
    assert (tmp_path / "weights.pt").read_bytes() == (site.root / "weights.pt").read_bytes()
    assert command("cat", f"{site.url}/sharded/model.safetensors.index.json{QUERY}")[0] == 0
    for *words, status in [
        ("stat", "--json", url, 0),
        ("ls", url, 0),
        ("du", url, 0),
        ("checkpoint", "verify", url, 0),
        ("checkpoint", "verify", url, url, 2),
        ("cp", url + "x", str(tmp_path), 1),
    ]:
        code, output = command(*words)
        assert (code, "weights.pt" in output) == (status, True)
        assert_discreet(output)


def test_a_path_objects_storage_options_reach_the_server(site):
    url = site.url.replace(f"{LOGIN}@", "") + f"/ours{QUERY}"
    for token in "one", "two", None:
        site.logins.clear()
        path = UPath(url, headers={"Authorization": token}) if token else UPath(url)
        assert checkpoint.verify(path).tensors == 1
        assert site.logins == {token}
