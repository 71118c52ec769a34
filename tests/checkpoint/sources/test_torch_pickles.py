"""What lies beside the weights in a torch.save file: rebuilt, skipped or refused, and never run."""

import argparse
import collections
import datetime
import enum
import io
import pickle
import random
import sys
import tracemalloc
import types
import zipfile
import zoneinfo
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
import torch

import modfs
from modfs import checkpoint
from modfs.errors import DataLoss, Unimplemented
from tests.checkpoint.sources.torch_support import LEGACY, assert_equal, rezipped, saved
from tests.checkpoint.support import assert_same

WEIGHTS = {"w": torch.arange(4.0)}
PLAIN = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), inner=types.SimpleNamespace(n=[1])),
    "windows": PureWindowsPath("C:/runs/a"),
    "sets": [{1, "a", (2, 3)}, frozenset({b"x"}), set()],
    "recent": collections.deque([0.5, 0.25], maxlen=4),
    "numbers": (1 + 2j, 1 << 80, -0.0, True, None),
    "bytes": [b"", b"\xff\x00"],
    "torch": [torch.bfloat16, torch.device("cuda", 1), torch.device("cpu")],
    "keys": {(1, "a"): 2, 3: 4},
    "times": [
        datetime.date(2024, 2, 29),
        datetime.time(1, 2, 3, 4),
        datetime.timedelta(-1, 2, 3),
        datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC),
        datetime.datetime(2024, 7, 2, 3, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    ],
    "scalars": [np.float64(0.5), np.int8(-3), np.bool_(False), ml_dtypes.bfloat16(1.5)],
    "arrays": [
        np.arange(6, dtype=np.uint16).reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(1j),
        np.empty((0, 2), np.float32),
        np.arange(3).astype(ml_dtypes.bfloat16),
    ],
}

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


class Settings(dict):
    pass


class Scaled(torch.Tensor):
    pass


class Marker:
    """Unpickling it makes a directory."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return modfs.makedirs, (self.path,)


def with_pickle(data):
    return rezipped(saved(WEIGHTS), zipfile.ZIP_STORED, {"data.pkl": data})


@pytest.mark.parametrize("options", [{}, LEGACY, *({"pickle_protocol": n} for n in (1, 3, 4, 5))])
def test_plain_data_comes_back_as_itself(tmp_path, options):
    torch.save({"model": WEIGHTS, "plain": PLAIN}, tmp_path / "a.pt", **options)
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "ours")
    for name in "a.pt", "ours":
        state = checkpoint.load(tmp_path / name)
        assert_equal(state["model"], WEIGHTS)
        assert_same(state["plain"], PLAIN)


def test_kinds_that_a_checkpoint_lacks_load_as_their_plain_ones(tmp_path):
    pairs = [
        (collections.Counter({3: 1}), {3: 1}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (Settings(lr=0.1), {"lr": 0.1}),
        (torch.Size([2, 3]), (2, 3)),
        (bytearray(b"\xffa"), b"\xffa"),
        (np.str_("é"), "é"),
        (np.arange(3, dtype=">i4"), np.arange(3, dtype="=i4")),
    ]
    torch.save([stored for stored, _ in pairs], tmp_path / "a.pt")
    assert_same(checkpoint.load(tmp_path / "a.pt"), [loaded for _, loaded in pairs])


def test_a_module_keeps_its_versions_and_parameters_their_values(tmp_path):
    module = torch.nn.BatchNorm1d(2)
    module.weight.note = "an attribute changes how it is pickled"
    noted = torch.ones(2)
    noted.note = Colour.RED
    torch.save([module.state_dict(keep_vars=True), noted], tmp_path / "a.pt")
    loaded = checkpoint.load(tmp_path / "a.pt")
    assert_equal(loaded, [module.state_dict(), noted])
    assert loaded[0]._metadata == module.state_dict()._metadata


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_what_needs_code_is_skipped_by_name_and_never_run(tmp_path, options):
    others = {
        "marker": Marker(tmp_path / "ran"),
        "module": torch.nn.Linear(2, 2),
        "function": print,
        "enum": Colour.RED,
        "point": Point(1, 2),
        "subclass": torch.ones(2).as_subclass(Scaled),
        "meta": torch.empty(2, device="meta"),
        "objects": np.array([Colour.RED]),
        "masked": np.ma.masked_array([1, 2], [True, False]),
        "members": {Colour.RED},
    }
    state = {"model": WEIGHTS, "args": argparse.Namespace(lr=1, f=print), 0.5: 1, **others}
    torch.save(state, tmp_path / "a.pt", **options)
    with pytest.warns(RuntimeWarning, match="skipped args/f"):
        loaded = checkpoint.load(tmp_path / "a.pt")
    assert_equal(loaded.pop("model"), WEIGHTS)
    assert loaded == {"args": argparse.Namespace(lr=1)}
    skipped = checkpoint.inspect(tmp_path / "a.pt").skipped
    assert list(skipped) == ["args/f", "0.5", *others]
    assert skipped["module"] == "a torch.nn.modules.linear.Linear"
    assert not (tmp_path / "ran").exists()


def test_a_module_that_a_file_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("Thing = dict")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a.pt").write_bytes(with_pickle(b"\x80\x02]cnamed_by_a_file\nThing\n)Ra."))
    assert checkpoint.inspect(tmp_path / "a.pt").skipped == {"0": "a named_by_a_file.Thing"}
    assert "named_by_a_file" not in sys.modules


def test_a_trusted_tuple_or_tensor_class_loads_as_a_plain_one(tmp_path):
    torch.save([Point(1, 2), torch.ones(2).as_subclass(Scaled)], tmp_path / "a.pt")
    with torch.serialization.safe_globals([Point, Scaled]):
        assert_equal(checkpoint.load(tmp_path / "a.pt"), [(1, 2), torch.ones(2)])


def doubled(times):
    return b")" + b"2\x86" * times


BOMBS = {
    "a key that is nested": (b"})" + b"\x85" * 50_000 + b"Ns.", "nested more than 100"),
    "a key that doubles": (b"}" + doubled(64) + b"Ns.", "repeats values"),
    "a list inside itself": (b"]2a.", "contains itself"),
    "a huge string": (b"\x8d" + (1 << 40).to_bytes(8, "little") + b"a.", "cut short"),
    "a shape that doubles": (
        b"cnumpy._core.numeric\n_frombuffer\n(C\x00cnumpy\ndtype\n(Vf4\ntR(K\x03V<\ntb"
        + doubled(64)
        + b"VC\ntR.",
        "size or offset was expected",
    ),
    "keys that collide": (
        b"}(" + b"".join(b"L%d\nN" % (n * sys.hash_info.modulus) for n in range(2000)) + b"u.",
        "collide",
    ),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_pickle_bomb_is_refused(tmp_path, bomb):
    data, reason = BOMBS[bomb]
    (tmp_path / "a.pt").write_bytes(with_pickle(b"\x80\x04" + data))
    with pytest.raises(DataLoss, match=f"a.pt.*{reason}"):
        checkpoint.load(tmp_path / "a.pt")


def test_a_huge_memo_index_takes_no_memory(tmp_path):
    (tmp_path / "a.pt").write_bytes(with_pickle(b"\x80\x02]r\xff\xff\xff\xff."))
    assert checkpoint.load(tmp_path / "a.pt") == []


@pytest.mark.parametrize("make", [lambda: torch.ones(1), lambda: print], ids=["tensors", "skipped"])
def test_many_names_under_a_long_key_are_refused_in_little_memory(tmp_path, make):
    torch.save({"k" * 1_000_000: [make() for _ in range(1000)]}, tmp_path / "a.pt")
    tracemalloc.start()
    with pytest.raises(DataLoss, match="names repeat long keys, over the limit"):
        checkpoint.inspect(tmp_path / "a.pt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


def test_views_cannot_multiply_a_storage_without_bound(tmp_path):
    flat = torch.zeros(1 << 20, dtype=torch.uint8)
    torch.save([flat[start:] for start in range(1200)], tmp_path / "a.pt")
    with pytest.raises(DataLoss, match="expands its storage, over the limit"):
        checkpoint.inspect(tmp_path / "a.pt")


def test_a_tensor_cannot_reach_outside_its_storage(tmp_path):
    data = zipfile.ZipFile(io.BytesIO(saved(WEIGHTS))).read("archive/data.pkl")
    shape = pickle.BININT1 + b"\x04" + pickle.TUPLE1
    (tmp_path / "a.pt").write_bytes(with_pickle(data.replace(shape, b"K\x05\x85")))
    with pytest.raises(DataLoss, match="outside its storage"):
        checkpoint.load(tmp_path / "a.pt")


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_changed_pickle_with_no_checksum_loads_or_is_refused(memory_root, protocol):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "plain": PLAIN}
    data, rng = saved(state, pickle_protocol=protocol, **LEGACY), random.Random(protocol)
    loads = 0
    for _ in range(400):
        changed = bytearray(data)
        changed[rng.randrange(32, len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        modfs.write_bytes(f"{memory_root}/a.pt", changed)
        with suppress(DataLoss, Unimplemented):
            checkpoint.load(f"{memory_root}/a.pt")
            loads += 1
    assert 0 < loads < 400


def test_a_numpy_array_with_permuted_axes_loads(tmp_path):
    array = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    torch.save({"a": array}, tmp_path / "a.pt", pickle_protocol=5)
    np.testing.assert_array_equal(checkpoint.load(tmp_path / "a.pt")["a"], array)


def test_numpy_scalars_serve_as_keys(tmp_path):
    torch.save({np.int64(3): "cat", np.str_("dog"): 4}, tmp_path / "a.pt")
    assert checkpoint.load(tmp_path / "a.pt") == {3: "cat", "dog": 4}
