"""Finding out what a URI holds, and reading one version of it."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple, TypeVar

from modfs.caller import warn
from modfs.checkpoint.format import index
from modfs.checkpoint.format.index import SINGLE_NAME, Index
from modfs.checkpoint.format.limits import check_tensor_count
from modfs.checkpoint.format.names import abridge
from modfs.checkpoint.sources.base import Source
from modfs.checkpoint.sources.native import NativeSource
from modfs.checkpoint.sources.safetensors import SafetensorsSource, shard_names
from modfs.checkpoint.sources.tensorflow.index import latest_prefix
from modfs.checkpoint.sources.tensorflow.source import INDEX_SUFFIX, TensorFlowSource
from modfs.checkpoint.sources.torch.file import SIGNS
from modfs.checkpoint.sources.torch.source import TorchSource
from modfs.errors import Changed, DataLoss, InvalidArgument, NotFound
from modfs.files.copying.order import INDEX_NAME, SHARD_NAME, is_index
from modfs.files.location import Location

_T = TypeVar("_T")

_MAX_ATTEMPTS = 100
_ANY_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_TENSORFLOW_STATE = "checkpoint"
_TENSORFLOW_DATA = re.compile(r"\.data-\d{5}-of-\d{5}$")


class _Root(NamedTuple):
    """The file from which all else is found: an index with its bytes, or a file of tensors."""

    directory: Location
    name: str
    data: bytes | None


class _Format(NamedTuple):
    usual: tuple[str, ...]
    """The names that its root has in a directory, best first."""
    suffixes: tuple[str, ...]
    """Failing those, a file with one of these is its root, if it is the only one."""
    recognizes: Callable[[_Root], bool]
    open: Callable[[_Root, bool], Source]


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


def _open_safetensors(root: _Root, verify: bool) -> Source:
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


def _is_torch_save(file: Location) -> bool:
    try:
        return bool(SIGNS.match(file.read_bytes(0, 16)))
    except NotFound:
        return False  # A link to a missing file, which the other reader explains.


_FORMATS = (
    _Format(
        (INDEX_NAME, SINGLE_NAME),
        (".safetensors", ".safetensors.index.json"),  # Such as adapter_model.safetensors.
        lambda root: root.name.endswith(".safetensors") or is_index(root.name),
        _open_safetensors,
    ),
    _Format(
        ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
        (),
        lambda root: root.data is None and _is_torch_save(root.directory.child(root.name)),
        lambda root, verify: TorchSource(root.directory, [root.name], {}, verify),
    ),
    _Format(
        ("saved_model.pb", _TENSORFLOW_STATE),
        (INDEX_SUFFIX,),
        lambda root: root.name.endswith(INDEX_SUFFIX),
        lambda root, verify: TensorFlowSource(root.directory, root.name, root.data or b"", verify),
    ),
)


def _find_root(location: Location) -> _Root:
    if (data := index.read(location.child(INDEX_NAME))) is not None:
        return _Root(location, INDEX_NAME, data)
    directory, name = _find_file(location)
    if not (is_index(name) or name.endswith(INDEX_SUFFIX)):
        return _Root(directory, name, None)
    if (data := index.read(directory.child(name))) is None:
        raise DataLoss("the index is a link to a missing file", directory.child(name).uri)
    return _Root(directory, name, data)


def _find_file(location: Location) -> tuple[Location, str]:
    try:
        is_dir = location.stat().is_dir
    except NotFound:
        name = location.name + INDEX_SUFFIX  # TensorFlow's prefix names no file.
        if location.name and location.parent.child(name).stat_if_any():
            return location.parent, name
        raise
    if is_dir:
        directory, name = location, _choose_file(location)
    else:
        directory = location.parent
        name = _TENSORFLOW_DATA.sub(INDEX_SUFFIX, location.name)
    if name == "saved_model.pb":
        name = "variables/variables.index"
    elif name == _TENSORFLOW_STATE:
        state = directory.child(name)
        if not _is_torch_save(state):
            name = latest_prefix(state.read_bytes(0, 1 << 20), state.uri) + INDEX_SUFFIX
    if name.endswith(INDEX_SUFFIX) and not directory.child(name).stat_if_any():
        raise DataLoss("the TensorFlow checkpoint's index is missing", directory.child(name).uri)
    return directory, name


def _choose_file(directory: Location) -> str:
    names = sorted(entry.name for entry in directory.list_dir() if not entry.is_dir)
    is_unfinished = any(map(SHARD_NAME.fullmatch, names))  # Then no older format stands in.
    for usual, suffixes, *_ in _FORMATS[: 1 if is_unfinished else None]:
        others = [n for n in names if n.endswith(suffixes) and not _ANY_SHARD.fullmatch(n)]
        candidates = [name for name in usual if name in names][:1] or others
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
