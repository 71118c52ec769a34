"""What `torch.save` wrote: one file, or the shards that a Hugging Face index names."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.limits import MAX_DEPTH, MAX_EXPANDED_SIZE, MAX_REPEATED_VALUES
from modfs.checkpoint.format.names import join
from modfs.checkpoint.format.selection import tensors_in
from modfs.checkpoint.format.tensors import Box, StoredTensor, make_spec
from modfs.checkpoint.format.tree import with_metadata
from modfs.checkpoint.frameworks.flatten import flatten
from modfs.checkpoint.frameworks.lookup import kind_named
from modfs.checkpoint.frameworks.numpy import array_chunks
from modfs.checkpoint.sources.base import ReadTarget, Source
from modfs.checkpoint.sources.shard_files import ShardFiles
from modfs.checkpoint.sources.torch.file import TorchFile
from modfs.dtypes import DTYPES, Array
from modfs.errors import DataLoss, InvalidArgument, NotFound
from modfs.files.location import Location
from modfs.files.progress import Meter
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

_SKIPPED: Any = object()


class TorchSource(Source):
    format = "torch.save"

    def __init__(
        self, directory: Location, names: Sequence[str], weight_map: Mapping[str, str], verify: bool
    ) -> None:
        self.files = {}
        self.skipped: dict[str, str] = {}
        self._directory = directory
        self._opened: list[TorchFile] = []
        self._loaded: dict[StoredTensor, tuple[TorchFile, Any]] = {}
        self._ties: dict[Hashable, StoredTensor] = {}
        self._values_left = MAX_REPEATED_VALUES
        self._expansion_left = MAX_EXPANDED_SIZE
        try:
            parts = {name: self._load(name, verify) for name in names}
            self.skeleton = self._merge(parts, weight_map) if weight_map else parts[names[0]]
            self.tensors = tensors_in(self.skeleton)
            for tensor, piece in zip(self.tensors, flatten(self.skeleton).tensors, strict=True):
                tensor.name = piece.key  # As a save would name it.
        except BaseException:
            self.close()
            raise
        if not all(file.has_crcs for file in self._opened):
            self.unchecked = "the values, since the file was saved without checksums"
        elif self.skipped:
            self.unchecked = "the entries that are skipped"

    def close(self) -> None:
        for file in self._opened:
            file.close()

    def prepare(self, tensors: Sequence[StoredTensor]) -> None:
        """PyTorch has compared each tensor with its storage already."""

    def read(self, targets: Iterable[ReadTarget], meter: Meter) -> None:
        def fill(target: ReadTarget) -> None:
            tensor, out, offsets = target
            array = self._array(tensor)
            if out is not None:
                box = Box(offsets or (0,) * out.ndim, out.shape)
                fits = out.shape == array.shape if offsets is None else boxes.fits(box, array.shape)
                if not fits or out.dtype != DTYPES[tensor.spec.dtype]:
                    raise InvalidArgument(f"{tensor.name!r} does not fit {out.dtype} {box}")
                out[...] = boxes.part(array, box)
            meter.advance((array if out is None else out).nbytes)

        map_in_threads(fill, list(targets), threads_for(self._directory))

    def stream(self, tensors: Sequence[StoredTensor]) -> Iterator[memoryview]:
        for tensor in tensors:
            if tensor.spec.nbytes:
                yield from (memoryview(run) for run in array_chunks(self._array(tensor)))

    def map(self, tensors: Sequence[StoredTensor], meter: Meter) -> dict[StoredTensor, Array]:
        arrays = {t: self._array(t) for t in tensors if self._loaded[t][1].is_contiguous()}
        meter.advance(sum(array.nbytes for array in arrays.values()))
        return arrays

    def _array(self, tensor: StoredTensor) -> Array:
        file, value = self._loaded[tensor]
        file.check(tensor.name, value)
        return kind_named("torch").to_numpy(value)

    def _load(self, name: str, verify: bool) -> Any:
        location = self._directory.child(name)
        try:
            file = TorchFile(location, verify)
        except NotFound as error:
            raise ShardFiles(self._directory).missing(name) from error
        self._opened.append(file)
        self.files[name] = file.size
        self._values_left += file.size  # A value that is not repeated takes at least a byte.
        try:
            skeleton = self._outline(file, file.load(), None, 0)
        except DataLoss as error:
            error.uri = error.uri or location.uri
            raise
        if skeleton is _SKIPPED:
            raise InvalidArgument(f"the file holds only {self.skipped['']}", location.uri)
        return skeleton

    def _merge(self, parts: dict[str, Any], weight_map: Mapping[str, str]) -> dict[str, Any]:
        for key, name in weight_map.items():
            if not (isinstance(parts[name], dict) and (key in parts[name] or key in self.skipped)):
                reason = f"the file lacks {key!r}, which the index puts there"
                raise DataLoss(reason, self._directory.child(name).uri)
        return {
            key: value
            for name, part in parts.items()
            for key, value in part.items()
            if weight_map.get(key, name) == name
        }

    def _outline(self, file: TorchFile, value: Any, name: str | None, depth: int) -> Any:
        """Return a value's skeleton, without what a checkpoint cannot hold."""
        if depth > MAX_DEPTH:
            raise DataLoss(f"the state is nested more than {MAX_DEPTH} deep, or contains itself")
        self._values_left -= 1
        if self._values_left < 0:
            raise DataLoss(f"the state repeats values, over the limit of {MAX_REPEATED_VALUES}")
        depth += 1
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if isinstance(value, dict):
            items = {}
            for key, child in value.items():
                if type(key) not in (str, int):
                    self.skipped[join(name, repr(key))] = (
                        f"under a key of type {type(key).__name__}"
                    )
                elif (node := self._outline(file, child, join(name, key), depth)) is not _SKIPPED:
                    items[key] = node
            if isinstance(metadata := getattr(value, "_metadata", None), dict):
                metadata = self._outline(file, metadata, join(name, "_metadata"), depth)
                return with_metadata(items.items(), metadata)
            return items
        if isinstance(value, list | tuple):
            nodes = (
                self._outline(file, child, join(name, at), depth) for at, child in enumerate(value)
            )
            kept = [None if node is _SKIPPED else node for node in nodes]  # Positions stay true.
            return kept if isinstance(value, list) else tuple(kept)
        kind = kind_named("torch")
        try:
            if not kind.owns(type(value)):
                raise ValueError(f"a {type(value).__module__}.{type(value).__qualname__}")
            spec = make_spec(kind.name, *kind.describe(value))
            if type(value).__name__ == "DTensor":
                raise ValueError("one rank's part of a DTensor")
        except ValueError as error:
            self.skipped[name or ""] = str(error)
            return _SKIPPED
        tie = (spec, kind.identity(value)) if spec.nbytes else object()
        if tie not in self._ties:
            self._expansion_left -= max(0, spec.nbytes - value.untyped_storage().nbytes())
            if self._expansion_left < 0:
                raise DataLoss(
                    f"{name!r} expands its storage, over the limit of {MAX_EXPANDED_SIZE} bytes"
                )
        tensor = self._ties.setdefault(tie, StoredTensor("", spec, ()))
        self._loaded[tensor] = file, value
        return tensor
