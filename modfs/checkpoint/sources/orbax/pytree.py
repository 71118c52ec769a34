"""One tree that Orbax saved: its structure, and what stands at each leaf."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from functools import cached_property, reduce
from typing import Any, NamedTuple

from modfs.checkpoint.format.limits import MAX_DEPTH, MAX_TENSORS
from modfs.checkpoint.format.names import join
from modfs.checkpoint.format.tensors import JAX_KEY_PREFIX
from modfs.checkpoint.sources.decoded.extents import ExtentFiles
from modfs.checkpoint.sources.decoded.source import SKIPPED, DecodedSource
from modfs.checkpoint.sources.flax.msgpack import read_state
from modfs.checkpoint.sources.orbax.store import MANIFEST, Database, Store
from modfs.checkpoint.sources.orbax.zarr import Unsupported, ZarrArray
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads

METADATA = "_METADATA"
AGGREGATE = "checkpoint"
"""A msgpack file, in which older releases kept the structure and the small values."""
_STRINGS = "_strings.json"
_ARRAY_NOTES = "array_metadatas"
_PLACEHOLDER = "PLACEHOLDER://"
_SEQUENCE = 1
_EMPTY: dict[str, Callable[[], Any]] = {
    "None": lambda: None,
    "NamedTuple": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
}
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


class _Leaf(NamedTuple):
    path: tuple[str | int, ...]
    """With an int for each step into a sequence."""
    kind: str
    is_aggregated: bool

    @property
    def name(self) -> str:
        """What its value is stored under."""
        return ".".join(map(str, self.path))


class _Branch(dict[str | int, Any]):
    """A node that is being built, unlike an empty dict that is a leaf."""


class PyTree:
    """The item in the directory `prefix`, which lists `names` and loads at `place`."""

    def __init__(
        self,
        source: DecodedSource,
        files: ExtentFiles,
        prefix: str,
        names: Collection[str],
        place: str | None,
        verify: bool,
    ) -> None:
        self._source, self._files, self._prefix = source, files, prefix
        self._names, self._place, self._verify = names, place, verify
        self._is_database = MANIFEST in names or any(n.startswith("ocdbt.process_") for n in names)
        self._is_dense = False
        self.may_lack_chunks = False
        """Whether some array's missing chunks would be taken for zeros."""

    def outline(self) -> Any:
        if METADATA not in self._names:
            return self._fill_placeholders(self._aggregate, self._place)
        name = self._prefix + METADATA
        with self._files.parsing(name, "Orbax's metadata"):
            document = json.loads(self._files.read_index(name))
            self._is_dense = bool(document.get("store_array_data_equal_to_fill_value"))
            self._is_database |= bool(document.get("use_ocdbt"))
            entries = document["tree_metadata"]
            self._files.check_limit(name, len(entries), MAX_TENSORS, "leaves")
            leaves = [_leaf(spelling, entry) for spelling, entry in entries.items()]
            depth = max((len(leaf.path) for leaf in leaves), default=0)
            self._files.check_limit(name, depth, MAX_DEPTH, "levels")
        stored = [leaf for leaf in leaves if leaf.kind in _ARRAYS and not leaf.is_aggregated]
        threads = 1
        if stored:  # These are found once, before the threads need them.
            _ = self._store, self._generators
            threads = threads_for(self._files.directory)
        arrays = dict(zip(stored, map_in_threads(self._stored, stored, threads), strict=True))
        with self._files.parsing(name, "Orbax's metadata"):
            root = _Branch()
            for leaf in leaves:
                value = arrays[leaf] if leaf in arrays else self._value(leaf)
                if not leaf.path:
                    return value
                *steps, last = leaf.path
                parent = reduce(lambda node, step: node.setdefault(step, _Branch()), steps, root)
                if type(parent) is not _Branch or last in parent:
                    raise ValueError(f"two values lie at {self._place_of(leaf)!r}")
                parent[last] = value
            return _finish(root)

    def _place_of(self, leaf: _Leaf) -> str | None:
        return reduce(join, leaf.path, self._place)

    def _stored(self, leaf: _Leaf) -> Any:
        tensor = self._array(leaf.name, self._place_of(leaf))
        if leaf.kind != "scalar" or tensor is SKIPPED or tensor.spec.shape:
            return tensor
        return self._source.read_now(tensor).item()

    def _array(self, name: str, place: str | None) -> Any:
        generator = self._generators.get(name)
        kind = JAX_KEY_PREFIX + generator if generator else "numpy"
        try:
            array = ZarrArray(self._store, name, kind, self._is_dense, self._verify)
        except Unsupported as what:
            return self._source.skip(place, str(what))
        if array.may_lack_chunks:
            self.may_lack_chunks = True
        return self._source.add(array.spec, array.parts)

    def _value(self, leaf: _Leaf) -> Any:
        if leaf.kind in _EMPTY:
            return _EMPTY[leaf.kind]()
        if leaf.is_aggregated:
            if (self._place_of(leaf) or "") in self._source.skipped:
                return SKIPPED
            return reduce(_step, leaf.path, self._aggregate)
        if leaf.kind != "string":
            return self._source.skip(self._place_of(leaf), f"of Orbax's type {leaf.kind}")
        if (text := self._string(leaf.name)) is None:
            raise self._files.damage(self._prefix + _STRINGS, f"the file lacks {leaf.name!r}")
        return text

    def _string(self, name: str) -> str | None:
        """Return the string of this name, which is a JSON pointer, if there is one."""
        node = self._strings
        for step in name.split("/"):
            node = (
                node.get(step.replace("~1", "/").replace("~0", "~")) if type(node) is dict else None
            )
        return node if type(node) is str else None

    def _fill_placeholders(self, node: Any, place: str | None) -> Any:
        if type(node) is str and node.startswith(_PLACEHOLDER):
            name = node.removeprefix(_PLACEHOLDER)
            text = self._string(name) if _STRINGS in self._names else None
            return self._array(name, place) if text is None else text
        if type(node) not in (dict, list, tuple) or not node:
            return node
        children = node.items() if type(node) is dict else enumerate(node)
        found = {key: self._fill_placeholders(child, join(place, key)) for key, child in children}
        if type(node) is dict:
            return {key: child for key, child in found.items() if child is not SKIPPED}
        return type(node)(None if child is SKIPPED else child for child in found.values())

    @cached_property
    def _store(self) -> Store:
        return (Database if self._is_database else Store)(self._files, self._prefix)

    @cached_property
    def _aggregate(self) -> Any:
        return read_state(self._source, self._files, self._prefix + AGGREGATE, self._place)

    @cached_property
    def _strings(self) -> Any:
        with self._files.parsing(self._prefix + _STRINGS, "JSON"):
            return json.loads(self._files.read_index(self._prefix + _STRINGS))

    @cached_property
    def _generators(self) -> dict[str, str]:
        """The generator of each array that holds JAX's random keys. Every process lists them."""
        name = f"{self._prefix}{_ARRAY_NOTES}/process_0"
        if _ARRAY_NOTES not in self._names or not self._files.directory.child(name).stat_if_any():
            return {}
        with self._files.parsing(name, "Orbax's notes on arrays"):
            listed = json.loads(self._files.read_index(name))["array_metadatas"]
            return {
                note["param_name"]: str(generator)
                for note in (each["array_metadata"] for each in listed)
                if (generator := (note.get("ext_metadata") or {}).get("random_key_impl"))
            }


def _leaf(spelling: str, entry: Any) -> _Leaf:
    steps, value = entry["key_metadata"], entry["value_metadata"]
    if spelling.isascii() and spelling != str(tuple(str(step["key"]) for step in steps)):
        raise ValueError(f"the keys of {spelling} do not spell it")
    path = tuple(
        int(step["key"]) if step["key_type"] == _SEQUENCE else str(step["key"]) for step in steps
    )
    return _Leaf(path, str(value["value_type"]), bool(value["skip_deserialize"]))


def _step(node: Any, key: str | int) -> Any:
    return node[int(key)] if type(node) in (list, tuple) else node[str(key)]


def _finish(node: Any) -> Any:
    """Return a node with its sequences as lists, in which `None` keeps a missing position."""
    if type(node) is not _Branch:
        return node
    children = {key: _finish(child) for key, child in node.items() if child is not SKIPPED}
    positions = [key for key in node if isinstance(key, int)]
    if not positions:
        return children
    if len(positions) < len(node) or not 0 <= min(positions) <= max(positions) < len(node) + 1000:
        raise ValueError("the positions in a sequence are not in a row")
    return [children.get(at) for at in range(max(positions) + 1)]
