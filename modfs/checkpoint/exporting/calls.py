"""The call that exports a model."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterable
from typing import Any, cast

from modfs.checkpoint import plain
from modfs.checkpoint.exporting import companions
from modfs.checkpoint.exporting.companions import ADAPTER_CONFIG
from modfs.checkpoint.exporting.folder import FolderWriter, split
from modfs.checkpoint.exporting.model import container_of, find_model, report_wrappers
from modfs.checkpoint.format import layouts
from modfs.checkpoint.format.layouts import CONFIG
from modfs.checkpoint.saving.shards import size_of
from modfs.checkpoint.sources import Source, with_source
from modfs.checkpoint.sources.choosing import read_config
from modfs.errors import InvalidArgument
from modfs.files.location import Location, locate
from modfs.files.progress import Meter, Progress
from modfs.files.tuning import threads_for
from modfs.uri import URILike

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


def export(
    src: URILike,
    dst: URILike,
    *,
    keys: str | Iterable[str] | None = None,
    dtype: Any = None,
    files: URILike | Iterable[URILike] = (),
    max_shard_size: int | str = "5GB",
    overwrite: bool = True,
    progress: Progress | None = None,
) -> None:
    """Write a model as a plain Hugging Face folder, a few megabytes at a time.

    Pieces are merged, and the prefixes of wrappers such as DDP and `torch.compile` are dropped. The
    config and tokenizer files that lie beside the source are copied. The weights appear last.

    Args:
        src: Anything that `load` reads.
        dst: The folder.
        keys: Where the model is, such as `model`, if other tensors lie beside it. One name that
            ends in a dot, such as `state_dict/net.`, is a prefix to keep and remove.
        dtype: bfloat16, float16, float32 or float64, by name or as a framework's dtype. Tensors of
            those four types are cast to it, and no others.
        files: Files to copy into the folder, or directories whose config and tokenizer files to
            copy. They take the place of those of the same name beside the source.
        max_shard_size: The most bytes of tensors in one file, or a size such as `500MB`.
        overwrite: Whether to replace a model that is at `dst`.
        progress: Called with the bytes done and the bytes in all, as for `save`.

    Raises:
        NotFound: There is no checkpoint at `src`, it lacks one of `keys`, or a file is missing.
        DataLoss: The source is damaged. The destination keeps what it had.
        InvalidArgument: Several subtrees could be the model, the source is one shard of several, or
            an argument is malformed.
        AlreadyExists: A model is at `dst`, and `overwrite` is false.
        FailedPrecondition: The folder holds a modfs checkpoint, or the weights that are read.
        Unimplemented: The source is in a format that modfs does not read.
    """
    origin, destination = locate(src), locate(dst)
    names = plain.names_to_write(keys, origin.uri)
    name_of_dtype, limit = _dtype_name(dtype), _byte_count(max_shard_size)
    is_one = isinstance(files, str) or not isinstance(files, Iterable)
    chosen = companions.named(map(locate, cast("Iterable[URILike]", [files] if is_one else files)))

    def write(source: Source) -> None:
        if list(source.files) == [origin.name] and layouts.is_partial(origin.name):
            raise InvalidArgument("one shard is not a model; name its directory", origin.uri)
        model = find_model(source.skeleton, names, origin.uri)
        source.prepare(list(dict.fromkeys(model.values())))
        single, copied = _layout(
            source, companions.beside(origin) | chosen, destination, name_of_dtype
        )
        pieces = plain.plan_pieces(source, model.items(), name_of_dtype)
        share = split(pieces, single, math.inf if single in layouts.PEFT else limit)
        writer = FolderWriter(destination, single)
        home = origin if (stat := origin.stat_if_any()) and stat.is_dir else origin.parent
        writer.check([home.child(name) for name in source.files], overwrite)
        with Meter(progress, size_of(share)) as meter:
            writer.write(share, copied, source.metadata, threads_for(destination), meter)
        plain.report_changes(pieces, destination.uri)
        plain.report_metadata(source, destination.uri)
        if single not in layouts.PEFT:
            companions.report_config(destination)
            report_wrappers(source.skeleton, names, model, destination.uri)

    within = [container_of(name) for name in names or ()]
    with_source(origin, write, keys=[key for key in within if key] or None)


def _layout(
    source: Source, found: dict[str, Location], destination: Location, dtype: str | None
) -> tuple[str, dict[str, Location | bytes]]:
    """Return the name under which the model's library seeks its weights, and the other files."""
    is_adapter = any(posixpath.basename(name).lower() in layouts.PEFT for name in source.files)
    if is_adapter or (ADAPTER_CONFIG in found and CONFIG not in found):
        # Beside a config.json, transformers would seek the base model in the folder too.
        return layouts.PEFT[0], {name: file for name, file in found.items() if name != CONFIG}
    copied: dict[str, Location | bytes] = {n: f for n, f in found.items() if n != ADAPTER_CONFIG}
    file = found.get(CONFIG, destination.child(CONFIG))
    config = read_config(file)
    if config and (data := companions.updated(file, config, dtype)):
        copied[CONFIG] = data
    is_diffusers = "_diffusers_version" in config and "model_type" not in config
    return layouts.DIFFUSERS_SINGLE if is_diffusers else layouts.TRANSFORMERS[0], copied


def _dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in plain.CASTABLE:
        raise InvalidArgument(f"dtype is one of {', '.join(plain.CASTABLE)}, not {dtype!r:.80}")
    return name


def _byte_count(size: int | str) -> int:
    if found := _SIZE.fullmatch(str(size).upper()):
        power = " KMGT".index(found[2] or " ")
        if count := int(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return count
    raise InvalidArgument(f"max_shard_size is a number of bytes such as '5GB', not {size!r:.80}")
