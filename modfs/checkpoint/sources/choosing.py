"""Which of a directory's files is its checkpoint: the one that its library would load, or none."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from modfs import uri as uris
from modfs.caller import warn
from modfs.checkpoint.format import layouts
from modfs.checkpoint.format.limits import MAX_CONFIG_SIZE
from modfs.checkpoint.format.names import abridge
from modfs.checkpoint.sources.formats import Folder, Format
from modfs.errors import DataLoss, InvalidArgument, NotFound
from modfs.files.copying.order import INDEX_NAME, SHARD_NAME
from modfs.files.location import Location

_MAX_LISTED = 20
_CLAIMS_MODEL = re.compile(
    r"model|weights|params|checkpoint|ckpt|epoch|step|best|last|final|\.bin$", re.IGNORECASE
)


def choose(folder: Folder, formats: Sequence[Format]) -> str:
    """Return the name of the one file that can be meant, or refuse with those that could."""
    is_unfinished = any(map(SHARD_NAME.fullmatch, folder.files))
    if is_unfinished and not _present(folder, layouts.TRANSFORMERS[:2]):
        raise _nothing(
            folder, f"there are shards but no {INDEX_NAME}, so no save here has finished"
        )
    adapters = _present(folder, layouts.PEFT) + _present(folder, layouts.DIFFUSERS_LORA)
    if models := _usual_models(folder):
        if len(models) > 1:
            raise _several(folder, models)
        if adapters:
            warn(
                f"{folder.location.uri}: {models[0]} is read without the adapter beside it, "
                f"{adapters[0]}; name either file to read it alone"
            )
        return models[0]

    offered = {name: each for each in formats for name in each.offers(folder)}
    wanted = [name for name in offered if not layouts.is_side_file(name)]
    parts = [name for name in wanted if _is_part(name) and not offered[name].joins_shards]
    candidates = _best_of_each([name for name in wanted if name not in parts])
    if layouts.PIPELINE in folder.files:
        raise _several(folder, _components(folder, formats) + candidates, "this is a pipeline, so ")
    if parts and not any(map(layouts.is_index, candidates)):
        also = f"; name one of those, or {abridge(candidates, _MAX_LISTED)}" if candidates else ""
        shards = f"there are shards ({abridge(parts, 2)}) but no index that joins them"
        raise _nothing(folder, f"{shards}, as after a partial download{also}")
    if markers := [name for name in candidates if name in offered[name].markers]:
        candidates = markers + [name for name in candidates if ".safetensors" in name.lower()]
    elif adapters and not any(_is_model(name) for name in candidates):
        candidates = adapters
    elif first := _among_strays(candidates):
        strays = abridge([name for name in candidates if name != first], _MAX_LISTED)
        warn(f"{folder.location.uri}: {first} is read, and not {strays}; name a file to choose")
        return first
    if len(candidates) > 1:
        raise _several(folder, candidates)
    if candidates:
        return candidates[0]
    if len(folder.files) == 1 and not folder.directories and folder.ending_in(".safetensors"):
        warn(f"{folder.location.uri}: {folder.files[0]} is a trainer's side file, and no model")
        return folder.files[0]
    reason = f"the directory has no {INDEX_NAME} and no .safetensors file or other weights"
    if offered:
        reason += f", apart from a trainer's {abridge(list(offered), _MAX_LISTED)}"
    if inner := [f"{name}/" for name in folder.directories if not name.startswith(".")]:
        reason += f"; it holds {abridge(inner, _MAX_LISTED)}"
    raise _nothing(folder, reason)


def read_config(file: Location) -> dict[str, Any]:
    """Return a model's settings. A file that its library could not read has none."""
    try:
        config = json.loads(file.read_bytes(0, MAX_CONFIG_SIZE))
    except (NotFound, RecursionError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def _usual_models(folder: Folder) -> list[str]:
    """Return what transformers would load, and what diffusers would."""
    has_config = layouts.CONFIG in folder.files
    config = read_config(folder.location.child(layouts.CONFIG)) if has_config else {}
    if isinstance(name := config.get("transformers_weights"), str):
        if not (
            all(map(uris.is_name, name.split("/"))) and folder.location.child(name).stat_if_any()
        ):
            message = f"transformers_weights is {name!r:.120}, not a file inside its directory"
            raise DataLoss(message, folder.location.child(layouts.CONFIG).uri)
        return [name]
    found = _present(folder, layouts.TRANSFORMERS), _present(folder, layouts.DIFFUSERS)
    own = found[1] if "_diffusers_version" in config else found[0] if "model_type" in config else []
    return own or found[0] + found[1]


def _present(folder: Folder, usual: Sequence[str]) -> list[str]:
    """Return the first of the usual names that is here, in each letter case if not in its own."""
    for name in usual:
        if found := folder.first_of(name) or [n for n in folder.files if n.lower() == name]:
            return found
    return []


def _best_of_each(names: Sequence[str]) -> list[str]:
    """Drop the files that hold, by their names, the same weights as a safetensors file does."""

    def weights(name: str) -> tuple[str, str | None]:
        usual, variant = layouts.split_variant(name)
        return "pytorch_model" if usual in layouts.TRANSFORMERS else _stem(usual), variant

    safe = {weights(name) for name in names if ".safetensors" in name.lower()}
    return [name for name in names if ".safetensors" in name.lower() or weights(name) not in safe]


def _among_strays(names: Sequence[str]) -> str | None:
    """Return the only safetensors file or TensorFlow index, if no other is named like a model."""
    firsts = [name for name in names if ".safetensors" in name.lower()]
    firsts = firsts or [name for name in names if name.endswith(".index") and "ckpt" in name]
    if len(firsts) != 1 or len(names) == 1:
        return None
    is_variant = layouts.split_variant(firsts[0])[1] is not None
    has_rival = any(_CLAIMS_MODEL.search(name) for name in names if name != firsts[0])
    return firsts[0] if is_variant or not has_rival else None


def _stem(name: str) -> str:
    return name.removesuffix(".index.json").rpartition(".")[0]


def _is_part(name: str) -> bool:
    return layouts.is_numbered(name) or layouts.is_partial(name)


def _is_model(name: str) -> bool:
    """Whether a file beside an adapter could be the model that it adapts."""
    is_adapter = name.lower() in layouts.PEFT + layouts.DIFFUSERS_LORA
    return not is_adapter and (".safetensors" in name.lower() or "model" in name.lower())


def _components(folder: Folder, formats: Sequence[Format]) -> list[str]:
    """Return those of a pipeline's subfolders that hold weights."""
    inner = (Folder.of(folder.location.child(name)) for name in folder.directories[:_MAX_LISTED])
    return [f"{f.location.name}/" for f in inner if any(any(each.offers(f)) for each in formats)]


def _several(folder: Folder, names: Sequence[str], cause: str = "") -> InvalidArgument:
    message = f"{cause}several files could be meant; name one: {abridge(names, _MAX_LISTED)}"
    return InvalidArgument(message, folder.location.uri)


def _nothing(folder: Folder, reason: str) -> NotFound:
    return NotFound(f"no checkpoint: {reason}", folder.location.uri)
