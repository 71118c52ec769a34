import io
import json
import random
import re
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
import torch

import modfs
from modfs import checkpoint
from modfs.checkpoint.sources.torch import base
from modfs.errors import Changed, DataLoss, Unavailable, Unimplemented
from modfs.files.location import GuardedReader
from tests.checkpoint.sources.torch_support import (
    LEGACY,
    assert_equal,
    bytes_read,
    misread,
    rezipped,
    saved,
)
from tests.checkpoint.support import flip

WEIGHT = torch.arange(12.0).reshape(3, 4)
STATE = {
    "model": {"a": WEIGHT, "tied": WEIGHT, "view": WEIGHT.T[1:], "half": WEIGHT.bfloat16()},
    "more": {0: [torch.tensor(3), torch.empty(0, 2), torch.nn.Parameter(torch.ones(2))]},
    "step": 7,
}
MIB = 1 << 20


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_file_loads_and_converts_on_any_scheme(root, options):
    modfs.write_bytes(f"{root}/state.pt", saved(STATE, **options))
    checkpoint.convert(f"{root}/state.pt", f"{root}/ours")
    for name in "state.pt", "ours":
        state = checkpoint.load(f"{root}/{name}")
        assert_equal(state, STATE)
        assert state["model"]["a"] is state["model"]["tied"]
    assert bool(checkpoint.verify(f"{root}/state.pt").unchecked) == bool(options)


def test_a_changed_value_names_its_tensor(root):
    data = saved(STATE)
    modfs.write_bytes(f"{root}/state.pt", data)
    flip(f"{root}/state.pt", data.index(WEIGHT.numpy().tobytes()) + 5)
    with pytest.raises(DataLoss, match=r"'model/(a|view)' fails its checksum"):
        checkpoint.load(f"{root}/state.pt")
    assert_equal(checkpoint.load(f"{root}/state.pt", keys="more"), {"more": STATE["more"]})


def test_a_changed_plain_value_is_data_loss(tmp_path):
    (tmp_path / "a.pt").write_bytes(saved(STATE).replace(b"step", b"stop"))
    with pytest.raises(DataLoss, match="CRC"):
        checkpoint.load(tmp_path / "a.pt")


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_short_file_is_data_loss(tmp_path, options):
    data = saved(STATE, **options)
    for size in range(16, len(data), 7):
        (tmp_path / "a.pt").write_bytes(data[:size])
        with pytest.raises(DataLoss, match="cut short"):
            checkpoint.load(tmp_path / "a.pt")


def test_files_without_crcs_or_zipped_again_load(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(STATE, tmp_path / "bare.pt")
    assert "without checksums" in checkpoint.verify(tmp_path / "bare.pt").unchecked
    old = zipfile.ZipFile(io.BytesIO(saved(STATE)))
    with zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for name in "bare.pt", "deflated.pt":
        assert_equal(checkpoint.load(tmp_path / name, mmap=True), STATE)


def test_a_file_that_is_all_code_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pt")
    with pytest.raises(Unimplemented, match=r"linear\.Linear.*arbitrary code"):
        checkpoint.load(tmp_path / "a.pt")


def test_without_pytorch_a_file_loads_as_numpy(tmp_path):
    torch.save(STATE, tmp_path / "a.pt")
    program = """if True:
        import sys
        sys.modules["torch"] = None
        from modfs import checkpoint
        print(checkpoint.load("a.pt", framework="numpy")["model"]["half"][2, 3])
        checkpoint.load("a.pt")
    """
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "11\n"
    assert re.search('Unimplemented: torch arrays are unavailable.*"numpy"', result.stderr)


def test_an_unreachable_store_is_not_called_damage(memory_root, monkeypatch):
    def fail(*_):
        raise Unavailable("down")

    modfs.write_bytes(f"{memory_root}/a.pt", saved(STATE))
    monkeypatch.setattr(GuardedReader, "read_into", fail)
    with pytest.raises(Unavailable):
        checkpoint.load(f"{memory_root}/a.pt")


def test_what_a_checkpoint_cannot_hold_is_reported(tmp_path):
    torch.save({"layout": torch.strided, "pair": [WEIGHT.to_sparse(), 1]}, tmp_path / "a.pt")
    with pytest.warns(RuntimeWarning, match=r"skipped layout \(a torch.*\), pair/0"):
        assert checkpoint.load(tmp_path / "a.pt") == {"pair": [None, 1]}
    assert list(checkpoint.inspect(tmp_path / "a.pt").skipped) == ["layout", "pair/0"]


def test_a_hugging_face_directory_loads_sharded_or_not(tmp_path):
    state = {"a": WEIGHT, "b": WEIGHT + 1}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_equal(checkpoint.load(tmp_path), state)
    (tmp_path / "pytorch_model.bin").unlink()
    names = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    for key, name in names.items():
        with pytest.raises(DataLoss, match="missing"):
            checkpoint.load(tmp_path)
        torch.save({key: state[key]}, tmp_path / name)
    assert_equal(checkpoint.load(tmp_path), state)


def test_a_file_restores_into_a_module(tmp_path):
    old, new = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    torch.save(old.state_dict(), tmp_path / "a.pt")
    checkpoint.restore(tmp_path / "a.pt", into=new)
    assert_equal(new.state_dict(), old.state_dict())


@pytest.fixture(scope="module")
def views():
    """Views of every sort into a storage of three blocks, and one that has blocks to itself."""
    flat = torch.randn(2_400_000, generator=torch.Generator().manual_seed(0))
    grid = flat[7:2_100_007].view(700, 30, 100)
    waves = torch.randn(3, 4, dtype=torch.complex64)
    return {
        "grid": grid,
        "turned": grid.permute(2, 0, 1),
        "sparse": grid[3::5, :, 1::7],
        "windows": flat[1_040_000:1_050_000].unfold(0, 64, 3),
        "broadcast": flat[1_048_570:1_048_580].expand(5, 10),
        "last": flat[-1],
        "alone": torch.arange(1_200_001, dtype=torch.int32),
        "conjugate": waves.conj(),
        "negative": waves.clone().conj().imag,
    }


FORMS = {
    "zip": saved,
    "legacy": lambda state: saved(state, **LEGACY),
    "deflated": lambda state: rezipped(saved(state), zipfile.ZIP_DEFLATED),
    "stored again": lambda state: rezipped(saved(state), zipfile.ZIP_STORED),
}


@pytest.mark.parametrize("form", FORMS)
def test_views_of_any_strides_load_map_and_convert(tmp_path, views, form):
    (tmp_path / "a.pt").write_bytes(FORMS[form](views))
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "ours")
    assert_equal(checkpoint.load(tmp_path / "ours"), views)
    for mmap in False, True:
        assert_equal(checkpoint.load(tmp_path / "a.pt", mmap=mmap), views)
    target = {
        name: torch.zeros(value.shape[::-1], dtype=value.dtype) for name, value in views.items()
    }
    target = {name: value.permute(tuple(range(value.ndim))[::-1]) for name, value in target.items()}
    assert_equal(checkpoint.restore(tmp_path / "a.pt", target), views)


def test_every_dtype_loads(tmp_path):
    names = [name for name in modfs.dtypes.DTYPES if hasattr(torch, name)]
    names = [name for name in names if name not in ("bool", "int4", "uint4")]  # It saves no int4.
    state = {name: torch.arange(32, dtype=torch.uint8).view(getattr(torch, name)) for name in names}
    torch.save(state | {"bool": torch.tensor([True, False])}, tmp_path / "a.pt")
    loaded = checkpoint.load(tmp_path / "a.pt")
    assert loaded.pop("bool").tolist() == [True, False]
    for name in names:
        assert loaded[name].dtype == state[name].dtype
        assert loaded[name].view(torch.uint8).tolist() == list(range(32))


def test_zip64_fields_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = rezipped(saved(STATE), zipfile.ZIP_DEFLATED)
    assert b"\xff" * 8 in data
    (tmp_path / "a.pt").write_bytes(data)
    assert_equal(checkpoint.load(tmp_path / "a.pt"), STATE)


def big_endian():
    state = {"w": WEIGHT.to(torch.complex64) + 1j, "h": WEIGHT.bfloat16()}
    edits = {
        "byteorder": b"big",
        "data/0": state["w"].numpy().byteswap().tobytes(),
        "data/1": state["h"].view(torch.int16).numpy().byteswap().tobytes(),
    }
    return state, rezipped(saved(state), zipfile.ZIP_STORED, edits)


def test_a_big_endian_file_loads_as_in_pytorch(tmp_path):
    state, data = big_endian()
    (tmp_path / "a.pt").write_bytes(data)
    assert_equal(torch.load(tmp_path / "a.pt"), state)
    assert_equal(checkpoint.load(tmp_path / "a.pt", mmap=True), state)


@pytest.mark.parametrize("form", ["zip", "deflated", "big-endian"])
def test_no_flipped_bit_gives_wrong_values(memory_root, form):
    state = {"a": WEIGHT, "b": WEIGHT + 1, "step": 7}
    state, data = big_endian() if form == "big-endian" else (state, FORMS[form](state))
    rng, refused = random.Random(0), 0
    for at in range(16, len(data)):
        if data[at : at + 2] == b"ZZ":  # Padding.
            continue
        changed = bytearray(data)
        changed[at] ^= 1 << rng.randrange(8)
        modfs.write_bytes(f"{memory_root}/a.pt", changed)
        try:
            loaded = checkpoint.load(f"{memory_root}/a.pt")
        except DataLoss:
            refused += 1
        else:
            assert repr(loaded) == repr(state)
    assert refused > len(data) / 4


def test_a_directory_attribute_on_a_storage_changes_nothing(root):
    data = saved({"w": WEIGHT})
    modfs.write_bytes(f"{root}/a.pt", data)
    flip(f"{root}/a.pt", data.rindex(b"archive/data/0") - 8, 0x10)
    assert_equal(checkpoint.load(f"{root}/a.pt"), {"w": WEIGHT})


@pytest.mark.parametrize("mmap", [False, True])
def test_storages_that_changed_places_fail_their_own_crcs(tmp_path, mmap):
    one, other = (value.numpy().tobytes() for value in (WEIGHT, WEIGHT + 1))
    head, middle, tail = re.split(
        re.escape(one) + b"|" + re.escape(other), saved({"a": WEIGHT, "b": WEIGHT + 1})
    )
    (tmp_path / "a.pt").write_bytes(head + other + middle + one + tail)
    with pytest.raises(DataLoss, match="'a' fails its checksum"):
        checkpoint.load(tmp_path / "a.pt", mmap=mmap)


def test_a_view_is_checked_with_all_of_its_storage(tmp_path, views):
    torch.save(views, tmp_path / "a.pt")
    flip(tmp_path / "a.pt", 5 * MIB)
    with pytest.raises(DataLoss, match="'last' fails its checksum"):
        checkpoint.load(tmp_path / "a.pt", keys="last")
    assert checkpoint.load(tmp_path / "a.pt", keys="last", verify=False)["last"] == views["last"]
    assert_equal(checkpoint.load(tmp_path / "a.pt", keys="alone")["alone"], views["alone"])


def test_one_bad_read_of_any_part_is_not_damage(tmp_path, views, monkeypatch):
    state = {"large": views["alone"], "small": WEIGHT}
    data = saved(state)
    (tmp_path / "a.pt").write_bytes(data)
    places = [data.index(b"large"), data.index(WEIGHT.numpy().tobytes()), MIB, len(data) - 20]
    for name in b"archive/data/0", b"archive/data/1":
        places += [data.index(name), *range(data.rindex(name) - 46, data.rindex(name), 2)]
    for at in places:
        with misread(monkeypatch, at):
            assert_equal(checkpoint.load(tmp_path / "a.pt"), state)
    with misread(monkeypatch, MIB):
        checkpoint.convert(tmp_path / "a.pt", tmp_path / "ours")
    assert_equal(checkpoint.load(tmp_path / "ours"), state)


def test_a_second_read_never_mixes_two_versions(tmp_path, monkeypatch):
    data = saved({"w": WEIGHT})
    (tmp_path / "a.pt").write_bytes(data)

    def replace(done, total):
        modfs.write_bytes(tmp_path / "a.pt", saved({"other": WEIGHT + 1}))

    flip(tmp_path / "a.pt", data.index(WEIGHT.numpy().tobytes()))
    with pytest.raises(Changed, match="replaced"):
        checkpoint.load(tmp_path / "a.pt", progress=replace)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_keys_and_inspect_fetch_only_what_they_need(gs_root, gcs_server, views, options):
    state = {"a": views["alone"], "small": WEIGHT, "b": views["grid"]}
    modfs.write_bytes(f"{gs_root}/a.pt", saved(state, **options))
    before = len(gcs_server.requests)
    assert_equal(checkpoint.load(f"{gs_root}/a.pt", keys="small"), {"small": WEIGHT})
    assert list(checkpoint.inspect(f"{gs_root}/a.pt").tensors) == list(state)
    assert sum(request.sent for request in gcs_server.requests[before:]) < 200_000


def test_converting_views_does_not_read_their_storage_for_each(tmp_path, monkeypatch):
    state = list(torch.arange(6 * MIB, dtype=torch.int32).split(MIB))
    torch.save(state, tmp_path / "a.pt")
    monkeypatch.setattr(base, "_BATCH_SIZE", MIB)
    with bytes_read(monkeypatch) as sizes:
        checkpoint.convert(tmp_path / "a.pt", tmp_path / "ours")
    assert sum(sizes) < 2 * 24 * MIB
    assert_equal(checkpoint.load(tmp_path / "ours"), state)


@pytest.mark.parametrize("keys", [None, ["0", "2", "3"]])
def test_neighbours_in_one_storage_each_get_their_own_bytes(tmp_path, keys):
    parts = torch.arange(2_500_000, dtype=torch.int32).split(700_001)
    state = {str(n): parts[n] for n in (3, 0, 2, 1)}
    torch.save(state, tmp_path / "a.pt")
    expected = {key: state[key] for key in keys or state}
    assert_equal(checkpoint.load(tmp_path / "a.pt", keys=keys), expected)


def test_a_tensor_too_large_to_hold_converts_in_parts(tmp_path, views, monkeypatch):
    torch.save(views, tmp_path / "a.pt")
    monkeypatch.setattr(base, "_MAX_HELD", 3 * MIB)
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "ours")
    assert_equal(checkpoint.load(tmp_path / "ours"), views)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_archives_are_refused_by_name(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), tmp_path / "script.pt")
    with zipfile.ZipFile(tmp_path / "notes.zip", "w") as archive:
        archive.writestr("notes.txt", "no weights")
    (tmp_path / "bzip.pt").write_bytes(rezipped(saved(STATE), zipfile.ZIP_BZIP2))
    for name, what in ("script.pt", "TorchScript"), ("notes.zip", "zip"), ("bzip.pt", "method 12"):
        with pytest.raises(Unimplemented, match=f"{name}.*{what}"):
            checkpoint.load(tmp_path / name)


def test_several_archives_in_one_file_are_not_taken_for_one(tmp_path):
    (tmp_path / "a.pt").write_bytes(saved(WEIGHT) + saved(WEIGHT + 1))
    with pytest.raises(DataLoss, match="several archives"):
        checkpoint.load(tmp_path / "a.pt")


def test_a_zip_bomb_is_refused_before_it_is_inflated(tmp_path):
    data = rezipped(saved(STATE), zipfile.ZIP_DEFLATED, {"data.pkl": b"]" * (8 * MIB)})
    claiming = bytearray(rezipped(saved(STATE), zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", claiming, claiming.rindex(b"archive/data/0") - 22, 1 << 31)
    for bomb, reason in (data, "over the limit"), (claiming, "more bytes than it can inflate to"):
        (tmp_path / "a.pt").write_bytes(bomb)
        tracemalloc.start()
        with pytest.raises(DataLoss, match=reason):
            checkpoint.load(tmp_path / "a.pt")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MIB
