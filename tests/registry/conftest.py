import uuid

import pytest

TEMPLATE = """
import dataclasses
import modfs
from modfs.abi import *

class Good(FileSystem):
    abi_version = 1

    @dataclasses.dataclass
    class Options:
        size: int = 1
        loud: bool = False
        extra: dict[str, int] | None = None

    def stat(self, path):
        return FileStat(self.options.size, 0, self.options.loud, self.options.extra)

    def list_dir(self, path):
        yield Entry(self.scheme, False)
        if path == "/bug":
            raise KeyError("oops")

    def open_read(self, path):
        raise FileNotFoundError(path)

{definitions}

@modfs.hookimpl
def modfs_filesystems():
    return {{"{scheme}": Good, {offers}}}
"""


@pytest.fixture
def scheme():
    return f"s{uuid.uuid4().hex[:8]}"


@pytest.fixture
def write_plugin(tmp_path, scheme):
    """Write a plugin that offers `scheme`, and whatever else is given."""

    def write(offers="", definitions=""):
        path = tmp_path / f"plugin_{scheme}.py"
        path.write_text(TEMPLATE.format(scheme=scheme, offers=offers, definitions=definitions))
        return path

    return write
