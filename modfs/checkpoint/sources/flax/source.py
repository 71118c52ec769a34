"""What `flax.serialization` wrote: one file, or the shards that a Hugging Face index names."""

from __future__ import annotations

import json
import re
from typing import Any

from modfs.checkpoint.format import diagnosis, layouts
from modfs.checkpoint.format.selection import leaves
from modfs.checkpoint.sources.decoded.source import DecodedSource
from modfs.checkpoint.sources.flax.msgpack import SIGN, read_state
from modfs.checkpoint.sources.formats import Folder, Format, Root
from modfs.checkpoint.sources.safetensors import shard_names

_SUFFIX = ".msgpack"
_STEP = re.compile(r"checkpoint_\d+")


class FlaxSource(DecodedSource):
    format = "flax"
    unchecked = "the names and the values, for which msgpack files keep no checksums"

    def _outline(self, name: str) -> Any:
        files = self._files
        if not layouts.is_index(name):
            return read_state(self, files, name, None)
        merged: dict[str, Any] = {}
        with files.parsing(name, "an index of msgpack files"):
            weight_map = json.loads(files.read_index(name))["weight_map"]
            for shard in shard_names(weight_map, files.directory.child(name).uri):
                _merge(merged, read_state(self, files, shard, None))
        found = {str(place) for place, _ in leaves(merged)} | self.skipped.keys()
        for key, shard in weight_map.items():
            if key not in found:
                raise files.damage(shard, f"the file lacks {key!r}, which the index puts there")
        return merged


def _merge(tree: dict[str, Any], other: dict[str, Any]) -> None:
    for key, child in other.items():
        if key not in tree:
            tree[key] = child
        elif type(child) is dict and type(tree[key]) is dict:
            _merge(tree[key], child)
        else:
            raise ValueError(f"two of its files hold {key!r}")


def _recognizes(root: Root) -> bool:
    has_sign = bool(SIGN.match(root.head)) and not diagnosis.is_safetensors(root.head)
    return has_sign or root.ends_in(_SUFFIX)


def _offers(folder: Folder) -> list[str]:
    return folder.ending_in(_SUFFIX) + list(filter(_STEP.fullmatch, folder.files))


FLAX = Format(recognizes=_recognizes, open=FlaxSource, offers=_offers)
