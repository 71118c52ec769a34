"""The `.metadata` of PyTorch's distributed checkpoint: its entries, and where each chunk lies."""

from __future__ import annotations

import io
from itertools import pairwise
from typing import Any, NamedTuple

from modfs import uri as uris
from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.tensors import Box, Shape
from modfs.checkpoint.sources.torch.pickles import Call, count, fields, integers, unpickle
from modfs.checkpoint.sources.torch.ranges import Span
from modfs.errors import DataLoss, Unimplemented

_MAX_FILE_NAME = 1024


class Entry(NamedTuple):
    """A leaf of the state. Each span is an archive of its own, which `torch.save` wrote."""

    path: tuple[str | int, ...]
    """Text for the key of a dict, and a number for a position in a list."""
    value: Span | None = None
    """Where it lies, if it is not a tensor."""
    dtype: Any = None
    shape: Shape = ()
    chunks: tuple[tuple[Box, Span], ...] = ()


class Metadata(NamedTuple):
    entries: list[Entry]
    files: dict[str, int]
    """Where the last span of each ends."""


def parse(data: bytes) -> Metadata:
    """The file has no checksum, so all that it says twice is compared."""
    try:
        stream = io.BytesIO(data)
        metadata = _attributes(unpickle(stream), "Metadata")
        if stream.read(1):
            raise ValueError("more follows its pickle")
        spans = _spans(metadata["storage_data"])
        files = _files(list(spans.values()))
        planned = metadata["planner_data"]
        paths = None if planned is None else _paths(planned)
        described = fields(metadata["state_dict_metadata"])
        if paths is not None and not paths.keys() <= described.keys():
            raise ValueError("it has a place for what it does not describe")
        entries = [
            _entry(name, _path(name, paths), entry, spans) for name, entry in described.items()
        ]
        if spans:
            raise ValueError(f"it locates {next(iter(spans))[0]!r:.200}, and does not describe it")
    except Unimplemented:
        raise
    except (EOFError, KeyError, ValueError) as error:
        reason = f"it lacks {error!s:.200}" if type(error) is KeyError else error
        raise DataLoss(f"the metadata is damaged or cut short: {reason}") from None
    return Metadata(entries, files)


def _attributes(value: Any, cls: str) -> dict[str, Any]:
    if type(value) is not Call or not value.name.endswith(cls):
        raise ValueError(f"a {cls} was expected")
    if value.state is not None and (type(value.state) is not Call or len(value.state.pairs) > 64):
        raise ValueError(f"a {cls} is malformed")
    return {} if value.state is None else fields(value.state)


def _spans(located: Any) -> dict[tuple[str, Shape | None], Span]:
    if type(located) is not Call:
        raise Unimplemented("this distributed checkpoint is not in PyTorch's own file layout")
    spans = {}
    for key, value in located.entries():
        index, info = _attributes(key, "MetadataIndex"), _attributes(value, "StorageInfo")
        name, file, offsets = index["fqn"], info["relative_path"], index.get("offset")
        if info.get("transform_descriptors"):
            raise Unimplemented(
                "this distributed checkpoint was saved through an extension, such as ZStandard"
            )
        if type(name) is not str or type(file) is not str:
            raise ValueError("a name is not text")
        start = count(info["offset"])
        span = Span(file, start, start + count(info["length"]))
        spans[name, None if offsets is None else integers(offsets)] = span
    return spans


def _files(spans: list[Span]) -> dict[str, int]:
    spans.sort()
    files = {span.file: span.stop for span in spans}
    for file in files:
        if len(file) > _MAX_FILE_NAME or not all(map(uris.is_name, file.split("/"))):
            raise ValueError(f"it names {file!r:.120}, not a file inside its directory")
    for span, following in pairwise(spans):
        if span.file == following.file and span.stop > following.start:
            raise ValueError(f"it puts two chunks in one place of {span.file!r}")
    return files


def _paths(planned: Any) -> dict[str, Any] | None:
    """Return the places that the default planner keeps. Another may keep anything there."""
    if type(planned) is Call and planned.name == "collections.ChainMap":
        maps = fields(planned.state)["maps"]
        if type(maps) is not list:
            raise ValueError("its places are malformed")
        unique = {id(each): each for each in maps}.values()
        return {name: path for each in unique for name, path in fields(each).items()}
    is_default = type(planned) is Call and tuple in map(type, planned.pairs[1::2])
    return fields(planned) if is_default else None


def _path(name: str, paths: dict[str, Any] | None) -> tuple[str | int, ...]:
    if paths is None:
        return (name,)
    path = paths[name]
    if type(path) is tuple and len(path) > MAX_DEPTH:
        raise ValueError(f"the state is nested more than {MAX_DEPTH} deep")
    if type(path) is tuple and path and type(path[0]) is str:
        steps = [step if type(step) is str else str(count(step)) for step in path]
        if sum(map(len, steps)) <= len(name) and ".".join(steps) == name:
            return path
    raise ValueError(f"it gives {name!r:.200} two names")


def _entry(
    name: str,
    path: tuple[str | int, ...],
    entry: Any,
    spans: dict[tuple[str, Shape | None], Span],
) -> Entry:
    """Describe an entry, and take its spans out of `spans`."""
    if type(entry) is Call and entry.name.endswith("BytesStorageMetadata"):
        return Entry(path, spans.pop((name, None)))
    tensor = _attributes(entry, "TensorStorageMetadata")
    shape, properties = integers(tensor["size"]), tensor["properties"]
    match properties:
        case Call(state=(dtype, *_)):
            pass
        case _:  # Before PyTorch 2.3.
            dtype = _attributes(properties, "TensorProperties")["dtype"]
    if type(tensor["chunks"]) is not list:
        raise ValueError(f"{name!r:.200} has no list of chunks")
    described = (_attributes(chunk, "ChunkStorageMetadata") for chunk in tensor["chunks"])
    listed = dict.fromkeys(Box(integers(c["offsets"]), integers(c["sizes"])) for c in described)
    filled = [box for box in listed if 0 not in box.shape]
    if not boxes.tile(filled, shape):
        raise ValueError(f"the chunks of {name!r:.200} overlap, or leave a part of it out")
    chunks = tuple((box, spans.pop((name, box.offsets))) for box in filled)
    for box in listed:  # A rank that has no part of a tensor saves an empty one.
        spans.pop((name, box.offsets), None)
    tensor["chunks"].clear()  # Each list serves once, however many entries name it.
    return Entry(path, None, dtype, shape, chunks)
