"""The index: the one file that commits a checkpoint, and says where all its bytes are."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from modfs.checkpoint.format import boxes, diagnosis
from modfs.checkpoint.format.collector import collector_paused
from modfs.checkpoint.format.limits import MAX_INDEX_SIZE, MAX_TENSORS, check_tensor_count
from modfs.checkpoint.format.tensors import (
    CHUNK_SIZE,
    DIGEST_SIZE,
    OutgoingPiece,
    Piece,
    StoredSpec,
    StoredTensor,
    make_shape,
    make_spec,
    new_record,
)
from modfs.checkpoint.format.tree import decode
from modfs.checkpoint.format.versions import format_needed
from modfs.errors import (
    DataLoss,
    Error,
    InvalidArgument,
    NotADirectory,
    NotFound,
    ResourceExhausted,
    Unimplemented,
)
from modfs.files.copying import integrity, order
from modfs.files.copying.integrity import INDEX_OPENING
from modfs.files.copying.order import SHARD_NAME
from modfs.files.location import Location
from modfs.files.rereading import read_settled

FORMAT = integrity.INDEX_FORMAT
SINGLE_NAME = order.SINGLE_NAME

_part_spec = lru_cache(maxsize=1024)(make_spec)


class Shard(NamedTuple):
    """One safetensors file of a checkpoint."""

    name: str
    size: int
    header_size: int
    """All that comes before the first tensor."""
    header_digest: bytes | None
    origin: str | None = None
    """The name under which its bytes were first written, if a later step may clone it."""
    blake3: str | None = None
    store_checksum: str | None = None
    """What its store said of it, as `algorithm:value`."""


_CLONE_FIELDS = "origin", "blake3", "store_checksum"


class WrittenShard(NamedTuple):
    shard: Shard
    pieces: Sequence[OutgoingPiece]
    """In the order of their bytes."""
    digests: bytes


class Stamp(NamedTuple):
    """Under which claim a manager saved a step."""

    epoch: int
    token: str
    step: int
    metric: str | None
    """For when the step's record is another save's."""
    keeps_all: bool
    """Whether the manager deletes no good step."""


class Contents(NamedTuple):
    save_id: str
    shards: list[Shard]
    tensors: list[StoredTensor]
    skeleton: Any


@collector_paused()
def encode(
    save_id: str,
    tree: Any,
    specs: Sequence[StoredSpec],
    shards: Sequence[WrittenShard],
    split_names: Mapping[int, str] | None = None,
    stamp: Stamp | None = None,
    metadata: Mapping[str, str] | None = None,
) -> bytes:
    """Return an index. `specs` has each tensor's, and `split_names` names those held as boxes."""
    types: dict[StoredSpec, int] = {}
    tensors = [types.setdefault(spec, len(types)) for spec in specs]
    document = {
        "modfs": {
            "checksum": integrity.BLANK_SEAL,
            "format": format_needed(tree, (spec.dtype for spec in types)),
            "save_id": save_id,
            **({"stamp": stamp._asdict()} if stamp else {}),
            **({"metadata": dict(metadata)} if metadata else {}),
            "types": [[spec.kind, spec.dtype, spec.shape] for spec in types],
            "tensors": tensors,
            "split_names": split_names or {},
            "shards": [_encode_shard(written) for written in shards],
            "tree": tree,
        },
        "metadata": {"total_size": sum(spec.nbytes for spec in specs)},
        "weight_map": {piece.key: shard.name for shard, pieces, _ in shards for piece in pieces},
    }
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False)
    if len(specs) > MAX_TENSORS:  # Each rank has counted only its own.
        raise InvalidArgument(f"there are {len(specs)} tensors, over the limit of {MAX_TENSORS}")
    if len(text) > MAX_INDEX_SIZE:
        raise InvalidArgument(
            f"the index would be {len(text)} bytes, over the limit of {MAX_INDEX_SIZE}; "
            "keep bulky values in arrays"
        )
    return integrity.seal(INDEX_OPENING, text.encode())


def _encode_shard(written: WrittenShard) -> dict[str, Any]:
    shard = written.shard
    assert shard.header_digest is not None
    return {
        "name": shard.name,
        "size": shard.size,
        "header_size": shard.header_size,
        "header_checksum": shard.header_digest.hex(),
        "pieces": [
            piece.tensor
            if piece.offsets is None
            else [piece.tensor, piece.offsets, piece.spec.shape]
            for piece in written.pieces
        ],
        "checksums": written.digests.hex(),
        **{name: value for name in _CLONE_FIELDS if (value := getattr(shard, name))},
    }


def padded(data: bytes) -> bytes:
    """Return an index that says the same in other bytes, for a store whose versions are hashes."""
    if len(data) >= MAX_INDEX_SIZE:
        raise ResourceExhausted(f"the index has reached the limit of {MAX_INDEX_SIZE} bytes")
    return integrity.seal(INDEX_OPENING, data + b"\n")


def renamed(data: bytes, old_id: str, new_id: str) -> bytes:
    """Return an index that says the same of a save with another id, and of its shards' names."""
    return integrity.seal(INDEX_OPENING, data.replace(old_id.encode(), new_id.encode()))


def are_alike(data: bytes | None, other: bytes | None) -> bool:
    """Whether two indexes are the same, but for what `padded` changes."""
    start = len(INDEX_OPENING) + len(integrity.BLANK_SEAL)
    return bool(data and other and data[start:].rstrip(b"\n") == other[start:].rstrip(b"\n"))


def read(location: Location) -> bytes | None:
    """Return the bytes of an index as they are now, or None if there is none."""

    def read_once() -> bytes:
        data = location.read_bytes(0, CHUNK_SIZE)
        if len(data) < CHUNK_SIZE:
            return data
        if (size := location.stat().size) > MAX_INDEX_SIZE:
            message = f"the index has {size} bytes, over the limit of {MAX_INDEX_SIZE}"
            raise DataLoss(message, location.uri)
        return location.read_bytes(0, MAX_INDEX_SIZE)

    try:
        return read_settled(read_once, partial(integrity.is_sealed, INDEX_OPENING), location.uri)
    except (NotFound, NotADirectory):
        return None


class Index:
    """A parsed index, ours or another tool's. Damage is `DataLoss`."""

    @collector_paused()
    def __init__(self, data: bytes, uri: str, *, verify: bool = True) -> None:
        self._uri = uri
        intact = integrity.is_sealed(INDEX_OPENING, data)
        mismatch = DataLoss("the index does not match its checksum: it is damaged or edited", uri)
        if verify and not intact and data.startswith(INDEX_OPENING):
            raise mismatch
        try:
            self._document = json.loads(data)
        except RecursionError:
            raise DataLoss("the index is nested too deep", uri) from None
        except ValueError as error:
            cause = (
                diagnosis.identify(data)
                or f"not valid JSON: damaged, edited or only partly downloaded ({error})"
            )
            raise DataLoss(f"the index is {cause}", uri) from None
        document = self._document if isinstance(self._document, dict) else {}
        weight_map = document.get("weight_map")
        self.weight_map: dict[str, Any] = weight_map if isinstance(weight_map, dict) else {}

        self.is_ours = integrity.is_our_index(document)
        if not self.is_ours:
            if not self.weight_map:
                raise DataLoss("the index is damaged: its weight_map is missing or empty", uri)
            check_tensor_count(len(self.weight_map), uri)
            return
        if verify and not intact:
            raise mismatch
        with self._parsing():
            version = document["modfs"]["format"]
            if type(version) is not int or version < 1:
                raise ValueError(f"{version!r:.80} is not a format")
        if version > FORMAT:
            raise Unimplemented(
                f"the checkpoint has format {version}, and this modfs reads up to format {FORMAT}; "
                "upgrade modfs",
                uri,
            )

    @property
    def format(self) -> int:
        return int(self._document["modfs"]["format"])

    @property
    def save_id(self) -> str:
        with self._parsing():
            return str(self._document["modfs"]["save_id"])

    @property
    def stamp(self) -> Stamp | None:
        with self._parsing():
            if (fields := self._document["modfs"].get("stamp")) is None:
                return None
            epoch, token, step, metric, keeps_all = (fields[name] for name in Stamp._fields)
            metric = metric and repr(float(metric))
            return Stamp(int(epoch), str(token), int(step), metric, bool(keeps_all))

    @property
    def metadata(self) -> dict[str, str]:
        with self._parsing():
            found = self._document["modfs"].get("metadata", {})
            if type(found) is not dict or not all(type(text) is str for text in found.values()):
                raise ValueError("the metadata is not a map of strings")
            return found

    def shards(self) -> list[Shard]:
        with self._parsing():
            shards = [_decode_shard(record) for record in self._document["modfs"]["shards"]]
            if len({shard.name for shard in shards}) < len(shards):
                raise ValueError("a shard is listed twice")
            return shards

    @collector_paused()
    def contents(self) -> Contents:
        shards = self.shards()
        with self._parsing():
            section = self._document["modfs"]
            check_tensor_count(len(section["tensors"]), self._uri)
            types = dict(enumerate(make_spec(*row) for row in section["types"]))
            tensors = [StoredTensor("", types[number], ()) for number in section["tensors"]]
            keys = iter(self.weight_map)
            split: dict[int, list[Piece]] = {}
            for number, record in enumerate(section["shards"]):
                _place_pieces(number, record, tensors, keys, split)
            tile = cache(boxes.tile)  # Many tensors are cut alike.
            for number, pieces in split.items():
                _join_pieces(tensors[number], section["split_names"][str(number)], pieces, tile)
            if not all(tensor.pieces for tensor in tensors):
                raise ValueError("a tensor has no pieces")
            skeleton = decode(section["tree"], tensors)
            if format_needed(section["tree"], (s.dtype for s in types.values())) > self.format:
                raise ValueError(f"it holds a value or a dtype that format {self.format} lacks")
            return Contents(self.save_id, shards, tensors, skeleton)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (LookupError, RecursionError, TypeError, ValueError, StopIteration) as error:
            reason = str(error) if isinstance(error, ValueError) else f"{error!r:.120}"
            raise DataLoss(f"the index is malformed: {reason}", self._uri) from error


def _decode_shard(record: dict[str, Any]) -> Shard:
    if not SHARD_NAME.fullmatch(record["name"]):
        raise ValueError(f"{record['name']!r:.120} is not the name of a shard")
    size, header_size = make_shape([record["size"], record["header_size"]])
    digest = bytes.fromhex(record["header_checksum"])
    return Shard(record["name"], size, header_size, digest, *map(record.get, _CLONE_FIELDS))


def _place_pieces(
    shard: int,
    record: dict[str, Any],
    tensors: list[StoredTensor],
    keys: Iterator[str],
    split: dict[int, list[Piece]],
) -> None:
    """Give a shard's pieces to their tensors. They lie end to end, so no byte goes unchecked."""
    digests = bytes.fromhex(record["checksums"])
    start, first_digest = record["header_size"], 0
    for row in record["pieces"]:
        number, box = (row, None) if type(row) is int else (row[0], boxes.make_box(*row[1:]))
        if not 0 <= number < len(tensors) or tensors[number].pieces:
            raise ValueError(f"the tensor {number} is unknown or stored twice")
        tensor, key = tensors[number], next(keys)
        spec = tensor.spec
        nbytes = spec.nbytes if box is None else _part_spec(spec.kind, spec.dtype, box.shape).nbytes
        last_digest = first_digest + -(-nbytes // CHUNK_SIZE) * DIGEST_SIZE
        piece = new_record(Piece, (shard, start, nbytes, digests[first_digest:last_digest], box))
        if box is None:
            tensor.name, tensor.pieces = key, (piece,)
        else:
            split.setdefault(number, []).append(piece)
        start, first_digest = start + nbytes, last_digest
    if start != record["size"] or first_digest != len(digests):
        raise ValueError(f"the pieces of {record['name']} do not add up to it")


def _join_pieces(
    tensor: StoredTensor, name: Any, pieces: list[Piece], tile: Callable[..., bool]
) -> None:
    covered = tile(tuple([piece.box for piece in pieces]), tensor.spec.shape)
    if tensor.pieces or not covered:
        raise ValueError(f"the pieces of {name!r} do not cover it exactly once")
    tensor.name, tensor.pieces = str(name), tuple(pieces)
