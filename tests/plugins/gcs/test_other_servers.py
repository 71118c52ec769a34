"""The plugin against servers that are not its own."""

import os
import random
import socket

import numpy as np
import pytest
from gcp_storage_emulator.server import create_server

import modfs
from modfs.errors import NotFound, Unimplemented
from modfs_conformance import Suite

pytestmark = pytest.mark.servers

MIB = 1024 * 1024
DATA = random.Random(0).randbytes(20 * MIB + 17)
# Read on import, because the tests' shared set-up clears the environment of GCS settings.
NAMED_URI = os.environ.get("MODFS_TEST_GCS_URI")
NAMED_ENDPOINT = os.environ.get("MODFS_TEST_GCS_ENDPOINT")


class TestEmulator:
    """gcp-storage-emulator ignores preconditions, so only the plain paths mean anything on it."""

    @pytest.fixture(scope="class")
    @classmethod
    def bucket(cls):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with create_server("127.0.0.1", port, in_memory=True, default_bucket="emulated"):
            modfs.configure("gs://emulated", endpoint=f"http://127.0.0.1:{port}", anonymous=True)
            modfs.configure("gs://emulated", timeout=5, retry_deadline=2)
            yield "gs://emulated"

    @pytest.fixture
    def root(self, bucket, request):
        return f"{bucket}/{request.node.name}"

    @pytest.mark.parametrize("size", [0, 5000, len(DATA)])
    def test_what_is_written_is_read(self, root, size):
        modfs.write_bytes(f"{root}/file", DATA[:size])
        assert modfs.stat(f"{root}/file").size == size
        assert modfs.read_bytes(f"{root}/file") == DATA[:size]

    def test_stream_is_written_and_read_in_pieces(self, root):
        with modfs.open(f"{root}/file", "wb") as file:
            for start in range(0, len(DATA), MIB):
                file.write(DATA[start : start + MIB])
        with modfs.open(f"{root}/file", "rb") as file:
            file.seek(MIB + 1)
            assert file.read(10) == DATA[MIB + 1 :][:10]
            file.seek(0)
            assert b"".join(iter(lambda: file.read(MIB), b"")) == DATA

    def test_failed_write_keeps_the_old_content(self, root):
        modfs.write_bytes(f"{root}/file", b"old")
        file = modfs.open(f"{root}/file", "wb")
        file.write(DATA)
        file.abort()
        assert modfs.read_bytes(f"{root}/file") == b"old"

    def test_tree_is_listed_and_removed(self, root):
        for name in ["a", "d/b é", "d/e/c"]:
            modfs.write_bytes(f"{root}/{name}", name.encode())
        modfs.mkdir(f"{root}/empty")
        assert modfs.listdir(root) == ["a", "d", "empty"]
        assert modfs.glob(f"{root}/**/c") == [f"{root}/d/e/c"]
        modfs.remove(f"{root}/a")
        with pytest.raises(NotFound):
            modfs.read_bytes(f"{root}/a")
        modfs.rmtree(root)
        assert not modfs.exists(root)

    def test_copy_gives_the_same_bytes(self, root):
        modfs.write_bytes(f"{root}/a", b"content")
        modfs.copy(f"{root}/a", f"{root}/b")
        assert modfs.read_bytes(f"{root}/b") == b"content"

    def test_appends_add_up(self, root):
        for line in ["one\n", "two\n"]:
            with modfs.open(f"{root}/log", "a") as file:
                file.write(line)
        assert modfs.read_bytes(f"{root}/log") == b"one\ntwo\n"

    def test_rename_is_refused_and_keeps_its_source(self, root):
        modfs.write_bytes(f"{root}/a", b"content")
        with pytest.raises(Unimplemented):
            modfs.rename(f"{root}/a", f"{root}/b")
        assert modfs.listdir(root) == ["a"]

    def test_checkpoint_is_saved_and_loaded(self, root):
        weights = np.arange(1000.0)
        modfs.checkpoint.save(root, {"weights": weights, "step": 3})
        loaded = modfs.checkpoint.load(root)
        assert loaded["step"] == 3
        np.testing.assert_array_equal(loaded["weights"], weights)


@pytest.mark.skipif(
    not NAMED_URI, reason="set MODFS_TEST_GCS_URI=gs://bucket/prefix to run the suite there"
)
class TestNamedBucket(Suite):
    timeout = 600  # The service takes about one write a second to a name.

    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls):
        with pytest.MonkeyPatch.context() as patch:
            if NAMED_ENDPOINT:  # This way of naming an endpoint never looks for credentials.
                patch.setenv("STORAGE_EMULATOR_HOST", NAMED_ENDPOINT)
            else:
                patch.delenv("STORAGE_EMULATOR_HOST")
            # A bucket that an earlier test reached on the local server has to connect afresh.
            modfs.configure("gs://", endpoint=None)
            yield NAMED_URI
        modfs.configure("gs://", endpoint=None)
