"""Reading, checking and streaming tensors whose parts each have a decoder."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from modfs.caller import warn
from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.names import abridge
from modfs.checkpoint.format.selection import tensors_in
from modfs.checkpoint.format.tensors import CHUNK_SIZE, Box, Shape, StoredSpec, StoredTensor
from modfs.checkpoint.frameworks.flatten import flatten
from modfs.checkpoint.sources.base import ReadTarget, Source
from modfs.checkpoint.sources.decoded.extents import ExtentFiles, read_twice
from modfs.checkpoint.sources.decoded.runs import Cursor, Decoder, Part
from modfs.checkpoint.sources.formats import Root
from modfs.checkpoint.sources.unreadable import refuse_if_known
from modfs.dtypes import DTYPES, Array
from modfs.errors import DataLoss, InvalidArgument
from modfs.files.progress import Meter
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

SKIPPED: Any = object()
"""While a skeleton is built, what stands for an entry that is left out."""
_WINDOW = 8 * CHUNK_SIZE


class DecodedSource(Source):
    """A subclass builds the skeleton, and says how each tensor's parts are decoded."""

    def __init__(self, root: Root, verify: bool) -> None:
        self.skipped: dict[str, str] = {}
        self._files = ExtentFiles(root.directory)
        self._verify = verify
        self._threads = threads_for(root.directory)
        self._finders: dict[StoredTensor, Callable[[], Sequence[Part]]] = {}
        self._parts: dict[StoredTensor, Sequence[Part]] = {}
        self._remarks: dict[StoredTensor, str] = {}
        self.files = self._files.sizes
        try:
            self.skeleton = read_twice(lambda: self._outline(root.name))
            self.tensors = tensors_in(self.skeleton)
            for tensor, piece in zip(self.tensors, flatten(self.skeleton).tensors, strict=True):
                tensor.name = piece.key  # As a save would name it.
        except BaseException as error:
            self.close()
            if isinstance(error, DataLoss):  # It may be a healthy file with a misleading name.
                refuse_if_known(root.head, root.file.uri)
            raise

    @abstractmethod
    def _outline(self, name: str) -> Any:
        """Return the skeleton of the checkpoint whose root is this file."""

    def add(self, spec: StoredSpec, find_parts: Callable[[], Sequence[Part]]) -> StoredTensor:
        """Return a new tensor. Its parts, which must cover it, are found once it is wanted."""
        tensor = StoredTensor("", spec, ())
        self._finders[tensor] = find_parts if spec.nbytes else tuple
        return tensor

    def add_whole(
        self, spec: StoredSpec, decode: Decoder, is_column_major: bool = False
    ) -> StoredTensor:
        """Return a new tensor of one part."""
        return self.add(spec, lambda: [Part(_all_of(spec.shape), decode, is_column_major)])

    def skip(self, name: str | None, what: str) -> Any:
        self.skipped[name or ""] = what
        return SKIPPED

    def close(self) -> None:
        self._files.close()

    def prepare(self, tensors: Sequence[StoredTensor]) -> None:
        map_in_threads(self._parts_of, tensors, self._threads)
        remarked: dict[str, list[str]] = {}
        for tensor in tensors:
            if remark := self._remarks.pop(tensor, None):
                remarked.setdefault(remark, []).append(tensor.name)
        for remark, names in remarked.items():
            warn(f"{self._files.directory.uri}: {remark}: {abridge(names)}")

    def _parts_of(self, tensor: StoredTensor) -> Sequence[Part]:
        if tensor not in self._parts:
            self._parts[tensor] = read_twice(self._finders[tensor])
        return self._parts[tensor]

    def read(self, targets: Iterable[ReadTarget], meter: Meter) -> None:
        jobs: list[tuple[Part, Box, Array | None, Box, int]] = []
        for tensor, out, offsets in targets:
            spec, dtype = tensor.spec, DTYPES[tensor.spec.dtype]
            region = _all_of(spec.shape)
            if out is not None:
                region = Box(offsets or (0,) * out.ndim, out.shape)
                fits = (
                    out.shape == spec.shape if offsets is None else boxes.fits(region, spec.shape)
                )
                if not fits or out.dtype != dtype:
                    raise InvalidArgument(f"{tensor.name!r} does not fit {out.dtype} {region}")
            for part in self._parts_of(tensor):
                if common := boxes.intersect(part.box, region):
                    jobs.append((part, common, out, region, dtype.itemsize))

        def run(job: tuple[Part, Box, Array | None, Box, int]) -> None:
            part, common, out, region, itemsize = job
            read_twice(lambda: _decode(part, common, out, region))
            meter.advance(math.prod(common.shape) * itemsize)

        map_in_threads(run, jobs, self._threads)

    def read_now(self, tensor: StoredTensor) -> Array:
        """Return a tensor's values, on this thread."""
        out, whole = np.empty(tensor.spec.shape, DTYPES[tensor.spec.dtype]), tensor.spec.shape
        for part in self._parts_of(tensor):
            if common := boxes.intersect(part.box, _all_of(whole)):
                _decode(part, common, out, _all_of(whole))
        return out

    def stream(self, tensors: Sequence[StoredTensor]) -> Iterator[memoryview]:
        for tensor in tensors:
            for window in _windows(tensor.spec, self._parts_of(tensor)):
                yield from (
                    window[at : at + CHUNK_SIZE] for at in range(0, len(window), CHUNK_SIZE)
                )


def _all_of(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def _decode(part: Part, wanted: Box, out: Array | None, region: Box) -> None:
    cursor = Cursor(part, wanted)
    if out is not None:
        cursor.fill(out, region)
    cursor.finish()


def _windows(spec: StoredSpec, parts: Sequence[Part]) -> Iterator[memoryview]:
    """Yield a tensor's bytes in row-major order. Parts that lie side by side advance in step."""
    if not spec.nbytes:
        return
    dtype, whole = DTYPES[spec.dtype], _all_of(spec.shape)
    # Every row has an element near the end of a column-major part.
    size = spec.nbytes if any(part.is_column_major for part in parts) else _WINDOW
    memory = np.empty(min(size, spec.nbytes), np.uint8).data
    waiting = []
    for part in parts:
        if wanted := boxes.intersect(part.box, whole):
            waiting.append((boxes.span(wanted, whole), wanted, part))
    waiting.sort(key=lambda each: -each[0][0])
    active: list[tuple[int, Box, Cursor]] = []
    for start in range(0, spec.nbytes, size):
        window = memory[: spec.nbytes - start]
        reach = (start + len(window)) // dtype.itemsize
        while waiting and waiting[-1][0][0] < reach:
            (_, end), wanted, part = waiting.pop()
            active.append((end, wanted, Cursor(part, wanted)))
        regions = list(boxes.view_range(window, dtype, spec.shape, start))
        for end, wanted, cursor in active:
            for region, view in regions:
                if boxes.intersect(wanted, region):
                    cursor.fill(view, region)
            if end <= reach:
                cursor.finish()
        active = [each for each in active if each[0] > reach]
        yield window
