"""The gguf library writes the files here."""

import json
import struct
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import modfs
from modfs import checkpoint
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss, InvalidArgument, Unimplemented
from tests.checkpoint.sources.support import (
    assert_boxes_read,
    assert_every_call_reads,
    corruptions,
    peak_of,
)
from tests.checkpoint.support import LFS_POINTER, assert_same, random_array

pytestmark = pytest.mark.filterwarnings("ignore:.*read as float32:RuntimeWarning")

NAMES = ["float32", "float16", "float64", "int8", "int16", "int32", "int64"]
STATE = {name: np.arange(24).reshape(2, 3, 4).astype(name) for name in NAMES}


def write(path, state, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_block_count(2)
    writer.add_token_list(["a", "é"])
    for name, value in state.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(kind, rows, per_row=2):
    return random_array((rows, per_row * gguf.GGML_QUANT_SIZES[kind][1]), "uint8")


def test_plain_tensors_read_on_every_scheme_in_numpys_order(root, tmp_path):
    half = np.arange(6).reshape(2, 3).astype(DTYPES["bfloat16"])
    write(tmp_path / "m.gguf", STATE | {"half": (half.view("uint8"), Type.BF16)}, alignment=128)
    modfs.copy(tmp_path / "m.gguf", f"{root}/m.gguf")
    assert_every_call_reads(root, STATE | {"half": half}, "gguf", f"{tmp_path}/out")
    assert_boxes_read(f"{root}/m.gguf", "int16", STATE["int16"])


def test_a_big_endian_file_gives_the_same_values(tmp_path):
    state = STATE | {"q": (blocks(Type.Q8_0, 1), Type.Q8_0)}
    write(tmp_path / "m.gguf", state, endianess=gguf.GGUFEndian.BIG)
    with pytest.warns(RuntimeWarning, match="skipped q .*big-endian"):
        assert_same(checkpoint.load(tmp_path / "m.gguf"), STATE)


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K, Type.IQ4_NL])
def test_quantized_tensors_are_their_weights_and_say_so(tmp_path, kind):
    path = write(tmp_path / "m.gguf", {"w": (blocks(kind, 5), kind)})
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks(kind, 5), kind)
    with pytest.warns(RuntimeWarning, match=f"quantized as {kind.name} are read as float32: w"):
        assert_every_call_reads(path, {"w": weights}, "gguf", tmp_path)
    assert_boxes_read(path, "w", weights)


def test_a_type_that_cannot_be_undone_is_skipped_by_name(tmp_path):
    path = write(tmp_path / "m.gguf", STATE | {"q": (blocks(Type.Q8_K, 1), Type.Q8_K)})
    with pytest.warns(RuntimeWarning, match="skipped q .*Q8_K"):
        assert_same(checkpoint.load(path), STATE)


def test_only_quantized_tensors_need_the_extra(tmp_path, monkeypatch):
    plain = write(tmp_path / "plain.gguf", STATE)
    packed = write(tmp_path / "packed.gguf", {"w": (blocks(Type.Q4_0, 1), Type.Q4_0)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_same(checkpoint.load(plain), STATE)
    with pytest.raises(Unimplemented, match=r"GGUF.*modfs\[gguf\]"):
        checkpoint.load(packed)


def test_inspect_shows_the_metadata(tmp_path):
    metadata = checkpoint.inspect(write(tmp_path / "m.gguf", STATE)).metadata
    assert (metadata["general.architecture"], metadata["llama.block_count"]) == ("llama", "2")
    assert json.loads(metadata["tokenizer.ggml.tokens"]) == ["a", "é"]


def test_a_part_stands_for_the_whole_model_and_never_alone(tmp_path):
    write(tmp_path / "m.gguf", STATE, split_max_tensors=3, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for uri in [tmp_path, *parts]:
        assert_same(checkpoint.load(uri), STATE)
    parts[2].rename(tmp_path / "renamed.gguf")
    with pytest.raises(DataLoss, match=f"{parts[2].name}.*missing"):
        checkpoint.load(parts[1])
    with pytest.raises(InvalidArgument, match="one of 4 parts"):
        checkpoint.load(tmp_path / "renamed.gguf")
    modfs.copy(parts[1], parts[2])
    with pytest.raises(DataLoss, match="not part 3 of 4"):
        checkpoint.load(parts[0])


def test_keys_fetch_little_else(tmp_path, gs_root, reads):
    write(tmp_path / "m.gguf", {"big": random_array(1 << 18)} | STATE)
    modfs.write_bytes(f"{gs_root}/m.gguf", (tmp_path / "m.gguf").read_bytes())
    assert_same(checkpoint.load(f"{gs_root}/m.gguf", keys="int8"), {"int8": STATE["int8"]})
    assert 0 < sum(reads) < 8 << 10


def test_converting_holds_a_part_of_a_tensor(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": (blocks(Type.Q4_0, 4096, 128), Type.Q4_0)})
    assert peak_of(lambda: checkpoint.convert(path, tmp_path / "out")) < 32 << 20
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks(Type.Q4_0, 4096, 128), Type.Q4_0)
    assert_same(checkpoint.load(tmp_path / "out"), {"w": weights})


FIELD = struct.pack("<4sIQQQc", b"GGUF", 3, 0, 1, 1, b"k")


@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        (LFS_POINTER, DataLoss, "Git LFS"),
        (b"tjgg" + bytes(40), Unimplemented, "from before GGUF"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 1 << 60, 0), DataLoss, "cut short"),
        (struct.pack("<4sIQQ", b"GGUF", 1, 0, 0), Unimplemented, "version 1 of GGUF"),
        (FIELD + struct.pack("<IIQ", 9, 8, 1 << 50), DataLoss, "cut short"),
        (FIELD + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 200, DataLoss, "nested"),
        (FIELD + struct.pack("<IIQ", 9, 0, 6 << 20) + bytes(6 << 20), DataLoss, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_past_a_limit_or_with_a_false_count_is_refused(tmp_path, data, error, cause):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(error, match=cause):
        checkpoint.load(tmp_path / "m.gguf")


def test_a_changed_count_or_shape_shows_in_the_layout(tmp_path):
    sound = write(path := tmp_path / "m.gguf", STATE).read_bytes()
    path.write_bytes(sound[:8] + bytes([len(STATE) - 1]) + sound[9:])
    with pytest.raises(DataLoss, match="follow the last tensor"):
        checkpoint.load(path)
    path.write_bytes(sound.replace(struct.pack("<3Q", 4, 3, 2), struct.pack("<3Q", 4, 1, 2), 1))
    with pytest.raises(DataLoss, match="does not begin where"):
        checkpoint.load(path)


def test_corruption_never_escapes_as_another_error(tmp_path, memory_root):
    write(tmp_path / "m.gguf", STATE | {"q": (blocks(Type.Q4_0, 16, 1), Type.Q4_0)})
    modfs.copy(tmp_path / "m.gguf", uri := f"{memory_root}/m.gguf")
    assert not any(is_short for _, is_short in corruptions(uri, [uri], 400))
