"""What a TensorFlow checkpoint's `.index` and `checkpoint` files say."""

from __future__ import annotations

import re

from modfs import uri as uris
from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.tensors import Box, Piece, Shape, StoredSpec, StoredTensor, make_spec
from modfs.checkpoint.sources.tensorflow.leveldb import Message, read_table
from modfs.errors import DataLoss, Unimplemented

_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
}
_NOT_ARRAYS = {7: "a string", 20: "a resource", 21: "a variant"}
_VERSION = 1
_WHOLE_AXIS = -1

# The fields of BundleHeaderProto, VersionDef, BundleEntryProto, and the messages in the last.
_SHARD_COUNT, _IS_BIG_ENDIAN, _VERSIONS = 1, 2, 3
_MIN_CONSUMER = 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_DIMENSIONS, _DIMENSION_SIZE = 2, 1
_EXTENTS, _START, _LENGTH = 1, 1, 2

_LATEST = re.compile(rb"""(?m)^\s*model_checkpoint_path\s*:\s*(["'])((?:\\.|[^\\\n])*?)\1""")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")


class BundleIndex:
    """A parsed `.index` file. If it is malformed, this raises `ValueError`."""

    def __init__(self, data: bytes, *, verify: bool) -> None:
        self._table = read_table(data, verify=verify)
        if b"" not in self._table:
            raise ValueError("it has no header")
        header = Message(self._table[b""])
        if header.message(_VERSIONS).number(_MIN_CONSUMER) > _VERSION:
            raise Unimplemented("this is a newer kind of TensorFlow checkpoint than modfs reads")
        if header.number(_IS_BIG_ENDIAN):
            raise Unimplemented("this TensorFlow checkpoint is from a big-endian machine")
        self._shard_count = header.number(_SHARD_COUNT)
        self._shards: dict[int, int] = {}
        self.tensors: list[StoredTensor] = []
        self.skipped: dict[str, str] = {}
        self.crcs: dict[Piece, int] = {}
        for key, value in self._table.items():
            if key and not key.startswith(b"\0"):  # Those are slices, found from their variable.
                self._add(key, Message(value))
        self.suffixes = [f".data-{n:05}-of-{self._shard_count:05}" for n in self._shards]
        """What follows the prefix in the name of each file, in the order that pieces count them."""

    def _add(self, key: bytes, entry: Message) -> None:
        name, code = key.decode(errors="surrogateescape"), entry.number(_DTYPE)
        if code not in _DTYPES:
            self.skipped[name] = _NOT_ARRAYS.get(code, f"of TensorFlow's dtype {code}")
            return
        spec = make_spec("numpy", _DTYPES[code], _shape(entry))
        pieces = [self._slice(key, spec, part) for part in entry.messages(_SLICES)]
        if pieces and not boxes.tile((piece.box for piece in pieces if piece.box), spec.shape):
            raise ValueError(f"the slices of {name!r} do not cover it exactly once")
        self.tensors.append(StoredTensor(name, spec, tuple(pieces or [self._piece(entry, spec)])))

    def _slice(self, key: bytes, whole: StoredSpec, part: Message) -> Piece:
        extents = [
            (e.number(_START), e.number(_LENGTH, _WHOLE_AXIS)) for e in part.messages(_EXTENTS)
        ]
        shape = tuple(
            size if length == _WHOLE_AXIS else length
            for (_, length), size in zip(extents, whole.shape, strict=True)
        )
        if (entry := self._table.get(_slice_key(key, extents))) is None:
            raise ValueError(f"a slice of {key.decode(errors='replace')!r} is missing")
        box = Box(tuple(start for start, _ in extents), shape)
        return self._piece(Message(entry), make_spec(whole.kind, whole.dtype, shape), box)

    def _piece(self, entry: Message, spec: StoredSpec, box: Box | None = None) -> Piece:
        if entry.number(_SIZE) != spec.nbytes or entry.number(_SHARD) >= self._shard_count:
            raise ValueError("an entry's size does not match its shape, or its shard is unknown")
        shard = self._shards.setdefault(entry.number(_SHARD), len(self._shards))
        piece = Piece(shard, entry.number(_OFFSET), spec.nbytes, None, box)
        self.crcs[piece] = entry.number(_CRC)
        return piece


def _shape(entry: Message) -> Shape:
    return tuple(d.number(_DIMENSION_SIZE) for d in entry.message(_SHAPE).messages(_DIMENSIONS))


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Spell a slice's key in TensorFlow's ordered code: 0, the name, the rank, the extents."""
    escaped = re.sub(rb"[\0\xff]", lambda match: match[0] + bytes([match[0][0] ^ 0xFF]), name)
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1" + rank + numbers


def _ordered(number: int) -> bytes:
    """A signed number in n bytes, with its first n bits inverted to tell the length."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def latest_prefix(text: bytes, uri: str) -> str:
    """Return the prefix that a `checkpoint` file names, relative to that file's directory."""
    found = _LATEST.findall(b"\n".join(text.removeprefix(b"\xef\xbb\xbf").splitlines()))
    if len({path for _, path in found}) != 1:
        raise DataLoss(
            'the file should be UTF-8 with one line `model_checkpoint_path: "PREFIX"`; '
            "name the checkpoint's .index file instead",
            uri,
        )
    raw = _ESCAPE.sub(lambda m: bytes([int(m[1], 8)]) if len(m[1]) > 1 else m[1], found[0][1])
    steps = [step for step in re.split(r"[/\\]", raw.decode(errors="replace")) if step != "."]
    if not steps or not uris.is_name(steps[-1]):
        raise DataLoss(f"model_checkpoint_path is {raw!r:.120}, which is no prefix", uri)
    # An absolute path says where the directory once was, and nothing outside it is ever read.
    is_inside = all(map(uris.is_name, steps)) and not steps[0].endswith(":")
    return "/".join(steps) if is_inside else steps[-1]
