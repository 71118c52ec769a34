"""An Orbax checkpoint: one item, or a step with all of its items."""

from __future__ import annotations

import json
import re
from typing import Any

from modfs.checkpoint.format.names import join
from modfs.checkpoint.sources.decoded.source import SKIPPED, DecodedSource
from modfs.checkpoint.sources.flax.msgpack import SIGN
from modfs.checkpoint.sources.formats import Folder, Format, Root, is_there
from modfs.checkpoint.sources.orbax.pytree import AGGREGATE, METADATA, PyTree
from modfs.checkpoint.sources.orbax.store import MANIFEST
from modfs.errors import NotFound, Unimplemented
from modfs.files.location import Location

_STEP_METADATA = "_CHECKPOINT_METADATA"
_COMMITTED = "commit_success.txt"
_TEMPORARY = ".orbax-checkpoint-tmp"
_VERSION_1 = "orbax.checkpoint"
_METRICS = "metrics"
_JSON_FILES = ("metadata", _METRICS, "data.json")
_TREE_HANDLER = re.compile(r"orbax\..*\.(PyTree|Standard)(Checkpoint)?Handler$")
_JSON_HANDLER = re.compile(r"orbax\..*\.Json(Checkpoint)?Handler$")
_STEP = re.compile(r"(\w+_)?\d+")
_MAX_NESTING = 4
_MAX_PROBES = 8


class OrbaxSource(DecodedSource):
    format = "orbax"
    unchecked = (
        "the values and the JSON files, since Orbax keeps checksums only of its OCDBT tree "
        "and of the indexes of Zarr 3 shards"
    )

    def _outline(self, name: str) -> Any:
        directory = self._files.directory
        _require_finished(directory)
        self._may_lack_chunks = False
        skeleton = self._item("", None, "", 0)
        if skeleton is SKIPPED:
            raise Unimplemented(f"the Orbax checkpoint is only {self.skipped['']}", directory.uri)
        if self._may_lack_chunks:
            self.unchecked += "; and whether chunks are missing, since those stand for zeros here"
        return skeleton

    def _item(self, prefix: str, place: str | None, handler: str, depth: int) -> Any:
        """Return the skeleton of a directory. `handler` is the class that wrote it, if known."""
        files = self._files
        folder = Folder.of(files.directory.child(prefix[:-1]) if prefix else files.directory)
        if folder.first_of(METADATA, AGGREGATE):
            names = {*folder.files, *folder.directories}
            tree = PyTree(self, files, prefix, names, place, self._verify)
            skeleton = tree.outline()
            self._may_lack_chunks |= tree.may_lack_chunks
            return skeleton
        recorded = self._handlers(prefix) if _STEP_METADATA in folder.files else None
        handlers = recorded if isinstance(recorded, dict) else {}
        handler = recorded if isinstance(recorded, str) else handler
        if _TREE_HANDLER.match(handler) or _has_arrays(folder):
            raise files.missing(prefix + METADATA)
        if lost := handlers.keys() - folder.directories:
            raise files.damage(prefix + _STEP_METADATA, f"the item {min(lost)!r} is missing")
        if known := folder.first_of(*_JSON_FILES):
            return self._json(prefix + known[0])
        if _JSON_HANDLER.match(handler):  # Its file may be given any name.
            others = [name for name in folder.files if name not in (_STEP_METADATA, _COMMITTED)]
            return self._json(prefix + (others[-1] if others else _JSON_FILES[0]))
        items = [name for name in folder.directories if not name.startswith(".")]
        if not items or depth == _MAX_NESTING:
            return self.skip(place, "an item of a handler that modfs does not know")
        if any(_TEMPORARY in name for name in items):
            raise _unfinished(folder.location)

        def item(name: str, place: str | None) -> Any:
            return self._item(f"{prefix}{name}/", place, str(handlers.get(name)), depth + 1)

        # The one item that its author gave no name is the state, as it is to Orbax.
        unnamed = (["state"], ["pytree"]) if _VERSION_1 in folder.files else (["default"],)
        if (main := [name for name in items if name != _METRICS]) in unnamed:
            if _METRICS in items:
                self.skip(join(place, _METRICS), "the step's metrics; load their own directory")
            return item(main[0], place)
        found = {name: item(name, join(place, name)) for name in items}
        return {name: node for name, node in found.items() if node is not SKIPPED}

    def _json(self, name: str) -> Any:
        with self._files.parsing(name, "JSON"):
            return json.loads(self._files.read_index(name))

    def _handlers(self, prefix: str) -> Any:
        """Return the name of the class that wrote the step, or a dict with one for each item."""
        name = prefix + _STEP_METADATA
        with self._files.parsing(name, "Orbax's metadata"):
            return self._json(name).get("item_handlers")


def _has_arrays(folder: Folder) -> bool:
    return bool(folder.first_of(MANIFEST, "_sharding", "_strings.json")) or any(
        folder.location.child(f"{name}/{file}").stat_if_any()
        for name in folder.directories[:1]
        for file in (".zarray", "zarr.json")
    )


def _is_finished(directory: Location) -> bool:
    """Whether nothing says that a save here is under way. Orbax marks that in two ways."""
    if _TEMPORARY in directory.name:
        return False
    record = directory.child(_STEP_METADATA)
    if not record.stat_if_any() or directory.child(_COMMITTED).stat_if_any():
        return True
    return not re.search(rb'"commit_timestamp_nsecs":\s*null', record.read_bytes(0, 1 << 20))


def _require_finished(directory: Location) -> None:
    is_step = bool(directory.child(_STEP_METADATA).stat_if_any())
    for each in [directory] if is_step or not directory.name else [directory, directory.parent]:
        if not _is_finished(each):
            raise _unfinished(each)


def _unfinished(directory: Location) -> NotFound:
    return NotFound("no checkpoint: Orbax has not finished the save here", directory.uri)


def _root_in(folder: Folder) -> list[str]:
    """Return the file that marks a directory as an item or a step, alone in a list."""
    if marks := folder.first_of(METADATA, _STEP_METADATA, MANIFEST):
        return folder.first_of(AGGREGATE) or marks
    # Older releases put no mark on a step, so it is known by an item.
    if _STEP.fullmatch(folder.location.name) and len(folder.directories) <= _MAX_PROBES:
        for item in folder.directories:
            if not _STEP.fullmatch(item) and _is_item(folder.location.child(item)):
                return [_STEP_METADATA]
    return folder.first_of(AGGREGATE) if _is_aggregate(folder) else []


def _is_item(directory: Location) -> bool:
    return bool(
        directory.child(METADATA).stat_if_any() or SIGN.match(Root(directory, AGGREGATE).head)
    )


def _is_aggregate(folder: Folder) -> bool:
    return AGGREGATE in folder.files and bool(SIGN.match(Root(folder.location, AGGREGATE).head))


def _offers(folder: Folder) -> list[str]:
    """Offer the directory itself, or else each finished step of a manager's."""
    if own := _root_in(folder):
        return own
    return [
        f"{step}/{mark}"
        for step in filter(_STEP.fullmatch, folder.directories)
        for mark in _root_in(Folder.of(folder.location.child(step)))
        if _is_finished(folder.location.child(step))
    ]


def _recognizes(root: Root) -> bool:
    name = root.name.rpartition("/")[2]
    if name == AGGREGATE:
        return bool(SIGN.match(root.head) or is_there(root.file.parent.child(METADATA)))
    return name in (METADATA, _STEP_METADATA, MANIFEST)


def _open(root: Root, verify: bool) -> OrbaxSource:
    return OrbaxSource(Root(root.file.parent, root.file.name), verify)


ORBAX = Format(
    recognizes=_recognizes,
    open=_open,
    offers=_offers,
    markers=(METADATA, _STEP_METADATA, MANIFEST, AGGREGATE),
)
