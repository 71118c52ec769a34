"""Finding out what a URI holds, and reading one version of it."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from modfs.caller import warn
from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import SINGLE_NAME, Index
from modfs.checkpoint.format.limits import check_tensor_count
from modfs.checkpoint.format.names import abridge
from modfs.checkpoint.sources.base import Source
from modfs.checkpoint.sources.formats import Folder, Format, Root
from modfs.checkpoint.sources.native import NativeSource
from modfs.checkpoint.sources.safetensors import SafetensorsSource, shard_names
from modfs.checkpoint.sources.tensorflow.finding import TENSORFLOW
from modfs.checkpoint.sources.torch.file import SIGNS
from modfs.checkpoint.sources.torch.source import TorchSource
from modfs.errors import Changed, DataLoss, InvalidArgument, NotFound
from modfs.files.copying.order import INDEX_NAME, SHARD_NAME, is_index
from modfs.files.location import Location

_T = TypeVar("_T")

_MAX_ATTEMPTS = 100
_ANY_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def with_source(
    location: Location, use: Callable[[Source], _T], *, verify: bool = True, warns: bool = True
) -> _T:
    """Open a checkpoint and call `use`; and again, if an overwrite took the shards meanwhile."""
    root = _find_root(location)
    for _ in range(_MAX_ATTEMPTS):
        try:
            # Whatever is in no known format gets the first one's account of what is wrong.
            found = next((each for each in _FORMATS if each.recognizes(root)), _FORMATS[0])
            with closing(found.open(root, verify)) as source:
                check_tensor_count(len(source.tensors), location.uri)
                if warns and source.skipped:
                    listed = abridge([f"{name} ({what})" for name, what in source.skipped.items()])
                    warn(f"{location.uri}: skipped {listed}")
                return use(source)
        except (DataLoss, Changed):
            previous, root = root, _find_root(location)
            if root.data == previous.data:
                raise
    raise Changed(f"it was overwritten during each of {_MAX_ATTEMPTS} reads", location.uri)


def _open_safetensors(root: Root, verify: bool) -> Source:
    """Open one file, or an index in Hugging Face's layout, which ours has too."""
    directory = root.directory
    if root.data is None:
        return SafetensorsSource(directory, [root.name], {}, verify)
    uri = directory.child(root.name).uri
    parsed = Index(root.data, uri, verify=verify)
    if parsed.is_ours:
        return NativeSource(directory, parsed, verify)
    if root.name == INDEX_NAME and directory.child(SINGLE_NAME).stat_if_any():
        # transformers prefers this file, and can leave a stale index beside it.
        return SafetensorsSource(directory, [SINGLE_NAME], {}, verify)
    names = shard_names(parsed.weight_map, uri)
    reader = TorchSource if names[0].endswith(_TORCH_SUFFIXES) else SafetensorsSource
    return reader(directory, names, parsed.weight_map, verify)


SAFETENSORS = Format(
    recognizes=lambda root: root.ends_in(".safetensors") or is_index(root.name),
    open=_open_safetensors,
    offers=lambda folder: folder.ending_in(".safetensors", ".safetensors.index.json"),
    is_index=is_index,
)
TORCH_SAVE = Format(
    recognizes=lambda root: bool(SIGNS.match(root.head)),
    open=lambda root, verify: TorchSource(root.directory, [root.name], {}, verify),
    offers=lambda folder: [],
)

# The first row that recognizes a file opens it, so a zip of another kind goes above TORCH_SAVE.
_FORMATS = (
    SAFETENSORS,
    TENSORFLOW,
    TORCH_SAVE,
)


def _find_root(location: Location) -> Root:
    if (data := index.read(location.child(INDEX_NAME))) is not None:
        return Root(location, INDEX_NAME, data)
    root = _find_file(location)
    if any(each.is_index(root.name) for each in _FORMATS):
        root.data = index.read(root.file)
        if root.data is None:
            raise DataLoss("the index is a link to a missing file", root.file.uri)
    return root


def _find_file(location: Location) -> Root:
    try:
        is_dir = location.stat().is_dir
    except NotFound:
        if location.name and (root := _follow(Root(location.parent, location.name))):
            return root
        raise
    file = (
        Root(location, _choose_file(location)) if is_dir else Root(location.parent, location.name)
    )
    return _follow(file) or file


def _follow(file: Root) -> Root | None:
    return next(filter(None, (each.leads_to(file) for each in _FORMATS)), None)


def _choose_file(directory: Location) -> str:
    entries = [entry for entry in directory.list_dir() if not entry.name.startswith("._")]
    names = sorted(entry.name for entry in entries if not entry.is_dir)
    folder = Folder(directory, names, sorted(entry.name for entry in entries if entry.is_dir))
    is_unfinished = any(map(SHARD_NAME.fullmatch, names))  # Then no older format stands in.
    older = "pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"
    candidates = folder.first_of(INDEX_NAME, SINGLE_NAME, *() if is_unfinished else older) or [
        name
        for each in _FORMATS[: 1 if is_unfinished else None]
        for name in each.offers(folder)
        if not _ANY_SHARD.fullmatch(name)
    ]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        message = f"several files could be meant; name one: {abridge(candidates)}"
        raise InvalidArgument(message, directory.uri)
    if is_unfinished:
        reason = f"there are shards but no {INDEX_NAME}, so no save here has finished"
    elif any(map(_ANY_SHARD.fullmatch, names)):
        reason = f"there are shards but no {INDEX_NAME}, as after a partial download"
    else:
        reason = f"the directory has no {INDEX_NAME} and no .safetensors file or other weights"
    raise NotFound(f"no checkpoint: {reason}", directory.uri)
