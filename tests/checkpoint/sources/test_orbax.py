"""Real Orbax wrote the files in data/orbax, by the programs there. TensorStore writes the rest."""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore
import zstandard

import modfs
from modfs import checkpoint
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss, InvalidArgument, NotFound, Unimplemented
from tests.checkpoint.sources.support import (
    assert_boxes_read,
    assert_every_call_reads,
    corruptions,
    peak_of,
    skips_quietly,
)
from tests.checkpoint.support import assert_same, random_array

pytestmark = skips_quietly

DATA = Path(__file__).parents[1] / "data" / "orbax"
GRID = np.arange(48, dtype="float32").reshape(8, 6)
STATE = {
    "grid": GRID,
    "layers": [{"a/b": np.ones(2, DTYPES["bfloat16"])}, None, {}, ()],
    "name": "tiny",
    "nibbles": np.array([1, -3], DTYPES["int4"]),
    "noise": random_array(256, "int64"),
    "step": 7,
}
every_layout = pytest.mark.parametrize(
    "layout", ["ocdbt-zarr2", "ocdbt-zarr3", "files-zarr2", "files-zarr3"]
)


def copy(name, tmp_path):
    return shutil.copytree(DATA / name, tmp_path / name)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write(path, arrays, driver="zarr", database=None, **metadata):
    """Write a flat tree in ways for which Orbax has no option, or none any more."""
    tree = {}
    for name, array in arrays.items():
        store = {"driver": "file", "path": f"{path}/{name}"}
        if database is not None:
            store = {"driver": "ocdbt", "base": f"file://{path}", "path": name, "config": database}
        spec = {"driver": driver, "kvstore": store, "metadata": metadata}
        stored = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()
        stored[...] = array
        tree[str((name,))] = {
            "key_metadata": [{"key": name, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
    (path / "_METADATA").write_text(json.dumps({"tree_metadata": tree}))
    return path


@every_layout
def test_each_layout_reads_on_every_scheme(root, tmp_path, layout):
    modfs.copytree(DATA / layout, uri := f"{root}/saved")
    assert_every_call_reads(uri, STATE, "orbax", tmp_path)
    assert_boxes_read(uri, "grid", GRID)
    assert checkpoint.inspect(uri).skipped == {"crumbs": "an array of int2"}
    assert "the values" in checkpoint.verify(uri).unchecked


@pytest.mark.parametrize(
    ("name", "step"), [("old-placeholders", np.array(7)), ("old-aggregated", 7), ("old-run", 7)]
)
def test_older_layouts_load(name, step):
    expected = {"name": "tiny", "pair": [np.zeros(2), None], "step": step, "w": GRID}
    assert_same(checkpoint.load(DATA / name), expected)


def test_a_step_gives_its_items_by_name():
    for uri in (DATA / "items", DATA / "items" / "5"):
        state = checkpoint.load(uri)
        assert state["state"].pop("key") == jax.random.key(3)
        assert_same(state, {"config": {"depth": 2}, "state": {"w": np.arange(3)}})
    assert_same(checkpoint.load(DATA / "items/5/state", keys="w"), {"w": np.arange(3)})


def test_an_item_without_a_name_is_the_state():
    assert_same(checkpoint.load(DATA / "run" / "2"), {"w": np.full(2, 2)})


def test_several_steps_are_listed_and_none_is_picked():
    with pytest.raises(InvalidArgument, match=r"1/.*2/"):
        checkpoint.load(DATA / "run")


@pytest.mark.parametrize("mark", ["name", "record"])
def test_an_unfinished_step_is_no_checkpoint(tmp_path, mark):
    step = copy("run", tmp_path) / "2"
    if mark == "name":
        step = step.rename(step.with_name("2.orbax-checkpoint-tmp-1"))
    else:
        (step / "commit_success.txt").unlink()
        edit(step / "_CHECKPOINT_METADATA", commit_timestamp_nsecs=None)
    for uri in (step, step / "default"):
        with pytest.raises(NotFound, match="not finished"):
            checkpoint.load(uri)
    assert_same(checkpoint.load(step.parent), {"w": np.full(2, 1)})


@pytest.mark.parametrize(
    ("layout", "lost"),
    [
        ("files-zarr2", "grid/1.0"),
        ("old-placeholders", "w/0.0"),
        ("files-zarr2", "grid/.zarray"),
        ("files-zarr3", "grid/c/0/1"),
        ("files-zarr2", "_strings.json"),
        ("files-zarr2", "_METADATA"),
        ("ocdbt-zarr2", "manifest.ocdbt"),
        ("ocdbt-zarr2", "ocdbt.process_0"),
        ("ocdbt-zarr2", "d"),
        ("items", "5/config"),
        ("items", "5/config/metadata"),
        ("items", "5/state/_METADATA"),
    ],
)
def test_a_lost_file_is_damage_and_never_zeros(tmp_path, layout, lost):
    path = copy(layout, tmp_path)
    (shutil.rmtree if (path / lost).is_dir() else Path.unlink)(path / lost)
    with pytest.raises(DataLoss, match="missing"):
        checkpoint.load(path)


def test_chunks_that_were_left_out_for_being_zeros_are_zeros(tmp_path):
    array = np.where(GRID < 24, 0, GRID)
    write(tmp_path, {"w": array}, chunks=[4, 6], compressor=None, dtype="<f4", fill_value=0)
    assert not (tmp_path / "w" / "0.0").exists()
    assert_same(checkpoint.load(tmp_path), {"w": array})
    assert "chunks are missing" in checkpoint.verify(tmp_path).unchecked
    edit(tmp_path / "w" / ".zarray", shape=[1 << 50], chunks=[1 << 50])
    with pytest.raises(DataLoss, match="not stored, over the limit"):
        checkpoint.verify(tmp_path)


SHARDS = {
    "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [6, 4]}},
    "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [3, 2]}}],
}


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": [3, 4], "compressor": {"id": "gzip"}},
        {"chunks": [3, 4], "compressor": None, "dimension_separator": "/"},
        {"chunks": [5, 4], "compressor": {"id": "zstd"}, "order": "F", "dtype": ">f4"},
        {"driver": "zarr3", **SHARDS},
        {"driver": "zarr3", "database": {"max_inline_value_bytes": 0}, **SHARDS},
    ],
)
def test_chunks_may_overhang_and_be_stored_in_any_order(tmp_path, options):
    write(tmp_path / "saved", {"w": GRID}, **options)
    assert_every_call_reads(tmp_path / "saved", {"w": GRID}, "orbax", tmp_path)
    assert_boxes_read(tmp_path / "saved", "w", GRID)


def test_an_unknown_codec_blocks_only_its_array(tmp_path):
    write(tmp_path, {"w": GRID}, compressor={"id": "blosc"})
    assert checkpoint.inspect(tmp_path).skipped == {"w": "an array that is compressed with blosc"}


def test_keys_fetch_little_else_from_a_database_of_many_levels(tmp_path, gs_root, reads):
    arrays = {f"layer{n}": random_array(1 << 15, seed=n) for n in range(8)} | {"small": GRID}
    write(tmp_path, arrays, database={"max_decoded_node_bytes": 200}, compressor={"id": "zstd"})
    modfs.copytree(tmp_path, uri := f"{gs_root}/saved")
    assert_same(checkpoint.load(uri), arrays)
    reads.clear()
    assert_same(checkpoint.load(uri, keys="small"), {"small": GRID})
    assert 0 < sum(reads) < 16 << 10


def test_converting_holds_a_part_of_a_tensor_that_is_sharded_by_columns(tmp_path):
    array = np.arange(1 << 24, dtype="int32").reshape(4096, 4096) >> 8
    path = write(tmp_path / "saved", {"w": array}, chunks=[4096, 1024], compressor={"id": "zstd"})
    assert peak_of(lambda: checkpoint.convert(path, tmp_path / "out")) < 32 << 20
    assert_same(checkpoint.load(tmp_path / "out"), {"w": array})


@pytest.mark.parametrize("module", ["tensorstore", "zstandard"])
def test_a_missing_library_names_the_extra(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Unimplemented, match=r"Orbax.*modfs\[orbax\]"):
        checkpoint.load(DATA / "ocdbt-zarr2")


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"shape": [1 << 40, 6]}, DataLoss, "over the limit"),
        ({"shape": [1 << 40, 3], "chunks": [1 << 40, 3]}, DataLoss, "cannot hold"),
        ({"chunks": [0, 3]}, DataLoss, "do not suit"),
        ({"dtype": "<f8"}, DataLoss, "holds other than"),
    ],
)
def test_a_description_that_lies_is_refused(tmp_path, changes, error, cause):
    edit(copy("files-zarr2", tmp_path) / "grid" / ".zarray", **changes)
    with pytest.raises(error, match=cause):
        checkpoint.load(tmp_path / "files-zarr2")


def test_a_chunk_that_inflates_without_end_is_refused_early(tmp_path):
    path = copy("files-zarr2", tmp_path)
    (path / "grid" / "0.0").write_bytes(zstandard.compress(bytes(64 << 20)))

    def load():
        with pytest.raises(DataLoss, match="holds other than 48 bytes"):
            checkpoint.load(path)

    assert peak_of(load) < 8 << 20


@every_layout
def test_corruption_never_escapes_as_another_error(memory_root, layout):
    modfs.copytree(DATA / layout, uri := f"{memory_root}/saved")
    unread = ("_sharding", "_CHECKPOINT_METADATA", "commit_success.txt")
    paths = sorted(p for p in (DATA / layout).rglob("*") if p.is_file() and p.name not in unread)
    files = [f"{uri}/{path.relative_to(DATA / layout)}" for path in paths]
    for state, is_short in corruptions(uri, files, 120):
        if is_short:
            assert_same(state, STATE)
