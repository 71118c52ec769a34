"""Real TensorFlow wrote the files here, by data/tensorflow/make.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss
from tests.checkpoint.support import assert_same, flip

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped:RuntimeWarning")

DATA = Path(__file__).parents[1] / "data" / "tensorflow"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def count(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(DTYPES[dtype])


SLICED = {
    "global_step": np.array(7, "int32"),
    "layer/cols": count(4, 7),
    "layer/rows": count(300, 2),
}


@pytest.mark.parametrize("mmap", [False, True])
def test_every_dtype_loads_bit_for_bit(mmap):
    state = checkpoint.load(DATA / "objects", mmap=mmap)
    typed = {name.split("/")[1]: state[name] for name in state if name.startswith("typed/")}
    assert len(typed) == 15
    assert_same(typed, {dtype: count(2, 3, dtype=dtype) for dtype in typed})
    assert_same(state[f"empty{VALUE}"], count(0, 3))


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("", 2),
        ("checkpoint", 2),
        ("ckpt-1", 1),
        ("ckpt-1.index", 1),
        ("ckpt-1.data-00000-of-00001", 1),
    ],
)
def test_each_way_to_name_a_checkpoint_finds_it(name, step):
    state = checkpoint.load(DATA / "objects" / name, keys="step")
    assert_same(state, {f"step{VALUE}": np.array(step, "int64")})


def test_strings_and_variants_are_reported():
    with pytest.warns(RuntimeWarning, match="skipped .*words.*a string"):
        checkpoint.load(DATA / "objects")
    skipped = checkpoint.inspect(DATA / "objects").skipped
    assert skipped[f"words{VALUE}"] == "a string"
    assert "a variant" in skipped.values()


def test_slices_in_several_shards_load_and_convert_on_any_scheme(root):
    for file in (DATA / "sliced").iterdir():
        modfs.write_bytes(f"{root}/{file.name}", file.read_bytes())
    assert_same(checkpoint.load(f"{root}/model.ckpt"), SLICED)
    checkpoint.convert(root, f"{root}/ours")
    assert_same(checkpoint.load(f"{root}/ours"), SLICED)
    checkpoint.convert(root, f"{root}/layer", keys="layer")
    assert list(checkpoint.load(f"{root}/layer")) == ["cols", "rows"]


def test_a_variable_cut_by_shard_size_is_whole():
    assert_same(checkpoint.load(DATA / "sharded"), {f"weight{VALUE}": count(6, 100)})


def test_a_saved_model_gives_its_variables():
    assert_same(checkpoint.load(DATA / "saved_model"), {f"weight{VALUE}": count(2, 2)})


def test_an_index_of_several_blocks_is_read_to_the_end():
    expected = {f"{n:02}{'x' * 9000}": np.array(n, "int32") for n in range(32)}
    assert_same(checkpoint.load(DATA / "blocks"), expected)


@pytest.fixture
def sliced(tmp_path):
    return shutil.copytree(DATA / "sliced", tmp_path / "sliced")


@pytest.mark.parametrize(("shard", "name"), [(0, "global_step"), (1, "layer/rows")])
def test_a_changed_value_names_its_tensor(sliced, shard, name):
    flip(sliced / f"model.ckpt.data-0000{shard}-of-00003", -1)
    for call in (
        checkpoint.load,
        checkpoint.verify,
        lambda uri: checkpoint.load(uri, mmap=True),
        lambda uri: checkpoint.convert(uri, sliced / "out.safetensors"),
    ):
        with pytest.raises(DataLoss, match=f"'{name}' fails its checksum"):
            call(sliced)
    assert not (sliced / "out.safetensors").exists()
    assert name in checkpoint.load(sliced, verify=False)


def test_no_changed_byte_of_the_index_changes_the_result(sliced):
    index = sliced / "model.ckpt.index"
    data, refused = index.read_bytes(), 0
    for at in range(len(data)):
        index.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            assert_same(checkpoint.load(index), SLICED)
        except DataLoss:
            refused += 1
    assert refused > len(data) - 40  # The rest pads the footer.


@pytest.mark.parametrize("suffix", ["index", "data-00001-of-00003"])
def test_a_short_or_missing_file_is_data_loss(sliced, suffix):
    file = sliced / f"model.ckpt.{suffix}"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(DataLoss, match="cut short"):
        checkpoint.load(sliced)
    file.unlink()
    with pytest.raises(DataLoss, match="missing"):
        checkpoint.load(sliced)


@pytest.mark.parametrize("path", ["/gone/é", r"C:\\runs\\é", "gs://gone/é", r"./\303\251", "../é"])
def test_a_moved_directory_finds_its_own_files(sliced, path):
    for file in list(sliced.glob("model.ckpt.*")):
        file.rename(sliced / file.name.replace("model.ckpt", "é"))
    (sliced / "checkpoint").write_text(f'model_checkpoint_path: "{path}"\r\n', "utf-8-sig")
    assert_same(checkpoint.load(sliced), SLICED)
