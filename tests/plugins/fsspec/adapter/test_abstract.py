"""fsspec's own suite, on each protocol that installing modfs adds."""

import fsspec
import pytest
from fsspec.tests import abstract


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, root):
        return fsspec.filesystem("modfs+" + (root.split("://")[0] if "://" in root else "file"))

    @pytest.fixture
    def fs_path(self, root):
        return root.split("://")[-1]


class TestCopy(Fixtures, abstract.AbstractCopyTests):
    pass


class TestGet(Fixtures, abstract.AbstractGetTests):
    pass


class TestPut(Fixtures, abstract.AbstractPutTests):
    pass


class TestOpen(Fixtures, abstract.AbstractOpenTests):
    pass


class TestPipe(Fixtures, abstract.AbstractPipeTests):
    pass
