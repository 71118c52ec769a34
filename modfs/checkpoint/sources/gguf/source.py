"""GGUF: one file, or all the parts of a split one. Quantized tensors are read as float32."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from modfs.checkpoint.format.tensors import make_spec
from modfs.checkpoint.sources.decoded.extents import RUN_SIZE, Extent, Scanner
from modfs.checkpoint.sources.decoded.extras import library
from modfs.checkpoint.sources.decoded.runs import Run, plain, runs_of
from modfs.checkpoint.sources.decoded.source import SKIPPED, DecodedSource
from modfs.checkpoint.sources.formats import Folder, Format
from modfs.checkpoint.sources.gguf.header import MAGIC, Header, TensorEntry
from modfs.dtypes import DTYPES
from modfs.errors import InvalidArgument
from modfs.threads import map_in_threads

_PLAIN = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
_PART = re.compile(r"(?i)-\d{5}-of-(\d{5})(\.gguf)$")
_NUMBER, _COUNT, _TENSOR_COUNT = _SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"


class GGUFSource(DecodedSource):
    format = "gguf"
    unchecked = "the names and the values, for which GGUF files keep no checksums"

    def _outline(self, name: str) -> Any:
        headers = self._headers(name)
        skeleton: dict[str, Any] = {}
        for part, header in headers.items():
            with self._files.parsing(part, "GGUF"):
                self._add_tensors(skeleton, part, header)
        fields = next(iter(headers.values())).fields
        if len(headers) > 1 and fields.get(_TENSOR_COUNT, len(skeleton)) != len(skeleton):
            reason = f"its parts hold {len(skeleton)} of {fields[_TENSOR_COUNT]} tensors"
            raise self._files.damage(name, reason)
        self.metadata = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in fields.items()
            if key not in _SPLIT_KEYS
        }
        return {key: tensor for key, tensor in skeleton.items() if tensor is not SKIPPED}

    def _header(self, name: str) -> Header:
        with self._files.parsing(name, "GGUF"):
            return Header(Scanner(self._files, name))

    def _headers(self, name: str) -> dict[str, Header]:
        """Return the header of each part of the model to which this file belongs, in order."""
        given = self._header(name)
        count = given.fields.get(_COUNT, 1)
        if count in (0, 1):  # Merging the parts leaves a count of 0.
            return {name: given}
        match = _PART.search(name)
        if not match or int(match[1]) != count:
            raise InvalidArgument(
                f"this is one of {count!r:.20} parts of a GGUF model, and its name does not "
                "end in -NNNNN-of-NNNNN.gguf with that count, so the others cannot be found",
                self._files.directory.child(name).uri,
            )
        stem, count = name[: match.start()], int(match[1])
        names = [f"{stem}-{at + 1:05}-of-{count:05}{match[2]}" for at in range(count)]
        headers = map_in_threads(
            lambda part: given if part == name else self._header(part), names, self._threads
        )
        for at, (part, header) in enumerate(zip(names, headers, strict=True)):
            if (header.fields.get(_NUMBER), header.fields.get(_COUNT)) != (at, count):
                raise self._files.damage(part, f"the file is not part {at + 1} of {count}")
        return dict(zip(names, headers, strict=True))

    def _add_tensors(self, skeleton: dict[str, Any], name: str, header: Header) -> None:
        _check_layout(header, self._files.whole(name).size)
        for entry in header.tensors:
            if entry.name in skeleton:
                raise ValueError(f"{entry.name!r} is there twice")
            extent = Extent(name, header.size + entry.offset, _stored_size(entry) or 0)
            if extent.size:
                self._files.require(extent)
            skeleton[entry.name] = self._tensor(entry, extent, header.is_big_endian)

    def _tensor(self, entry: TensorEntry, extent: Extent, is_big_endian: bool) -> Any:
        if dtype := _PLAIN.get(entry.code):
            decode = plain(self._files, [extent], DTYPES[dtype], is_big_endian)
            return self.add_whole(make_spec("numpy", dtype, entry.shape), decode)
        gguf = _gguf()
        if entry.code not in gguf.GGML_QUANT_SIZES:
            return self.skip(entry.name, f"of the GGUF type {entry.code}, which gguf does not know")
        kind = gguf.GGMLQuantizationType(entry.code)
        if is_big_endian:
            return self.skip(entry.name, f"quantized as {kind.name}, in a big-endian file")
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            return self.skip(entry.name, f"quantized as {kind.name}, which gguf cannot undo")
        spec = make_spec("numpy", "float32", entry.shape)
        tensor = self.add_whole(spec, partial(self._dequantize, extent, kind))
        self._remarks[tensor] = f"tensors that are quantized as {kind.name} are read as float32"
        return tensor

    def _dequantize(self, extent: Extent, kind: Any, start: int, stop: int) -> Iterator[Run]:
        gguf = _gguf()
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        first, step = start // elements, RUN_SIZE // (4 * elements)
        stored = self._files.blocks(extent.within(first * size, -(-stop // elements) * size))
        for number, blocks in runs_of(stored, np.dtype(f"V{size}"), first):
            for at in range(0, len(blocks), step):
                # As one row, since the library works a few rows at a time.
                with np.errstate(all="ignore"):
                    values = gguf.dequantize(blocks[at : at + step].view(np.uint8), kind)
                yield (number + at) * elements, values


def _gguf() -> Any:
    return library("gguf", "GGUF's quantized tensors", "gguf")


def _stored_size(entry: TensorEntry) -> int | None:
    """Return the bytes that a tensor takes in its file, if its type is known."""
    if dtype := _PLAIN.get(entry.code):
        return make_spec("numpy", dtype, entry.shape).nbytes
    if entry.code not in _gguf().GGML_QUANT_SIZES:
        return None
    elements, size = _gguf().GGML_QUANT_SIZES[entry.code]
    if not entry.shape or entry.shape[-1] % elements:
        raise ValueError(f"the rows of {entry.name!r} are not whole blocks of {elements}")
    return int(math.prod(entry.shape) // elements * size)


def _check_layout(header: Header, file_size: int) -> None:
    """Require tensors to follow one another. With no checksum, only that shows a changed count."""
    end: int | None = 0
    for entry in sorted(header.tensors, key=lambda entry: (entry.offset, math.prod(entry.shape))):
        if end not in (None, entry.offset):
            raise ValueError(f"{entry.name!r} does not begin where the tensor before it ends")
        size = _stored_size(entry)
        end = None if size is None else header.aligned(entry.offset + size)
    if end is not None and file_size > header.size + end:
        raise ValueError(f"{file_size - header.size - end} bytes follow the last tensor")


def _offers(folder: Folder) -> list[str]:
    """Offer each model once, by the first of its parts that is here."""
    models = {_PART.sub("-of-\\1", name): name for name in reversed(folder.ending_in(".gguf"))}
    return sorted(models.values())


GGUF = Format(
    recognizes=lambda root: root.ends_in(".gguf") or root.head.startswith(MAGIC),
    open=GGUFSource,
    offers=_offers,
    joins_shards=True,
)
