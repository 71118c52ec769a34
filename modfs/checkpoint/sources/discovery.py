"""Finding out what a URI holds, and reading one version of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar

from modfs.caller import warn
from modfs.checkpoint.format import diagnosis, index, layouts
from modfs.checkpoint.format.index import SINGLE_NAME, Index
from modfs.checkpoint.format.limits import check_tensor_count
from modfs.checkpoint.format.names import abridge
from modfs.checkpoint.sources.base import Source
from modfs.checkpoint.sources.choosing import choose
from modfs.checkpoint.sources.flax.source import FLAX, FlaxSource
from modfs.checkpoint.sources.formats import DENIALS, Folder, Format, Root, is_there
from modfs.checkpoint.sources.gguf.source import GGUF
from modfs.checkpoint.sources.native import NativeSource
from modfs.checkpoint.sources.numpy.source import NUMPY
from modfs.checkpoint.sources.orbax.source import ORBAX
from modfs.checkpoint.sources.safetensors import SafetensorsSource, shard_names
from modfs.checkpoint.sources.tensorflow.finding import TENSORFLOW
from modfs.checkpoint.sources.torch.distributed import DISTRIBUTED
from modfs.checkpoint.sources.torch.file import SIGNS
from modfs.checkpoint.sources.torch.source import TorchSource
from modfs.checkpoint.sources.unreadable import UNREADABLE
from modfs.errors import (
    Changed,
    DataLoss,
    NotADirectory,
    NotFound,
    Unimplemented,
)
from modfs.files.copying.integrity import INDEX_OPENING
from modfs.files.copying.order import INDEX_NAME
from modfs.files.location import Location

_T = TypeVar("_T")

_MAX_ATTEMPTS = 100
_MAX_SNIFFED = 16
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
_LISTING = re.compile(r".*\.(safetensors|bin|msgpack|h5)(\.[^.]+)?\.index(\.[^.]+)?\.json", re.I)


def with_source(
    location: Location,
    use: Callable[[Source], _T],
    *,
    verify: bool = True,
    warns: bool = True,
    keys: Sequence[str] | None = None,
) -> _T:
    """Open a checkpoint and call `use`; and again, if an overwrite took the shards meanwhile.

    With `warns`, a warning names the entries that are skipped: all, or those under `keys`.
    """
    root, was_changed = _find_root(location), False
    for _ in range(_MAX_ATTEMPTS):
        save_id = None
        try:
            # Whatever is in no known format gets the first one's account of what is wrong.
            found = next((each for each in _FORMATS if each.recognizes(root)), _FORMATS[0])
            with closing(found.open(root, verify)) as source:
                save_id = source.save_id
                check_tensor_count(len(source.tensors), location.uri)
                if layouts.is_partial(root.name) and len(source.files) == 1:
                    warn(f"{root.file.uri}: this is one shard of several, and not the whole model")
                if warns:
                    _report_skipped(source, keys, location)
                return use(source)
        except (DataLoss, Changed) as error:
            previous, root = root, _find_root(location)
            if root.data == previous.data:
                # Our own shards never change, so opening one anew shows whether it is damaged.
                if was_changed or not (save_id and isinstance(error, Changed)):
                    raise
                was_changed = True
    raise Changed(f"it was overwritten during each of {_MAX_ATTEMPTS} reads", location.uri)


def _report_skipped(source: Source, keys: Sequence[str] | None, location: Location) -> None:
    source.require(keys)
    wanted = ("",) if keys is None else tuple(f"{key}/" for key in keys)
    if lost := [
        f"{n} ({what})" for n, what in source.skipped.items() if f"{n}/".startswith(wanted)
    ]:
        warn(f"{location.uri}: skipped {abridge(lost)}")


def _open_safetensors(root: Root, verify: bool) -> Source:
    """Open one file, or an index in Hugging Face's layout, which ours has too."""
    directory, uri = root.directory, root.file.uri
    if root.data is None:
        return SafetensorsSource(directory, [root.name], {}, verify)
    parsed = Index(root.data, uri, verify=verify)
    if parsed.is_ours:
        return NativeSource(directory, parsed, verify)
    names = shard_names(parsed.weight_map, uri)
    first = Root(directory, names[0])
    if first.ends_in(*_TORCH_SUFFIXES):
        return TorchSource(directory, names, parsed.weight_map, verify)
    if first.ends_in(".msgpack"):
        return FlaxSource(root, verify)
    if first.ends_in(".h5"):
        raise Unimplemented(f"modfs does not join shards of HDF5, such as {first.name}", uri)
    return SafetensorsSource(directory, names, parsed.weight_map, verify)


def _torch_files(folder: Folder) -> list[str]:
    """Return what torch.save may have written. Raw data is called .bin too, and is left out."""
    names = folder.ending_in(*_TORCH_SUFFIXES)
    if len(names) > _MAX_SNIFFED:
        return names
    heads = {name: Root(folder.location, name).head for name in folder.ending_in(".bin")}
    raw = [
        name
        for name, head in heads.items()
        if not (SIGNS.match(head) or diagnosis.identify(head) or diagnosis.is_safetensors(head))
    ]
    return [name for name in names if name not in raw or "model" in name.lower()]


SAFETENSORS = Format(
    recognizes=lambda root: (
        root.ends_in(".safetensors")
        or layouts.is_index(root.name)
        or diagnosis.is_safetensors(root.head)
    ),
    open=_open_safetensors,
    offers=lambda folder: [
        *folder.ending_in(".safetensors"),
        *filter(_LISTING.fullmatch, folder.files),
    ],
    is_index=layouts.is_index,
)
TORCH_SAVE = Format(
    recognizes=lambda root: bool(SIGNS.match(root.head)),
    open=lambda root, verify: TorchSource(root.directory, [root.name], {}, verify),
    offers=_torch_files,
)

# The first row that recognizes a file opens it, so a zip of another kind goes above TORCH_SAVE.
_FORMATS = (
    SAFETENSORS,
    TENSORFLOW,
    ORBAX,
    NUMPY,
    GGUF,
    FLAX,
    DISTRIBUTED,
    UNREADABLE,
    TORCH_SAVE,
)


def _find_root(location: Location) -> Root:
    if location.is_web and (root := _find_on_web(location)):
        return _with_index(root)
    data = index.read(location.child(INDEX_NAME))
    if data is not None and data.startswith(INDEX_OPENING):
        root = Root(location, INDEX_NAME, data)
        _report_newer_file(root)
        return root
    root = _find_file(location) if data is None else Root(location, _choose_beside_index(location))
    if data is not None and root.name == INDEX_NAME:
        root.data = data
        return root
    return _with_index(root)


def _with_index(root: Root) -> Root:
    if any(each.is_index(root.name) for each in _FORMATS):
        root.data = index.read(root.file)
        if root.data is None:
            raise DataLoss("the index is a link to a missing file", root.file.uri)
    return root


def _find_on_web(location: Location) -> Root | None:
    """Return the file that a URL means, or None to look for an index below it as anywhere else.

    A web server lists nothing, may send a page for a directory, and may deny a name that it lacks.
    """
    file = Root(location.parent, location.name)
    is_file = bool(file.name) and file.file.path == location.path and is_there(location)
    if is_file:
        root = _follow(file) or file
        if any(each.recognizes(root) for each in _FORMATS):
            return root
    elif file.name and (prefixed := _follow(file)):
        return prefixed
    if is_there(location.child(INDEX_NAME)):
        return None
    for name in dict.fromkeys([SINGLE_NAME, *(name for each in _FORMATS for name in each.markers)]):
        if is_there(location.child(name)):
            return _follow(root := Root(location, name)) or root
    if not is_file:
        location.stat_if_any()  # If the URL itself is denied, that is the error to report.
    return file if is_file else None


def _report_newer_file(root: Root) -> None:
    """No save goes where a model.safetensors is, so one that is beside our index came later."""
    directory = root.directory
    if not is_there(directory.child(SINGLE_NAME)):
        return
    newer = f"a newer {SINGLE_NAME}, which transformers would load, lies beside this checkpoint"
    shards = Index(root.data or b"", root.file.uri, verify=False).shards()
    if shards and not any(is_there(directory.child(shard.name)) for shard in shards):
        gone = "whose shards are gone, as after save_pretrained(); name that file to read it"
        raise DataLoss(f"{newer}, {gone}", directory.uri)
    warn(f"{directory.uri}: {newer} and is not read; name it or {INDEX_NAME} to choose")


def _choose_beside_index(directory: Location) -> str:
    try:
        files = {*Folder.of(directory).files, INDEX_NAME}
    except (NotADirectory, NotFound, Unimplemented, *DENIALS):  # As on a web server.
        return SINGLE_NAME if is_there(directory.child(SINGLE_NAME)) else INDEX_NAME
    return choose(Folder(directory, sorted(files), []), _FORMATS)


def _find_file(location: Location) -> Root:
    try:
        is_dir = location.stat().is_dir
    except NotFound:
        if location.name and (root := _follow(Root(location.parent, location.name))):
            return root
        raise
    if is_dir:
        file = Root(location, choose(Folder.of(location), _FORMATS))
    else:
        file = Root(location.parent, location.name)
    return _follow(file) or file


def _follow(file: Root) -> Root | None:
    return next(filter(None, (each.leads_to(file) for each in _FORMATS)), None)
