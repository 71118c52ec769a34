"""Real clients on `gs://`, through the adapter and through `modfs.open`."""

import io
import pickle
import tarfile
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from upath import UPath

import modfs

FRAME = pd.DataFrame({"year": [2024, 2024, 2025], "loss": [0.5, 0.25, 0.125]})


@pytest.fixture(params=["fsspec", "modfs"])
def open_file(request, gs_root):
    if request.param == "modfs":
        return lambda mode: modfs.open(f"{gs_root}/file", mode)
    return lambda mode: fsspec.open(f"modfs+{gs_root}/file", mode)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_pandas_csv(gs_root, name):
    FRAME.to_csv(f"modfs+{gs_root}/{name}", index=False)
    assert modfs.listdir(gs_root) == [name]
    pd.testing.assert_frame_equal(pd.read_csv(f"modfs+{gs_root}/{name}"), FRAME)


def test_pandas_parquet(gs_root):
    FRAME.to_parquet(f"modfs+{gs_root}/a.parquet")
    assert modfs.read_bytes(f"{gs_root}/a.parquet", 0, 4) == b"PAR1"
    pd.testing.assert_frame_equal(pd.read_parquet(f"modfs+{gs_root}/a.parquet"), FRAME)


def test_a_transaction_stops_pandas_from_publishing_half_a_table(gs_root):
    class Unprintable:
        def __str__(self):
            raise RuntimeError("no text")

    def write():
        pd.DataFrame({"a": [1, Unprintable()]}).to_csv(f"modfs+{gs_root}/a.csv", chunksize=1)

    modfs.write_bytes(f"{gs_root}/a.csv", b"old")
    with pytest.raises(RuntimeError, match="no text"), fsspec.filesystem("modfs+gs").transaction:
        write()
    assert modfs.read_bytes(f"{gs_root}/a.csv") == b"old"
    with pytest.raises(RuntimeError, match="no text"):
        write()
    assert modfs.read_bytes(f"{gs_root}/a.csv") == b",a\n0,1\n"


def test_partitioned_arrow_dataset(gs_root):
    fs, path = fsspec.url_to_fs(f"modfs+{gs_root}/table")
    ds.write_dataset(
        pa.Table.from_pandas(FRAME),
        path,
        filesystem=fs,
        format="parquet",
        partitioning=["year"],
        partitioning_flavor="hive",
    )
    assert modfs.listdir(f"{gs_root}/table") == ["year=2024", "year=2025"]
    dataset = ds.dataset(path, filesystem=fs, partitioning="hive")
    assert dataset.count_rows() == 3
    assert dataset.to_table(filter=ds.field("year") == 2024)["loss"].to_pylist() == [0.5, 0.25]


@pytest.mark.filterwarnings("error")
def test_upath(root):
    url = f"modfs+{root}" if "://" in root else f"modfs+file://{root}"
    top = UPath(url)
    assert str(top) == url
    file = top / "run" / "a.txt"
    file.parent.mkdir()
    file.write_text("hello")
    assert modfs.read_bytes(f"{root}/run/a.txt") == b"hello"
    assert (file.name, file.stat().st_size, file.is_file()) == ("a.txt", 5, True)
    assert list(top.iterdir()) == [top / "run"]
    assert list(top.glob("**/*.txt")) == [file]
    assert file.relative_to(top).parts == ("run", "a.txt")
    moved = file.rename(file.with_suffix(".md"))
    assert pickle.loads(pickle.dumps(moved)).read_text() == "hello"
    moved.unlink()
    assert modfs.listdir(f"{root}/run") == []


def test_upath_works_as_the_first_user_in_a_process(gs_root, run_python):
    modfs.write_bytes(f"{gs_root}/a", b"hello")
    program = "import sys, upath; p = upath.UPath(sys.argv[1]) / 'a'; print(p, p.read_text())"
    assert run_python(program, f"modfs+{gs_root}") == f"modfs+{gs_root}/a hello\n"


@pytest.mark.parametrize("members", [{}, {"a": b"one", "b/c": bytes(300_000)}])
def test_zipfile(open_file, members):
    with open_file("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with open_file("rb") as file, zipfile.ZipFile(file) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == members


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_tarfile(open_file, mode):
    member = tarfile.TarInfo("a")
    member.size = 3
    with open_file("wb") as file, tarfile.open(fileobj=file, mode=mode) as archive:
        archive.addfile(member, io.BytesIO(b"one"))
    with open_file("rb") as file, tarfile.open(fileobj=file) as archive:
        assert archive.extractfile("a").read() == b"one"


def test_numpy_load(open_file):
    array = np.arange(100_000).reshape(100, -1)
    with open_file("wb") as file:
        np.save(file, array)
    with open_file("rb") as file:
        np.testing.assert_array_equal(np.load(file), array)
    with open_file("wb") as file:
        np.savez(file, a=array)
    with open_file("rb") as file:
        np.testing.assert_array_equal(np.load(file)["a"], array)


def test_torch_load(open_file):
    weight = torch.randn(300, 300)
    with open_file("wb") as file:
        torch.save({"weight": weight}, file)
    with open_file("rb") as file:
        assert torch.equal(torch.load(file)["weight"], weight)
