"""PyTorch's distributed checkpoint: `.metadata`, and the `.distcp` files that its ranks wrote."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

from modfs.checkpoint.format import boxes
from modfs.checkpoint.format.limits import MAX_INDEX_SIZE, MAX_REPEATED_VALUES, check_tensor_count
from modfs.checkpoint.format.names import Place
from modfs.checkpoint.format.tensors import CHUNK_SIZE, Box, StoredTensor, make_spec
from modfs.checkpoint.sources.base import ReadTarget
from modfs.checkpoint.sources.decoded.compression import MAX_RATIO
from modfs.checkpoint.sources.formats import Folder, Format, Root
from modfs.checkpoint.sources.shard_files import explain_size
from modfs.checkpoint.sources.torch import metadata
from modfs.checkpoint.sources.torch.arrays import Arrays, Skip, torch_dtype
from modfs.checkpoint.sources.torch.base import ViewSource, box_of
from modfs.checkpoint.sources.torch.chunks import SafetensorsPart, read_compressed
from modfs.checkpoint.sources.torch.file import Saved, read_archive, read_saved
from modfs.checkpoint.sources.torch.metadata import Entry
from modfs.checkpoint.sources.torch.outline import SKIPPED, Outline
from modfs.checkpoint.sources.torch.ranges import RangeWork, Reader, Span, run, run_one
from modfs.checkpoint.sources.torch.records import ZipRecord
from modfs.checkpoint.sources.torch.storages import Want
from modfs.checkpoint.sources.torch.views import View, row_major
from modfs.dtypes import DTYPES
from modfs.errors import DataLoss, NotFound, Unimplemented
from modfs.files.progress import Meter
from modfs.threads import map_in_threads

_INDEX_NAME = ".metadata"
_SHARD_SUFFIX = ".distcp"
_RANK_INDEX = re.compile(r"__\d+\.metadata")
"""With `use_collectives=False`, each rank describes its own state."""
_RANK_SHARD = re.compile(r"(__\d+)_\d+\.distcp", re.IGNORECASE)
_ARCHIVE_OVERHEAD = 1 << 20
_Part = tuple[ReadTarget, Box]


class DistributedSource(ViewSource):
    format = "torch.distributed.checkpoint"

    def __init__(self, root: Root, verify: bool) -> None:
        super().__init__(root.directory, verify)
        self._outline = Outline()
        self._chunks: dict[StoredTensor, Sequence[tuple[Box, Span]]] = {}
        self._views: dict[Span, View] = {}
        self._bare: dict[StoredTensor, Entry] = {}  # Their chunks are safetensors.
        self._headers: dict[tuple[str, int], SafetensorsPart] = {}
        self._has_crcs = True
        self._uri = root.file.uri
        self._skeleton: Any = None
        try:
            with self._blaming_metadata():
                self._entries, self.files, self._compressed = self._read_metadata(root)
                check_tensor_count(len(self._entries), self._uri)
                self._leaves = [None if e.value else self._tensor(e) for e in self._entries]
                archived = (chunks for t, chunks in self._chunks.items() if t not in self._bare)
                values = (entry.value for entry in self._entries if entry.value)
                metadata.check_apart([*values, *(span for each in archived for _, span in each)])
        except BaseException:
            self.close()
            raise
        self.tensors = list(self._chunks)  # Those inside values join them as the values are read.

    def require(self, keys: Sequence[str] | None) -> None:
        """Read the values that lie at, above or below the keys. None stands for each other one."""
        if self._skeleton is not None:
            return
        spans = [e.value for e in self._entries if e.value and _is_wanted(e, keys)]
        self._check_files({span.file for span in spans})
        jobs = [RangeWork(_ahead(span), partial(self._open, span)) for span in spans]
        saved = dict(zip(spans, run(self._files, jobs, self._threads), strict=True))
        with self._blaming_metadata():
            for at, entry in enumerate(self._entries):
                if entry.value and (value := saved.get(entry.value)):
                    self._leaves[at] = self._outline.add(value, _place(entry), len(entry.path))
            self._skeleton = _nest(zip((e.path for e in self._entries), self._leaves, strict=True))
            self.tensors = self._outline.name_tensors(self._skeleton)

    @property
    def skeleton(self) -> Any:
        self.require(None)
        return self._skeleton

    @property
    def skipped(self) -> dict[str, str]:  # type: ignore[override]
        self.require(None)
        return self._outline.skipped

    @property
    def unchecked(self) -> str:  # type: ignore[override]
        """Each chunk tells whether it has CRCs only as it is read."""
        if self._bare or not self._has_crcs:
            return "the values, since the files were saved without checksums"
        skipped = "the entries that are skipped, and " if self.skipped else ""
        return f"{skipped}the names in {_INDEX_NAME}, which has no checksum"

    def prepare(self, tensors: Sequence[StoredTensor]) -> None:
        needed = {span.file for t in tensors for _, span in self._chunks.get(t, ())}
        self._check_files(self.files if len(tensors) == len(self.tensors) else needed)

    @contextmanager
    def _blaming_metadata(self) -> Iterator[None]:
        try:
            yield
        except (DataLoss, Unimplemented) as error:
            error.uri = error.uri or self._uri
            raise

    def _check_files(self, names: Collection[str]) -> None:
        def check(name: str) -> None:
            with self._files.open(name) as file:
                if file.stat.size < self.files[name]:
                    raise self._files.damage(name, explain_size(file, self.files[name]))

        map_in_threads(check, names, self._threads)

    def _read_metadata(self, root: Root) -> metadata.Metadata:
        def parse(reader: Reader) -> metadata.Metadata:
            if reader.size > MAX_INDEX_SIZE:
                raise DataLoss(f"the metadata is over the limit of {MAX_INDEX_SIZE} bytes")
            return metadata.parse(bytes(reader.read(0, reader.size)))

        def of_other_ranks() -> Iterator[metadata.Metadata]:
            if root.name != _INDEX_NAME:
                for name in filter(_RANK_INDEX.fullmatch, Folder.of(root.directory).files):
                    yield run_one(self._files, name, parse)

        return metadata.join(run_one(self._files, root.name, parse), of_other_ranks())

    def _open(self, span: Span, reader: Reader) -> Saved:
        if span in self._compressed:
            saved = read_compressed(reader, span, MAX_INDEX_SIZE, self._verify)
        else:
            saved = read_saved(reader, span, self._verify)
        self._has_crcs &= saved.has_crcs
        return saved

    def _tensor(self, entry: Entry) -> Any:
        place = _place(entry)
        try:
            spec = make_spec("torch", torch_dtype(entry.dtype), entry.shape)
        except Skip as skip:
            for _, span in entry.chunks[:1]:  # The dtype's name may be what is damaged.
                with suppress(Skip, LookupError, ValueError):
                    Arrays().find(run_one(self._files, span.file, partial(self._open, span)).value)
                    raise _contradicted(str(place)) from None
            return self._outline.skip(place, str(skip))
        except ValueError as error:
            raise DataLoss(f"the metadata is damaged: {error}") from None
        stored = sum(span.stop - span.start for _, span in entry.chunks)
        is_compressed = any(span in self._compressed for _, span in entry.chunks)
        if stored * (MAX_RATIO if is_compressed else 1) < spec.nbytes:
            raise DataLoss(
                f"the metadata is damaged: {str(place)!r:.200} is larger than its chunks"
            )
        tensor = StoredTensor("", spec, ())
        self._chunks[tensor] = entry.chunks
        if spec.nbytes and stored == spec.nbytes and not is_compressed:
            self._bare[tensor] = entry
        return tensor

    def _fetch(self, targets: Sequence[ReadTarget], meter: Meter, threads: int) -> None:
        wants: list[Want] = []
        parts: dict[Span, list[_Part]] = defaultdict(list)
        for target in targets:
            tensor, region = target.tensor, box_of(target)
            if view := self._outline.views.get(tensor):  # It lies inside a value, such as a tuple.
                wants.append(Want(tensor.name, view.part(region), target.out))
            for box, span in self._chunks.get(tensor, ()):
                if not boxes.intersect(box, region):
                    continue
                if tensor in self._bare:
                    wants.append(_want(target, box, self._bare_view(tensor, box, span)))
                else:
                    parts[span].append((target, box))
        jobs = [RangeWork(_ahead(s), partial(self._read_chunk, s, parts[s], meter)) for s in parts]
        for left in run(self._files, jobs, threads):
            wants += left
        self._storages.read(wants, meter, threads)

    def _read_chunk(
        self, span: Span, parts: Sequence[_Part], meter: Meter, reader: Reader
    ) -> list[Want]:
        """Deliver a small chunk, which has been fetched whole. Return what a large one owes."""
        (tensor, _, _), box = parts[0]
        view = self._views.get(span) or self._find_view(span, tensor, box, reader)
        wants = [_want(target, box, view) for target, _ in parts]
        assert isinstance(view.storage, ZipRecord)
        if _ahead(span) != span and span not in self._compressed:
            self._views[span] = view  # Its storage remembers that it has been checked.
            return wants
        self._storages.read_through(view.storage, wants, reader)
        meter.advance(sum(want.nbytes for want in wants))
        return []

    def _bare_view(self, tensor: StoredTensor, box: Box, span: Span) -> View:
        """Such a span gives the start of a header, and the size of the chunk."""
        if (key := (span.file, span.start)) not in self._headers:
            self._headers[key] = run_one(self._files, span.file, partial(SafetensorsPart, span))
        dtype, name = tensor.spec.dtype, self._bare[tensor].name
        itemsize = DTYPES[dtype].itemsize
        record = self._headers[key].find(name, dtype, box, math.prod(box.shape) * itemsize)
        if record is None:
            raise self._files.damage(span.file, _contradicted(tensor.name).message)
        return View(record, dtype, 0, box.shape, row_major(box.shape, itemsize))

    def _find_view(self, span: Span, tensor: StoredTensor, box: Box, reader: Reader) -> View:
        try:
            if span in self._compressed:
                limit = tensor.spec.nbytes + _ARCHIVE_OVERHEAD
                saved = read_compressed(reader, span, limit, self._verify)
            else:
                saved = read_archive(reader, span, self._verify)
        except DataLoss as error:
            raise DataLoss(f"in the tensor {tensor.name!r:.200}, {error.message}") from None
        try:
            found = Arrays().find(saved.value)
        except Skip as skip:
            raise Unimplemented(
                f"{tensor.name!r:.200} is {skip}; leave it out with keys="
            ) from None
        except (LookupError, ValueError):
            found = None
        described = "torch", tensor.spec.dtype, box.shape
        if not found or (found.kind, found.dtype, found.view.shape) != described:
            raise _contradicted(tensor.name)
        self._has_crcs &= saved.has_crcs
        return found.view


def _place(entry: Entry) -> Place:
    return reduce(Place, entry.path[1:], Place(None, entry.path[0]))


def _is_wanted(entry: Entry, keys: Sequence[str] | None) -> bool:
    if keys is None or entry.path[-1] == "params":  # These tell an optimizer's keys.
        return True
    name = "/".join(map(str, entry.path)) + "/"
    return any(name.startswith(f"{key}/") or f"{key}/".startswith(name) for key in keys)


def _contradicted(name: str) -> DataLoss:
    return DataLoss(f"a chunk of {name!r:.200} is not what {_INDEX_NAME} describes")


def _ahead(span: Span) -> Span:
    return span if span.stop - span.start <= CHUNK_SIZE else Span(span.file, 0, 0)


def _want(target: ReadTarget, chunk: Box, view: View) -> Want:
    region = box_of(target)
    common = boxes.intersect(chunk, region)
    assert common is not None
    out = None if target.out is None else boxes.part(target.out, common, region.offsets)
    inside = boxes.shift(common, tuple(-offset for offset in chunk.offsets))
    return Want(target.tensor.name, view.part(inside), out)


class _Branch(dict[str | int, Any]):
    """A dict or list of the state, while its entries are gathered."""


def _nest(leaves: Iterable[tuple[Sequence[str | int], Any]]) -> Any:
    root = _Branch()
    for (*steps, last), leaf in leaves:
        branch = root
        for step in steps:
            branch = branch.setdefault(step, _Branch())
            if type(branch) is not _Branch:
                break
        if type(branch) is not _Branch or last in branch:
            raise DataLoss("the metadata is damaged: it puts two entries in one place")
        branch[last] = leaf
    gaps_left = MAX_REPEATED_VALUES

    def finish(node: Any) -> Any:
        nonlocal gaps_left
        if type(node) is not _Branch:
            return node
        children = {key: finish(child) for key, child in node.items() if child is not SKIPPED}
        positions = [key for key in node if type(key) is int]
        if not positions:
            return _mend_optimizer(children)
        gaps_left -= max(positions) + 1 - len(node)  # An empty dict leaves one.
        if gaps_left < 0 or len(positions) < len(node):
            raise DataLoss("the metadata is damaged: a list has keys, or gaps over the limit")
        return [children.get(at) for at in range(max(positions) + 1)]

    return finish(root)


def _mend_optimizer(state: dict[Any, Any]) -> dict[Any, Any]:
    """Saving turns keys into text and drops empty dicts. An optimizer's groups say what was so."""
    groups = state.get("param_groups")
    if type(groups) is not list or not state.keys() <= {"state", "param_groups"}:
        return state
    lists = [group.get("params") if type(group) is dict else None for group in groups]
    if type(moments := state.get("state", {})) is not dict or not all(
        type(each) is list for each in lists
    ):
        return state
    numbers = {str(n): n for each in lists for n in each or () if type(n) is int and n < 1 << 63}
    moments = {numbers.get(key, key): value for key, value in moments.items()}
    return {"state": moments, "param_groups": groups}


def _offers(folder: Folder) -> list[str]:
    shards = folder.ending_in(_SHARD_SUFFIX)
    if _INDEX_NAME in folder.files and (shards or len(folder.files) == 1):
        return [_INDEX_NAME]
    ranks = set(filter(_RANK_INDEX.fullmatch, folder.files))
    orphans = [name for name in shards if _own_index(name) not in ranks]
    return orphans[:1] or (sorted(ranks) if shards else [])


def _own_index(shard: str) -> str:
    found = _RANK_SHARD.fullmatch(shard)
    return found[1] + _INDEX_NAME if found else _INDEX_NAME


def _leads_to(file: Root) -> Root | None:
    if not file.ends_in(_SHARD_SUFFIX) or not file.file.stat_if_any():
        return None
    names = dict.fromkeys([_INDEX_NAME, _own_index(file.name)])
    for name in names:
        if file.directory.child(name).stat_if_any():
            return Root(file.directory, name)
    raise NotFound(
        "no checkpoint: this is one rank's part of a distributed checkpoint, and its "
        f"{' or '.join(names)} is missing, as when a save never finished or a copy left out "
        "hidden files",
        file.file.uri,
    )


DISTRIBUTED = Format(
    recognizes=lambda root: root.name == _INDEX_NAME or bool(_RANK_INDEX.fullmatch(root.name)),
    open=DistributedSource,
    offers=_offers,
    leads_to=_leads_to,
    markers=[_INDEX_NAME],
)
