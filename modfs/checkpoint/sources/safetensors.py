"""Other tools' safetensors: one file, or the shards that a Hugging Face index names."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from modfs import uri as uris
from modfs.abi import RandomAccessFile
from modfs.checkpoint.format import diagnosis
from modfs.checkpoint.format.index import Shard
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE, check_tensor_count
from modfs.checkpoint.format.names import RESERVED
from modfs.checkpoint.format.tensors import Piece, StoredTensor, make_shape, make_spec
from modfs.checkpoint.sources.shard_files import ShardFiles, read_range
from modfs.checkpoint.sources.sharded import ShardedSource
from modfs.checkpoint.sources.unreadable import refuse_if_known
from modfs.dtypes import CODES
from modfs.errors import DataLoss, InvalidArgument, Unimplemented
from modfs.files.location import Location
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

_DTYPES = {code: name for name, code in CODES.items()}
_TORCH_SAVE_SIGNS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


class SafetensorsSource(ShardedSource):
    format = "safetensors"
    unchecked = "the tensors' values, for which safetensors files keep no checksums"

    def __init__(
        self, directory: Location, names: Sequence[str], weight_map: Mapping[str, str], verify: bool
    ) -> None:
        files = ShardFiles(directory)

        def read_header(number: int) -> tuple[Shard, list[StoredTensor]]:
            with files.open(names[number]) as file:
                return _read_header(file, number, names[number], directory.child(names[number]).uri)

        try:
            headers = map_in_threads(read_header, range(len(names)), threads_for(directory))
            found = {
                tensor.name: tensor
                for shard, tensors in headers
                for tensor in tensors
                if weight_map.get(tensor.name, shard.name) == shard.name
            }
            for key, name in weight_map.items():
                if key not in found:
                    raise files.damage(name, f"the file lacks {key!r}, which the index puts there")
        except BaseException:
            files.close()
            raise
        self.skeleton = found
        super().__init__(files, [shard for shard, _ in headers], list(found.values()), verify)


def shard_names(weight_map: Mapping[str, Any], uri: str) -> list[str]:
    """Return the files that another tool's index names, none of them outside its directory."""
    for name in weight_map.values():
        if not isinstance(name, str) or not all(map(uris.is_name, name.split("/"))):
            raise DataLoss(f"the index names {name!r:.120}, not a file inside its directory", uri)
    return sorted(set(weight_map.values()))


def _read_header(
    file: RandomAccessFile, number: int, name: str, uri: str
) -> tuple[Shard, list[StoredTensor]]:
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
        header.pop(RESERVED, None)
        check_tensor_count(len(header), uri)
        tensors = [_tensor(key, entry, number, header_size) for key, entry in header.items()]
        tensors.sort(key=lambda tensor: tensor.pieces[0][1:3])
        size = header_size
        for tensor in tensors:
            if tensor.pieces[0].start != size:
                raise ValueError(f"{tensor.name!r} overlaps another tensor or follows a gap")
            size += tensor.spec.nbytes
    except Unimplemented as error:
        error.uri = uri
        raise
    except RecursionError:
        raise DataLoss("the header is nested too deep", uri) from None
    except (LookupError, TypeError, ValueError) as error:
        reason = str(error) if isinstance(error, ValueError) else f"{error!r:.120}"
        raise DataLoss(f"the header is malformed: {reason}", uri) from error
    return Shard(name, size, header_size, None), tensors


def _tensor(key: str, entry: dict[str, Any], shard: int, header_size: int) -> StoredTensor:
    if entry["dtype"] not in _DTYPES:
        raise Unimplemented(f"{key!r} has the unsupported dtype {entry['dtype']!r:.40}")
    spec = make_spec("numpy", _DTYPES[entry["dtype"]], entry["shape"])
    start, stop = make_shape(entry["data_offsets"])
    if stop - start != spec.nbytes:
        raise ValueError(f"{key!r} has {stop - start} bytes, and its shape needs {spec.nbytes}")
    return StoredTensor(key, spec, (Piece(shard, header_size + start, spec.nbytes, None, None),))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("a name appears twice")
    return result
