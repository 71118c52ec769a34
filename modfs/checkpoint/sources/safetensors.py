"""Other tools' safetensors: one file, or the shards that a Hugging Face index names."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modfs import uri as uris
from modfs.abi import RandomAccessFile
from modfs.checkpoint.format import diagnosis
from modfs.checkpoint.format.index import Shard
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE, check_tensor_count
from modfs.checkpoint.format.names import RESERVED, abridge
from modfs.checkpoint.format.tensors import Piece, StoredSpec, StoredTensor, make_shape, make_spec
from modfs.checkpoint.sources.shard_files import ShardFiles, read_range
from modfs.checkpoint.sources.sharded import ShardedSource
from modfs.checkpoint.sources.unreadable import refuse_if_known
from modfs.dtypes import CODES, FLOAT4_PAIRS, can_pack
from modfs.errors import DataLoss, InvalidArgument, Unimplemented
from modfs.files.location import Location
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

_DTYPES = {code: name for name, code in CODES.items()}
_TORCH_SAVE_SIGNS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


class _Header(NamedTuple):
    shard: Shard
    tensors: list[StoredTensor]
    skipped: dict[str, str]
    metadata: dict[str, str]


class SafetensorsSource(ShardedSource):
    format = "safetensors"
    unchecked = "the tensors' values, for which safetensors files keep no checksums"

    def __init__(
        self, directory: Location, names: Sequence[str], weight_map: Mapping[str, str], verify: bool
    ) -> None:
        files = ShardFiles(directory)

        def read_header(number: int) -> _Header:
            with files.open(names[number]) as file:
                return _read_header(file, number, names[number], directory.child(names[number]).uri)

        try:
            headers = map_in_threads(read_header, range(len(names)), threads_for(directory))
            found = {
                tensor.name: tensor
                for shard, tensors, _, _ in headers
                for tensor in tensors
                if weight_map.get(tensor.name, shard.name) == shard.name
            }
            self.skipped = {
                key: what
                for shard, _, skipped, _ in headers
                for key, what in skipped.items()
                if weight_map.get(key, shard.name) == shard.name
            }
            for key, name in weight_map.items():
                if key not in found and key not in self.skipped:
                    raise files.damage(name, f"the file lacks {key!r}, which the index puts there")
        except BaseException:
            files.close()
            raise
        self.skeleton = found
        self.metadata = {}
        items = dict.fromkeys(item for header in headers for item in header.metadata.items())
        self.disputed = [key for key, text in items if self.metadata.setdefault(key, text) != text]
        self._uri = directory.uri if weight_map else directory.child(names[0]).uri
        super().__init__(files, [header.shard for header in headers], list(found.values()), verify)

    def require(self, keys: Sequence[str] | None) -> None:
        asked = keys if keys is not None else [] if self.tensors else self.skipped
        if blocked := [f"{key!r} ({self.skipped[key]})" for key in asked if key in self.skipped]:
            raise Unimplemented(f"modfs cannot read {abridge(blocked)}", self._uri)


def shard_names(weight_map: Mapping[str, Any], uri: str) -> list[str]:
    """Return the files that another tool's index names, none of them outside its directory."""
    for name in weight_map.values():
        if not isinstance(name, str) or not all(map(uris.is_name, name.split("/"))):
            raise DataLoss(f"the index names {name!r:.120}, not a file inside its directory", uri)
    return sorted(set(weight_map.values()))


def _read_header(file: RandomAccessFile, number: int, name: str, uri: str) -> _Header:
    prefix = read_range(file, 0, diagnosis.PREFIX_SIZE)
    length = int.from_bytes(prefix[:8], "little")
    if length > MAX_HEADER_SIZE and prefix[8:10] == b'{"':
        raise DataLoss(
            f"the header claims {length} bytes, over the limit of {MAX_HEADER_SIZE}", uri
        )
    if length > MAX_HEADER_SIZE or prefix[8:].lstrip()[:1] != b"{":
        if what := diagnosis.identify(prefix):
            raise DataLoss(f"the file is {what}", uri)
        refuse_if_known(prefix, uri)
        if prefix.startswith(_TORCH_SAVE_SIGNS):
            raise Unimplemented("this is a zip archive or a torch.save file, not safetensors", uri)
        if not name.lower().endswith(".safetensors"):
            raise InvalidArgument("this is not a checkpoint or a safetensors file", uri)
        raise DataLoss("the file is damaged, only partly downloaded, or not safetensors", uri)
    header_size = 8 + length
    if header_size > file.stat.size:
        raise DataLoss("the file is cut short or only partly downloaded, inside its header", uri)

    try:
        header = json.loads(read_range(file, 8, length), object_pairs_hook=_without_repeats)
        metadata = _metadata(header.pop(RESERVED, None))
        check_tensor_count(len(header), uri)
        tensors, skipped, size = [], {}, header_size
        ranges = [(make_shape(entry["data_offsets"]), key) for key, entry in header.items()]
        for (start, stop), key in sorted(ranges, key=operator.itemgetter(0)):
            spec = _spec(header[key]["dtype"], header[key]["shape"])
            if isinstance(spec, str):
                skipped[key] = spec
            elif stop - start != spec.nbytes:
                raise ValueError(
                    f"{key!r} has {stop - start} bytes, and its shape needs {spec.nbytes}"
                )
            else:
                piece = Piece(number, size, spec.nbytes, None, None)
                tensors.append(StoredTensor(key, spec, (piece,)))
            if header_size + start != size or stop < start:
                raise ValueError(f"{key!r} overlaps another tensor or follows a gap")
            size += stop - start
    except RecursionError:
        raise DataLoss("the header is nested too deep", uri) from None
    except (LookupError, TypeError, ValueError) as error:
        reason = str(error) if isinstance(error, ValueError) else f"{error!r:.120}"
        raise DataLoss(f"the header is malformed: {reason}", uri) from error
    return _Header(Shard(name, size, header_size, None), tensors, skipped, metadata)


def _spec(code: Any, shape: Any) -> StoredSpec | str:
    """Return a tensor's spec, or else what it is."""
    if code in _DTYPES:
        return make_spec("numpy", _DTYPES[code], shape)
    if not isinstance(code, str):
        raise ValueError(f"{code!r:.40} is not a dtype")
    sizes = make_shape(shape)
    if code != "F4":
        return f"a tensor of the unsupported dtype {code!r:.40}"
    if not can_pack(sizes):
        return "an F4 tensor whose rows end inside a byte"
    return make_spec("numpy", FLOAT4_PAIRS, (*sizes[:-1], sizes[-1] // 2))


def _metadata(found: Any) -> dict[str, str]:
    """The format allows only strings. Some writers put any JSON there, which is kept as text."""
    items = found.items() if isinstance(found, dict) else [(RESERVED, found)] if found else []
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in items}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("a name appears twice")
    return result
