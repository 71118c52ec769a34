import pytest

from modfs_conformance import Suite


class TestBarePath(Suite):
    runs_heavy_areas = True

    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls, tmp_path_factory):
        return str(tmp_path_factory.mktemp("root"))


class TestMemory(Suite):
    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls):
        return "memory://conformance"


class TestGCS(Suite):
    @pytest.fixture(scope="class")
    @classmethod
    def root_uri(cls, gcs_server):
        return "gs://test/conformance"


def test_file_uris_conform_wherever_the_spelling_matters(run_modfs, tmp_path):
    result = run_modfs("conformance", f"file://{tmp_path}", "-k", "names or glob or outcomes")
    assert result.returncode == 0, result.stdout + result.stderr
