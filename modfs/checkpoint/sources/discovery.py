"""Finding out what a URI holds, and reading one version of it."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple, TypeVar

from modfs.checkpoint import index
from modfs.checkpoint.index import INDEX_NAME, SHARD_NAME, SINGLE_NAME, Index
from modfs.checkpoint.limits import check_tensor_count
from modfs.checkpoint.sources.base import Source
from modfs.checkpoint.sources.native import NativeSource
from modfs.checkpoint.sources.safetensors import SafetensorsSource, shard_names
from modfs.errors import Changed, DataLoss, InvalidArgument, NotFound
from modfs.files.location import Location

_T = TypeVar("_T")

_MAX_ATTEMPTS = 100
_INDEX_SUFFIX = ".safetensors.index.json"
_ANY_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")


class _Root(NamedTuple):
    """The file from which all else is found: an index with its bytes, or a file of tensors."""

    directory: Location
    name: str
    data: bytes | None


def with_source(location: Location, use: Callable[[Source], _T], *, verify: bool = True) -> _T:
    """Open a checkpoint and call `use`; and again, if an overwrite took the shards meanwhile."""
    root = _find_root(location)
    for _ in range(_MAX_ATTEMPTS):
        try:
            with closing(_open(root, verify)) as source:
                check_tensor_count(len(source.tensors), location.uri)
                return use(source)
        except (DataLoss, Changed):
            previous, root = root, _find_root(location)
            if root.data == previous.data:
                raise
    raise Changed(f"it was overwritten during each of {_MAX_ATTEMPTS} reads", location.uri)


def _open(root: _Root, verify: bool) -> Source:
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
    return SafetensorsSource(directory, names, parsed.weight_map, verify)


def _find_root(location: Location) -> _Root:
    if (data := index.read(location.child(INDEX_NAME))) is not None:
        return _Root(location, INDEX_NAME, data)
    if location.stat().is_dir:
        directory, name = location, _choose_file(location)
    else:
        directory, name = location.parent, location.name
    if not name.endswith(".index.json"):
        return _Root(directory, name, None)
    if (data := index.read(directory.child(name))) is None:
        raise DataLoss("the index is a link to a missing file", directory.child(name).uri)
    return _Root(directory, name, data)


def _choose_file(directory: Location) -> str:
    names = sorted(entry.name for entry in directory.list_dir() if not entry.is_dir)
    for usual in INDEX_NAME, SINGLE_NAME:
        if usual in names:
            return usual
    # Hugging Face's other libraries have names of their own, such as adapter_model.safetensors.
    candidates = [
        name
        for name in names
        if name.endswith((".safetensors", _INDEX_SUFFIX)) and not _ANY_SHARD.fullmatch(name)
    ]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        listed = ", ".join(candidates[:5])
        raise InvalidArgument(f"several files could be meant; name one: {listed}", directory.uri)
    if any(map(SHARD_NAME.fullmatch, names)):
        reason = f"there are shards but no {INDEX_NAME}, so no save here has finished"
    elif any(map(_ANY_SHARD.fullmatch, names)):
        reason = f"there are shards but no {INDEX_NAME}, as after a partial download"
    else:
        reason = f"the directory has no {INDEX_NAME} and no .safetensors file"
    raise NotFound(f"no checkpoint: {reason}", directory.uri)
