"""What `torch.save` wrote: one file, or the shards that a Hugging Face index names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from modfs.abi import Capability
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.sources.base import ReadTarget
from modfs.checkpoint.sources.torch.base import ViewSource, box_of
from modfs.checkpoint.sources.torch.file import Saved, read_saved
from modfs.checkpoint.sources.torch.outline import SKIPPED, Outline
from modfs.checkpoint.sources.torch.ranges import RangeWork, Reader, Span, run
from modfs.checkpoint.sources.torch.storages import Want
from modfs.dtypes import Array
from modfs.errors import DataLoss, Unimplemented
from modfs.files.location import Location
from modfs.files.progress import Meter


class TorchSource(ViewSource):
    format = "torch.save"

    def __init__(
        self, directory: Location, names: Sequence[str], weight_map: Mapping[str, str], verify: bool
    ) -> None:
        super().__init__(directory, verify)
        self._outline = Outline()
        self.skipped = self._outline.skipped

        def read(name: str, reader: Reader) -> Saved:
            return read_saved(reader, Span(name, 0, reader.size), verify)

        try:
            jobs = [RangeWork(Span(name, 0, 0), partial(read, name)) for name in names]
            saved = dict(zip(names, run(self._files, jobs, self._threads), strict=True))
            parts = {name: self._skeleton_of(name, saved[name]) for name in names}
            self.skeleton = self._merge(parts, weight_map) if weight_map else parts[names[0]]
            self.tensors = self._outline.name_tensors(self.skeleton)
        except BaseException as error:
            self.close()
            if isinstance(error, DataLoss):
                error.uri = error.uri or directory.child(names[0]).uri
            raise
        self.files = {name: saved[name].size for name in names}
        if not all(each.has_crcs for each in saved.values()):
            self.unchecked = "the values, since the file was saved without checksums"
        elif self.skipped:
            self.unchecked = "the entries that are skipped"

    def prepare(self, tensors: Sequence[StoredTensor]) -> None:
        """Opening has compared each tensor with its storage, and each storage with its file."""

    def map(self, tensors: Sequence[StoredTensor], meter: Meter) -> dict[StoredTensor, Array]:
        if not self._files.directory.has(Capability.MEMORY_MAP):
            return {}
        views = {t: self._outline.views[t] for t in tensors if t.spec.nbytes}
        views = {t: view for t, view in views.items() if view.dtype == t.spec.dtype}
        arrays = self._storages.map(views, self._threads)
        meter.advance(sum(array.nbytes for array in arrays.values()))
        return arrays

    def _fetch(self, targets: Sequence[ReadTarget], meter: Meter, threads: int) -> None:
        views = self._outline.views
        wants = (Want(t.tensor.name, views[t.tensor].part(box_of(t)), t.out) for t in targets)
        self._storages.read(wants, meter, threads)

    def _skeleton_of(self, name: str, saved: Saved) -> Any:
        try:
            skeleton = self._outline.add(saved)
        except DataLoss as error:
            raise self._files.damage(name, error.message) from None
        if skeleton is SKIPPED:
            raise Unimplemented(
                f"this torch.save file holds only {self.skipped['']}, and rebuilding that could "
                "run arbitrary code; save a state_dict() of plain tensors instead",
                self._files.directory.child(name).uri,
            )
        return skeleton

    def _merge(self, parts: dict[str, Any], weight_map: Mapping[str, str]) -> dict[str, Any]:
        for key, name in weight_map.items():
            if not (isinstance(parts[name], dict) and (key in parts[name] or key in self.skipped)):
                raise self._files.damage(
                    name, f"the file lacks {key!r}, which the index puts there"
                )
        return {
            key: value
            for name, part in parts.items()
            for key, value in part.items()
            if weight_map.get(key, name) == name
        }
