"""The `.metadata` of PyTorch's distributed checkpoint: its entries, and where each chunk lies."""

from __future__ import annotations

import io
from collections.abc import Iterable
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
_ZSTANDARD = ["stream.zstd/1"]


class Entry(NamedTuple):
    """A leaf of the state. As a rule, each span is an archive of its own from `torch.save`."""

    path: tuple[str | int, ...]
    """Text for the key of a dict, and a number for a position in a list."""
    value: Span | None = None
    """Where it lies, if it is not a tensor."""
    dtype: Any = None
    shape: Shape = ()
    chunks: tuple[tuple[Box, Span], ...] = ()
    """Those that are not empty. They may be only one rank's."""

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def is_whole(self) -> bool:
        return bool(self.value) or boxes.tile([box for box, _ in self.chunks], self.shape)


class Metadata(NamedTuple):
    entries: list[Entry]
    files: dict[str, int]
    """Where the last span of each ends."""
    compressed: set[Span]


def parse(data: bytes) -> Metadata:
    """The file has no checksum, so all that it says twice is compared."""
    try:
        stream = io.BytesIO(data)
        metadata = _attributes(unpickle(stream), "Metadata")
        if stream.read(1):
            raise ValueError("more follows its pickle")
        spans, compressed = _spans(metadata["storage_data"])
        files = _files(spans.values())
        planned = metadata["planner_data"]
        paths = None if planned is None else _paths(planned)
        described = fields(metadata["state_dict_metadata"])
        if paths is not None and not paths.keys() <= described.keys():
            raise ValueError("it has a place for what it does not describe")
        entries = [
            _entry(name, _path(name, paths), entry, spans) for name, entry in described.items()
        ]
        if spans:
            name = next(iter(spans))[0]
            raise ValueError(f"its entries omit {name!r:.200}, or leave a part of it out")
    except Unimplemented:
        raise
    except (EOFError, KeyError, ValueError) as error:
        reason = f"it lacks {error!s:.200}" if type(error) is KeyError else error
        raise DataLoss(f"the metadata is damaged or cut short: {reason}") from None
    return Metadata(entries, files, compressed)


def _attributes(value: Any, cls: str) -> dict[str, Any]:
    if type(value) is not Call or not value.name.endswith(cls):
        raise ValueError(f"a {cls} was expected")
    if value.state is not None and (type(value.state) is not Call or len(value.state.pairs) > 64):
        raise ValueError(f"a {cls} is malformed")
    return {} if value.state is None else fields(value.state)


def _spans(located: Any) -> tuple[dict[tuple[str, Shape | None], Span], set[Span]]:
    """Return where each chunk or value lies, and those of the spans that are compressed."""
    if type(located) is not Call:
        raise Unimplemented("this distributed checkpoint is not in PyTorch's own file layout")
    spans, compressed = {}, set()
    for key, value in located.entries():
        index, info = _attributes(key, "MetadataIndex"), _attributes(value, "StorageInfo")
        name, file, offsets = index["fqn"], info["relative_path"], index.get("offset")
        if type(name) is not str or type(file) is not str:
            raise ValueError("a name is not text")
        start = count(info["offset"])
        span = Span(file, start, start + count(info["length"]))
        spans[name, None if offsets is None else integers(offsets)] = span
        if (extensions := info.get("transform_descriptors")) == _ZSTANDARD:
            compressed.add(span)
        elif extensions:
            if type(extensions) is not list or type(extensions[0]) is not str:
                raise ValueError("an extension's name is not text")
            raise Unimplemented(
                f"this distributed checkpoint was saved through the extension {extensions[0]!r:.80}"
            )
    return spans, compressed


def _files(spans: Iterable[Span]) -> dict[str, int]:
    files = {span.file: span.stop for span in sorted(spans, key=lambda span: span.stop)}
    for file in files:
        if len(file) > _MAX_FILE_NAME or not all(map(uris.is_name, file.split("/"))):
            raise ValueError(f"it names {file!r:.120}, not a file inside its directory")
    return files


def check_apart(spans: Iterable[Span]) -> None:
    for span, following in pairwise(sorted(spans)):
        if span.file == following.file and span.stop > following.start:
            raise DataLoss(
                f"the metadata is damaged: it puts two chunks in one place of {span.file!r}"
            )


def join(own: Metadata, others: Iterable[Metadata]) -> Metadata:
    """Add the chunks that one rank's tensors lack, from what other ranks saved on their own."""
    entries, files, compressed = own
    lacking = {entry.path: (entry, dict(entry.chunks)) for entry in entries if not entry.is_whole}
    for other in others if lacking else ():
        compressed |= other.compressed
        for theirs in other.entries:
            entry, chunks = lacking.get(theirs.path, (None, {}))
            if entry and entry.shape == theirs.shape:
                for box, span in theirs.chunks:
                    if chunks.setdefault(box, span) is span:
                        files[span.file] = other.files[span.file]
    whole = {
        path: e._replace(chunks=tuple(chunks.items())) for path, (e, chunks) in lacking.items()
    }
    for entry in whole.values():
        if not entry.is_whole:
            raise DataLoss(
                f"the metadata is damaged or incomplete: the chunks of {entry.name!r:.200} "
                "overlap, or leave a part of it out"
            )
    return Metadata([whole.get(entry.path, entry) for entry in entries], files, compressed)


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
    chunks = tuple((box, spans.pop((name, box.offsets))) for box in filled)
    for box in listed:  # A rank that has no part of a tensor saves an empty one.
        spans.pop((name, box.offsets), None)
    tensor["chunks"].clear()  # Each list serves once, however many entries name it.
    return Entry(path, None, dtype, shape, chunks)
