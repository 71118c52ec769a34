"""NumPy writes the files here."""

import io
import os
import zipfile

import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss, Unimplemented
from tests.checkpoint.sources.support import (
    assert_boxes_read,
    assert_every_call_reads,
    corruptions,
    peak_of,
)
from tests.checkpoint.support import LFS_POINTER, assert_same, flip, random_array

GRID = np.arange(60, dtype="float32").reshape(3, 4, 5)
STATE = {
    "layer/grid": GRID,
    "fortran": np.asfortranarray(GRID),
    "big": GRID.astype(">i4"),
    "big complex": np.asfortranarray(GRID * (1 + 2j), ">c16"),
    "half": GRID.astype(DTYPES["bfloat16"]),
    "scalar": np.array(True),
    "empty": np.zeros((0, 3), "uint16"),
    "é": np.arange(3),
}
NATIVE = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in STATE.items()}
both_savers = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def saved(save, *args, **arrays):
    save(file := io.BytesIO(), *args, **arrays)
    return file.getvalue()


@both_savers
def test_an_archive_reads_on_every_scheme(root, tmp_path, save):
    modfs.write_bytes(f"{root}/W.NPZ", saved(save, **STATE))
    assert_every_call_reads(root, NATIVE, "npz", tmp_path)
    for name in ("layer/grid", "fortran", "big complex"):
        assert_boxes_read(root, name, NATIVE[name])
    assert checkpoint.verify(root).unchecked is None
    target = {name: np.zeros_like(array) for name, array in NATIVE.items()}
    checkpoint.restore(root, target)
    assert_same(target, NATIVE)


@pytest.mark.parametrize("name", STATE)
def test_a_npy_file_is_its_array(memory_root, name):
    modfs.write_bytes(uri := f"{memory_root}/a.npy", saved(np.save, STATE[name]))
    assert_every_call_reads(uri, NATIVE[name], "npy", memory_root)
    assert "no checksums" in checkpoint.verify(uri).unchecked


def test_files_are_known_without_their_suffixes(tmp_path):
    (tmp_path / "one").write_bytes(saved(np.save, GRID))
    (tmp_path / "many.bin").write_bytes(saved(np.savez, w=GRID))
    assert_same(checkpoint.load(tmp_path / "one"), GRID)
    assert_same(checkpoint.load(tmp_path / "many.bin"), {"w": GRID})


def test_what_is_no_tensor_is_skipped_by_name_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    others = {
        "objects": np.array([Trap()]),
        "table": np.zeros(2, [("a", "i4"), ("π", "f4")]),
        "wide": np.zeros(1, [(f"field{n}", "i1") for n in range(1000)]),
        "words": np.array(["one"]),
        "raw": np.zeros(2, "V2"),
        "e4m3": np.zeros(2, DTYPES["float8_e4m3fn"]),
        "e5m2": np.zeros(2, DTYPES["float8_e5m2"]),
    }
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez(tmp_path / "m.npz", w=GRID, **others)
    with pytest.warns(RuntimeWarning, match="skipped"):
        assert_same(checkpoint.load(tmp_path / "m.npz"), {"w": GRID})
    assert checkpoint.inspect(tmp_path / "m.npz").skipped.keys() == others.keys()
    np.save(tmp_path / "m.npy", others["objects"])
    with pytest.raises(Unimplemented, match="Python objects"):
        checkpoint.load(tmp_path / "m.npy")
    assert not (tmp_path / "ran").exists()


@both_savers
def test_keys_fetch_little_else(gs_root, reads, save):
    large = {f"w{n}": random_array(1 << 16, seed=n) for n in range(8)}
    modfs.write_bytes(f"{gs_root}/m.npz", saved(save, small=GRID, **large))
    assert_same(checkpoint.load(f"{gs_root}/m.npz", keys="small"), {"small": GRID})
    assert 0 < sum(reads) < 16 << 10


def test_converting_holds_a_part_of_a_tensor(tmp_path):
    array = np.arange(1 << 14, dtype="int32")[:, None].repeat(1 << 10, axis=1)
    np.savez_compressed(tmp_path / "m.npz", w=array)
    assert peak_of(lambda: checkpoint.convert(tmp_path / "m.npz", tmp_path / "out")) < 32 << 20
    assert_same(checkpoint.load(tmp_path / "out"), {"w": array})


def test_a_changed_value_fails_every_call_that_reads_it(tmp_path):
    np.savez(path := tmp_path / "m.npz", w=GRID, other=np.arange(3))
    flip(path, path.read_bytes().index(GRID.tobytes()) + 9)
    for call in (
        checkpoint.load,
        checkpoint.verify,
        lambda uri: checkpoint.convert(uri, f"{uri}2"),
    ):
        with pytest.raises(DataLoss, match=r"w\.npy.*checksum"):
            call(path)
    assert_same(checkpoint.load(path, keys="other"), {"other": np.arange(3)})
    assert checkpoint.load(path, verify=False)["w"].shape == GRID.shape


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", data)
    return file.getvalue()


NPY = saved(np.save, GRID)
HUGE = NPY.replace(b"(3, 4, 5), }" + b" " * 9, b"(3000000000, 4, 5), }")


@pytest.mark.parametrize(
    ("name", "data", "error", "cause"),
    [
        ("m.npz", LFS_POINTER, DataLoss, "Git LFS"),
        ("m.npy", LFS_POINTER, DataLoss, "Git LFS"),
        ("m.npy", HUGE, DataLoss, "cut short"),
        ("m.npz", zipped(HUGE), DataLoss, "does not explain"),
        ("m.npz", zipped(NPY + bytes(1 << 22)), DataLoss, "does not explain"),
        ("m.npy", NPY + b"more", DataLoss, "4 bytes follow"),
        ("m.npy", NPY * 2, Unimplemented, "several arrays"),
        ("m.npy", b"\x93NUMPY\2\0\xff\xff\xff\x7f" + bytes(99), DataLoss, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_past_a_limit_or_with_a_false_count_is_refused(tmp_path, name, data, error, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(error, match=cause):
        checkpoint.load(tmp_path / name)


@both_savers
def test_a_corrupted_archive_gives_the_right_values_or_an_error(memory_root, save):
    modfs.write_bytes(uri := f"{memory_root}/m.npz", saved(save, **STATE))
    for state, _ in corruptions(uri, [uri], 300):
        assert_same(state, NATIVE)


def test_a_corrupted_array_never_escapes_as_another_error(memory_root):
    modfs.write_bytes(uri := f"{memory_root}/m.npy", saved(np.save, np.arange(3)))
    assert not any(is_short for _, is_short in corruptions(uri, [uri], 300))
