"""Real Flax wrote the files in data/flax, by make.py there."""

import json
from pathlib import Path

import msgpack
import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint.sources.flax import msgpack as reader
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss, InvalidArgument
from tests.checkpoint.sources.support import (
    assert_boxes_read,
    assert_every_call_reads,
    corruptions,
    skips_quietly,
)
from tests.checkpoint.support import LFS_POINTER, assert_same, random_array

pytestmark = skips_quietly

DATA = Path(__file__).parents[1] / "data" / "flax"
KERNEL = np.arange(60, dtype="float32").reshape(3, 4, 5)
STATE = {
    "params": {"bias": np.ones(2, DTYPES["bfloat16"]), "kernel": KERNEL},
    "layers": {"0": np.array(True), "1": np.zeros((0, 2), "int8")},
    "empty": {},
    "name": "tiny",
    "nibbles": np.array([1, -3], DTYPES["int4"]),
    "rate": np.float32(0.5),
    "values": dict(zip("0123456", [None, False, -1, -200, 1 << 40, 0.25, b"\xff"], strict=True)),
}


def pack(state):
    def array(value):
        return msgpack.ExtType(1, msgpack.packb((value.shape, value.dtype.name, value.tobytes())))

    return msgpack.packb(state, default=array)


@pytest.mark.parametrize("name", ["state.msgpack", "chunked.msgpack"])
def test_a_state_reads_on_every_scheme(root, name):
    modfs.copy(DATA / name, f"{root}/{name}")
    assert_every_call_reads(f"{root}/{name}", STATE, "flax", root)
    assert_boxes_read(f"{root}/{name}", "params/kernel", KERNEL)
    assert checkpoint.inspect(f"{root}/{name}").skipped == {"crumbs": "an array of int2"}
    assert "no checksums" in checkpoint.verify(f"{root}/{name}").unchecked


@pytest.mark.parametrize("name", ["flax_model.msgpack", "W.MSGPACK", "checkpoint_30"])
def test_a_directory_gives_its_only_state(tmp_path, name):
    modfs.copy(DATA / "state.msgpack", tmp_path / name)
    assert_same(checkpoint.load(tmp_path), STATE)
    modfs.copy(DATA / "state.msgpack", tmp_path / "checkpoint_40")
    with pytest.raises(InvalidArgument, match="checkpoint_40"):
        checkpoint.load(tmp_path)


def test_an_index_joins_shards_and_one_alone_is_never_the_whole(tmp_path):
    names = [f"flax_model-0000{n}-of-00002.msgpack" for n in (1, 2)]
    for name, key in zip(names, "ab", strict=True):
        (tmp_path / name).write_bytes(pack({"h": {key: KERNEL}}))
    with pytest.raises(modfs.Error, match="shards"):
        checkpoint.load(tmp_path)
    with pytest.warns(RuntimeWarning, match="one shard of several"):
        checkpoint.load(tmp_path / names[0])
    index = tmp_path / "flax_model.msgpack.index.json"
    index.write_text(json.dumps({"weight_map": {"h/a": names[0], "h/b": names[1]}}))
    for uri in (tmp_path, index):
        assert_same(checkpoint.load(uri), {"h": {"a": KERNEL, "b": KERNEL}})
    (tmp_path / names[1]).write_bytes(pack({"h": {"c": KERNEL}}))
    with pytest.raises(DataLoss, match="lacks 'h/b'"):
        checkpoint.load(tmp_path)


def test_keys_fetch_little_else(gs_root, reads):
    state = {f"w{n}": random_array(1 << 16, seed=n) for n in range(8)} | {"small": KERNEL}
    modfs.write_bytes(f"{gs_root}/m.msgpack", pack(state))
    assert_same(checkpoint.load(f"{gs_root}/m.msgpack", keys="small"), {"small": KERNEL})
    assert KERNEL.nbytes <= sum(reads) < 16 << 10


def test_an_unknown_extension_is_skipped_by_name(tmp_path):
    state = {"all": [msgpack.ExtType(42, b"code"), 1], "also": msgpack.ExtType(9, b"")}
    (tmp_path / "m.msgpack").write_bytes(pack(state))
    with pytest.warns(RuntimeWarning, match="all/0 .*extension type 42.*also"):
        assert checkpoint.load(tmp_path / "m.msgpack") == {"all": [None, 1]}


@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        (LFS_POINTER, DataLoss, "Git LFS"),
        (b"", DataLoss, "empty"),
        (b"\xdd\xff\xff\xff\xff", DataLoss, "cut short"),
        (b"\x81\xa1a\xdb\x7f\xff\xff\xff", DataLoss, "cut short"),
        (b"\x82\xa1a\x01\xa1a\x02", DataLoss, "twice"),
        (b"\x91" * 200 + b"\x01", DataLoss, "nested more than"),
        (pack(list(range(101))), DataLoss, "limit of 100"),
        (
            pack(msgpack.ExtType(1, msgpack.packb(([1 << 40], "int8", b"x")))),
            DataLoss,
            "do not make",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_past_a_limit_or_with_a_false_count_is_refused(
    tmp_path, monkeypatch, data, error, cause
):
    if "limit" in cause:
        monkeypatch.setattr(reader, "MAX_VALUES", 100)
    (tmp_path / "m.msgpack").write_bytes(data)
    with pytest.raises(error, match=cause):
        checkpoint.load(tmp_path / "m.msgpack")


@pytest.mark.parametrize("name", ["state.msgpack", "chunked.msgpack"])
def test_corruption_never_escapes_as_another_error(memory_root, name):
    modfs.copy(DATA / name, uri := f"{memory_root}/{name}")
    assert not any(is_short for _, is_short in corruptions(uri, [uri], 300))
