"""Formats that modfs knows by sight and does not read. Such a file is not damaged."""

from __future__ import annotations

import re
from typing import NoReturn

from modfs.checkpoint.format import diagnosis
from modfs.checkpoint.sources.formats import Format, Root
from modfs.errors import Unimplemented

_SAVE_AGAIN = "load it with its own library, and save the arrays"
_UNPACK = "unpack it first"

_SIGNS = {
    rb"\x89HDF\r\n\x1a\n": ("an HDF5 file, as Keras writes", _SAVE_AGAIN),
    rb"PK\x03\x04.{26}(metadata|config)\.json": ("a Keras archive", _SAVE_AGAIN),
    rb"\x08[\x01-\x20]\x12.(pytorch|onnx|tf2onnx|skl2onnx)": ("an ONNX model", _SAVE_AGAIN),
    rb".{4}ORTM": ("an ONNX Runtime model", _SAVE_AGAIN),
    rb".{4}TFL3": ("a TensorFlow Lite (tflite) model", _SAVE_AGAIN),
    rb".{4}ET\d\d": ("an ExecuTorch program", _SAVE_AGAIN),
    rb"lmgg|fmgg|tjgg": ("a GGML file, from before GGUF", _SAVE_AGAIN),
    rb"ftrt|ptrt": ("a TensorRT engine", _SAVE_AGAIN),
    rb"PAR1": ("a Parquet file", _SAVE_AGAIN),
    # torch.save's old format is a pickle too, of a number that takes ten bytes.
    rb"\x80[\x02-\x05](?!(\x95.{8})?\x8a\x0a)(.{12}|.*\.\Z)": ("a pickle", _SAVE_AGAIN),
    rb"\([dl]p\d\n|[}\]]q[\0\x01]|c[\w.]+\n\w+\n(p\d\n|q[\0\x01])": ("a pickle", _SAVE_AGAIN),
    rb".{257}ustar": ("a tar archive", _UNPACK),
    rb"\x1f\x8b\x08": ("compressed with gzip", _UNPACK),
    rb"BZh[1-9]1AY": ("compressed with bzip2", _UNPACK),
    rb"\xfd7zXZ\0": ("compressed with xz", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _UNPACK),
    rb"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", _UNPACK),
    rb"\0\x05\x16\x07": ("macOS's AppleDouble note on another file", "name the file without `._`"),
}
# These have no fixed first bytes, only a likely one.
_SUFFIXES = {
    ".onnx": (rb"[\x08\x12\x3a]", "an ONNX model"),
    ".mlmodel": (rb"\x08", "a Core ML model"),
    ".pb": (rb"[\x08\x0a\x12]", "a protocol buffer, such as a frozen TensorFlow graph"),
    ".caffemodel": (rb"[\x0a\x12\xa2]", "a Caffe model"),
    ".pt2": (rb"PK", "a torch.export program"),
    ".keras": (rb"PK", "a Keras archive"),
    ".joblib": (rb"\x78", "a compressed pickle, as joblib writes"),
    ".params": (rb"\x12\x01", "MXNet's parameters"),
}
_MODEL_SUFFIXES = (
    ".h5",
    ".hdf5",
    ".keras",
    ".onnx",
    ".tflite",
    ".pte",
    ".pt2",
    ".mlmodel",
    ".nemo",
)
_MODEL_NAMES = re.compile(r".*(model|weights|params).*\.(pkl|pickle|joblib|pdparams|tar)", re.I)


def _identify(name: str, head: bytes) -> tuple[str, str] | None:
    if diagnosis.is_safetensors(head):  # Its first bytes are a length, and can be anything.
        return None
    for sign, found in _SIGNS.items():
        if re.match(sign, head, re.DOTALL):
            return found
    for suffix, (sign, what) in _SUFFIXES.items():
        if name.lower().endswith(suffix) and re.match(sign, head):
            return what, _SAVE_AGAIN
    return None


def _refuse(root: Root, verify: bool) -> NoReturn:
    found = _identify(root.name, root.head)
    assert found
    raise _unimplemented(found, root.file.uri)


def refuse_if_known(head: bytes, uri: str) -> None:
    """Refuse a file whose name promised another format."""
    if found := _identify("", head):
        raise _unimplemented(found, uri)


def _unimplemented(found: tuple[str, str], uri: str) -> Unimplemented:
    what, advice = found
    return Unimplemented(f"the file is {what}, and modfs does not read that; {advice}", uri)


UNREADABLE = Format(
    recognizes=lambda root: _identify(root.name, root.head) is not None,
    open=_refuse,
    offers=lambda folder: [
        *folder.ending_in(*_MODEL_SUFFIXES),
        *filter(_MODEL_NAMES.fullmatch, folder.files),
    ],
)
