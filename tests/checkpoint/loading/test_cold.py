"""Loads of local files that the page cache lacks."""

import errno
import mmap
import os
import re
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from modfs import checkpoint
from modfs.checkpoint.saving import shards as shard_writer
from modfs.checkpoint.sources import cold
from modfs.errors import DataLoss
from modfs.files.location import GuardedReader, locate
from tests.checkpoint.ranks.threads import Threads
from tests.checkpoint.support import assert_same, flip, random_array, shards

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="direct reads need Linux")

MIB = 1 << 20
STATE = {
    "large": random_array(9 * MIB + 64, "uint8"),
    "small": random_array(3, "uint8"),
    "out of line": random_array(8 * MIB + 1, "uint8", seed=1),
    "middling": random_array((300, 256)),
    "empty": np.ones(0),
}
SIZE = sum(array.nbytes for array in STATE.values())


def fetched(work):
    """Return how many bytes some work has the disk read."""

    def so_far():
        return int(re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    work()
    return so_far() - before


def evict(path, start=0):
    with open(path, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def uncached_share(*paths):
    """Return how much of some files the cache lacks. Afterwards it has them."""
    files = list(map(Path, paths))
    size = sum(file.stat().st_size for file in files)
    return fetched(lambda: [file.read_bytes() for file in files]) / size


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def shard(file_root):
    """The one shard of a checkpoint at `file_root`, evicted."""
    checkpoint.save(file_root, STATE)
    (path,) = shards(file_root)
    evict(path)
    if not os.path.exists("/proc/self/io") or uncached_share(path) < 0.9:
        pytest.skip("this filesystem keeps evicted files in memory, or counts no reads")
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this filesystem has no direct reads")
    evict(path)
    return path


def restore(root):
    return checkpoint.restore(root, {name: np.zeros_like(array) for name, array in STATE.items()})


@pytest.mark.parametrize("read", [checkpoint.load, restore])
def test_a_cold_file_is_read_once_and_around_the_cache(file_root, shard, read):
    before = descriptors()
    assert fetched(lambda: assert_same(read(file_root), STATE)) < 1.1 * SIZE
    assert uncached_share(shard) > 0.9
    assert descriptors() == before


def test_a_cached_file_costs_the_disk_nothing(file_root, shard):
    Path(shard).read_bytes()
    assert fetched(lambda: assert_same(checkpoint.load(file_root), STATE)) < 0.1 * SIZE


def test_only_the_part_that_the_cache_lacks_goes_around_it(file_root, shard, monkeypatch):
    monkeypatch.setattr(cold, "_STRETCH", 4 * MIB)
    Path(shard).read_bytes()
    evict(shard, 10 * MIB)
    assert fetched(lambda: assert_same(checkpoint.load(file_root), STATE)) < 0.55 * SIZE
    assert uncached_share(shard) > 0.35


def test_tensors_at_odd_places_of_a_foreign_file_load_aligned(tmp_path, shard):
    state, path = {"w": random_array(MIB, "float64")}, tmp_path / "odd.safetensors"
    data = safetensors.numpy.save(state)
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    evict(path)
    loaded = checkpoint.load(path)
    assert_same(loaded, state)
    assert loaded["w"].ctypes.data % 64 == 0
    assert uncached_share(path) > 0.8


def test_many_shards_are_read_a_few_at_a_time(file_root, shard, monkeypatch):
    monkeypatch.setattr(shard_writer, "MAX_SHARD_PIECES", 1)
    monkeypatch.setattr(cold, "_FILES_AT_ONCE", 2)
    state = [random_array(MIB // 2, seed=seed) for seed in range(9)]
    checkpoint.save(file_root, state)
    for path in shards(file_root):
        evict(path)
    before, seen = descriptors(), []
    assert_same(checkpoint.load(file_root, progress=lambda *_: seen.append(descriptors())), state)
    assert max(seen) <= before + len(state) + 2 * 2
    assert uncached_share(*shards(file_root)) > 0.8


def test_ranks_that_read_the_same_bytes_share_the_cache(file_root, shard):
    Threads(2).run(lambda team: assert_same(checkpoint.load(file_root, group=team), STATE))
    assert uncached_share(shard) < 0.1


@pytest.mark.parametrize("read", [checkpoint.load, restore, checkpoint.verify])
@pytest.mark.parametrize(("position", "name"), [(5 * MIB, "large"), (-1, "out of line")])
def test_a_changed_byte_is_found(file_root, shard, read, position, name):
    flip(shard, position)
    evict(shard)
    with pytest.raises(DataLoss, match=f"{name}' fails its checksum"):
        read(file_root)


def test_a_file_that_is_cut_short_during_the_load_is_data_loss(file_root, shard):
    with pytest.raises(DataLoss, match="cut short while 'out of line' was read"):
        checkpoint.load(file_root, progress=lambda *_: os.truncate(shard, SIZE - MIB + 5))


def test_a_file_that_is_deleted_during_the_load_is_still_read(file_root, shard):
    loaded = checkpoint.load(file_root, progress=lambda *_: Path(shard).unlink(missing_ok=True))
    assert_same(loaded, STATE)


def test_ctrl_c_leaves_no_thread_or_descriptor(file_root, shard, monkeypatch):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    monkeypatch.setattr(cold, "BUFFERS", 1)
    before = descriptors(), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        checkpoint.load(file_root, progress=interrupt)
    assert (descriptors(), threading.active_count()) == before


@pytest.mark.parametrize("call", ["open", "preadv"])
def test_a_refusal_of_direct_reads_loses_nothing(file_root, shard, monkeypatch, call):
    import fcntl

    def refusing(target, second, *rest, real=getattr(os, call), **keywords):  # noqa: B008
        flags = second if call == "open" else fcntl.fcntl(target, fcntl.F_GETFL)
        if flags & os.O_DIRECT:
            refused.append(target)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(target, second, *rest, **keywords)

    refused = []
    monkeypatch.setattr(os, call, refusing)
    assert_same(checkpoint.load(file_root), STATE)
    assert refused
    assert uncached_share(shard) < 0.1


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_filesystem_in_memory_offers_no_direct_reader():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(8 * MIB)  # A hole, of which no page is in memory.
        with closing(locate(file.name).open_read()) as reader:
            assert reader.open_direct(0, 8 * MIB) is None


def test_a_plugin_from_before_direct_reads_is_never_read_around(shard, monkeypatch):
    fs = locate(shard).fs
    with closing(locate(shard).open_read()) as file:
        file.open_direct(0, SIZE).close()
        decrypting = type("Decrypting", (type(fs),), {"open_read": type(fs).open_read})
        monkeypatch.setattr(fs, "__class__", decrypting)
        assert file.open_direct(0, SIZE) is None


def test_a_look_alike_of_a_reader_is_never_read_around(shard):
    class Decrypting:
        def __getattr__(self, name):
            return getattr(file, name)

    with closing(locate(shard).open_read()) as file:
        assert GuardedReader(locate(shard), Decrypting()).open_direct(0, SIZE) is None


def test_each_array_frees_its_own_memory_when_its_last_view_goes(file_root):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    checkpoint.save(file_root, [np.full(3 * MIB + 64, n + 1, np.uint8) for n in range(8)])
    arrays = checkpoint.load(file_root)
    assert all(array.flags.writeable for array in arrays)
    kept, before = [arrays[3][::2], memoryview(arrays[4])], resident()
    del arrays
    assert before - resident() > 16 * MIB
    assert [np.unique(each).tolist() for each in kept] == [[4], [5]]
