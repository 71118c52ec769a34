"""What `--large` and the probes add, on each bundled plugin."""

import pytest

import modfs
from modfs_conformance import DiskProbes, Suite
from modfs_conformance.probes.bundled import LocalServerProbes
from modfs_gcs.server import Server

pytestmark = pytest.mark.large


class TestBundled(Suite):
    large = True

    @pytest.fixture(scope="class", params=["file", "memory", "fsspec+file", "fsspec+memory"])
    @classmethod
    def root_uri(cls, request, tmp_path_factory):
        place = tmp_path_factory.mktemp("root") if "file" in request.param else "conformance"
        return f"{request.param}://{place}"


class TestGCS(Suite):
    large = True

    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls):
        with Server(["large"]) as server:
            modfs.configure("gs://large", endpoint=server.url, anonymous=True)
            cls.probes = LocalServerProbes(server)
            yield "gs://large/conformance"


class TestSQLite(Suite):
    large = True

    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls, tmp_path_factory, pytestconfig):
        from examples.sqlite_probes import SQLiteProbes

        cls.probes = SQLiteProbes()
        modfs.load_plugin(pytestconfig.rootpath / "examples" / "modfs_sqlite.py")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MODFS_SQLITE_DIRECTORY", str(tmp_path_factory.mktemp("database")))
            yield "sqlite://large"


class TestStranger(Suite):
    probes = DiskProbes()

    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls, tmp_path_factory):
        modfs.load_plugin("tests.conformance.plain")
        return f"plain://{tmp_path_factory.mktemp('root')}"
