import pytest

from modfs.checkpoint.saving import shards as shard_writer
from modfs.files.location import GuardedReader


@pytest.fixture
def small_shards(monkeypatch):
    """Make even a tiny state span several shards."""
    monkeypatch.setattr(shard_writer, "MIN_SHARD_SIZE", 1)


@pytest.fixture
def reads(monkeypatch):
    """The size of each ranged read."""
    sizes = []
    read_into = GuardedReader.read_into

    def record(self, offset, buffer):
        sizes.append(len(buffer))
        return read_into(self, offset, buffer)

    monkeypatch.setattr(GuardedReader, "read_into", record)
    return sizes
