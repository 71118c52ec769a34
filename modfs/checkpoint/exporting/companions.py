"""The files that go with a model's weights: its config, tokenizer, processor and code."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from modfs.caller import warn
from modfs.checkpoint.format.layouts import CONFIG
from modfs.checkpoint.plain import CASTABLE
from modfs.checkpoint.sources.choosing import read_config
from modfs.checkpoint.sources.formats import Folder
from modfs.errors import InvalidArgument, NotFound, PermissionDenied, Unimplemented
from modfs.files.copying.order import is_ours
from modfs.files.location import Location

ADAPTER_CONFIG = "adapter_config.json"
_TEMPLATES = "additional_chat_templates"
_COMPANION = re.compile(
    r"((adapter|generation|quantize|quantization|\w*processor|\w*tokenizer)_)?config\.json"
    r"|(tokenizer|tekken|\w*vocab|merges|chat_template)[\w.-]*\.(json|txt|jinja|model(\.v\d+)?)"
    r"|(special_tokens_map|added_tokens|normalizer)\.json|bpe\.codes|dict\.txt"
    r"|(spiece|spm|sentencepiece)[\w.]*\.model|[\w.-]+\.(spm|tiktoken)"
)
_CODE = re.compile(
    r"(configuration|modeling|tokenization|\w*processing|feature_extraction)_\w+\.py"
)
_WEIGHTS = re.compile(r"(\w*model|pytorch_lora_weights)[\w.-]*\.(safetensors|bin)([\w.]*\.json)?")


def beside(source: Location) -> dict[str, Location]:
    """Return the companions of a checkpoint: in its directory, or else next to that."""
    stat = source.stat_if_any()
    is_dir = bool(stat and stat.is_dir)
    try:
        found = _in_directory(source if is_dir else source.parent)
        looks_up = is_dir and source.name and not found.keys() & {CONFIG, ADAPTER_CONFIG}
        if looks_up and _is_a_models(read_config(source.parent.child(CONFIG))):
            return _in_directory(source.parent) | found
    except (NotFound, PermissionDenied, Unimplemented):  # It cannot be listed, as on the web.
        return {}
    return found


def named(locations: Iterable[Location]) -> dict[str, Location]:
    """Return these files, and the companions in these directories. Later ones win."""
    found = {}
    for location in locations:
        if not location.stat().is_dir:
            if is_ours(location.name) or _WEIGHTS.fullmatch(location.name):
                raise InvalidArgument("this would pass for the export's weights", location.uri)
            found[location.name] = location
        elif inside := _in_directory(location):
            found |= inside
        else:
            raise NotFound("the directory has no config or tokenizer file", location.uri)
    return found


def _is_a_models(config: dict[str, Any]) -> bool:
    """A run's own settings are often called config.json too."""
    return "model_type" in config or "_diffusers_version" in config


def _in_directory(directory: Location) -> dict[str, Location]:
    folder = Folder.of(directory)
    names = list(filter(_COMPANION.fullmatch, folder.files))
    configs = (name for name in names if name.endswith("config.json"))
    if any("auto_map" in read_config(directory.child(name)) for name in configs):
        names += filter(_CODE.fullmatch, folder.files)
    if _TEMPLATES in folder.directories:
        templates = Folder.of(directory.child(_TEMPLATES)).ending_in(".jinja")
        names += (f"{_TEMPLATES}/{name}" for name in templates)
    return {name: directory.child(name) for name in names}


def updated(file: Location, config: dict[str, Any], dtype: str | None) -> bytes | None:
    """Return a config that describes the exported weights in UTF-8, or None if the file does."""

    def retyped(section: dict[str, Any]) -> dict[str, Any]:
        result = dict(section)
        for key, value in section.items():
            if key in ("dtype", "torch_dtype") and value in CASTABLE:
                result[key] = dtype or value
            elif isinstance(value, dict) and key != "quantization_config":
                result[key] = retyped(value)
        return result

    result = retyped(config)
    result.pop("transformers_weights", None)
    if result == config and json.detect_encoding(file.read_bytes(0, 4)) == "utf-8":
        return None
    return f"{json.dumps(result, indent=2)}\n".encode()


def report_config(directory: Location) -> None:
    """Warn if the folder has no config that `from_pretrained` can use."""
    file = directory.child(CONFIG)
    if not file.stat_if_any():
        warn(f"{directory.uri}: from_pretrained needs a {CONFIG}; name one among the files")
    elif not read_config(file):
        warn(f"{directory.uri}: {CONFIG} is not a JSON object of settings, and was left as it is")
