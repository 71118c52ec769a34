"""From what pickles describe to a skeleton: plain data is rebuilt, and the rest is skipped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from modfs.checkpoint.format.limits import MAX_DEPTH, MAX_EXPANDED_SIZE, MAX_REPEATED_VALUES
from modfs.checkpoint.format.names import Place, make_unique
from modfs.checkpoint.format.selection import places
from modfs.checkpoint.format.tensors import OutgoingPiece, StoredTensor, make_spec
from modfs.checkpoint.format.tree import NAMESPACES, StoredDeque, StoredNamespace, with_metadata
from modfs.checkpoint.sources.torch import plain
from modfs.checkpoint.sources.torch.arrays import Arrays, Found, Skip, trusted_class
from modfs.checkpoint.sources.torch.file import Saved
from modfs.checkpoint.sources.torch.pickles import DICT, Call, count, fields
from modfs.checkpoint.sources.torch.records import ZipRecord
from modfs.checkpoint.sources.torch.views import View
from modfs.errors import DataLoss

SKIPPED: Any = object()

# The names of tensors and of skipped entries may take this many characters, in all and for each.
MAX_NAMES = 1 << 24
MAX_NAME = 256
MAX_OVERLAP = 64
"""How many times over tensors may view their storages, beyond `MAX_EXPANDED_SIZE`."""
_MAX_EQUAL_HASHES = 1024

_PRIMITIVES = {type(None), bool, int, float, str, bytes}
_DICTS = {DICT, "collections.OrderedDict", "collections.Counter", "collections.defaultdict"}
_SETS = {"builtins.set": set, "builtins.frozenset": frozenset}
_NAMESPACES = {f"{cls.__module__}.{name}": cls for name, cls in NAMESPACES.items()}


class Outline:
    """Collects the tensors and the skipped entries of a checkpoint's pickles, within limits."""

    def __init__(self) -> None:
        self.views: dict[StoredTensor, View] = {}
        self.skipped: dict[str, str] = {}
        self._arrays = Arrays()
        self._ties: dict[Hashable, StoredTensor] = {}
        self._storages: set[int] = set()
        self._values_left = MAX_REPEATED_VALUES
        self._text_left = MAX_NAMES
        self._expansion_left = self._overlap_left = MAX_EXPANDED_SIZE

    def add(self, saved: Saved, place: Place | None = None, depth: int = 0) -> Any:
        """Return the skeleton of what was saved, or `SKIPPED`."""
        self._values_left += saved.size  # A value that is not repeated takes at least a byte.
        self._text_left += saved.pickle_size
        try:
            return self._node(saved.value, place, depth)
        except (LookupError, ValueError) as error:
            raise DataLoss(f"the file is damaged, or its pickle is malformed: {error}") from None

    def skip(self, place: Place | None, what: str) -> Any:
        self.skipped[self._spell(place) if place else ""] = what
        return SKIPPED

    def name_tensors(self, skeleton: Any) -> list[StoredTensor]:
        """Return the tensors, each named after its first place, as a save would name it."""
        names: dict[StoredTensor, OutgoingPiece] = {}
        for place, tensor in places(skeleton):
            if tensor not in names:
                names[tensor] = OutgoingPiece(self._spell(place), 0, tensor.spec, None)
        make_unique(list(names.values()))
        for tensor, piece in names.items():
            tensor.name = piece.key
        return list(names)

    def _spell(self, place: Place) -> str:
        self._spend(place.length - MAX_NAME)
        return str(place)

    def _spend(self, characters: int) -> None:
        self._text_left -= characters
        if self._text_left < 0:
            raise DataLoss(f"the names repeat long keys, over the limit of {MAX_NAMES} characters")

    def _enter(self, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise DataLoss(f"the state is nested more than {MAX_DEPTH} deep, or contains itself")
        self._values_left -= 1
        if self._values_left < 0:
            raise DataLoss(f"the state repeats values, over the limit of {MAX_REPEATED_VALUES}")
        return depth + 1

    def _node(self, value: Any, place: Place | None, depth: int) -> Any:
        depth, cls = self._enter(depth), type(value)
        if cls in _PRIMITIVES:
            return value
        if cls in (list, tuple):
            return cls(self._sequence(value, place, depth))
        try:
            if found := self._arrays.find(value):
                return self._tensor(found, place)
            if cls is Call and (container := self._container(value, place, depth)) is not None:
                return container
            return plain.rebuild(value, self._arrays, self._spend)
        except Skip as skip:
            return self.skip(place, str(skip))

    def _container(self, call: Call, place: Place | None, depth: int) -> Any:
        name, args = call.name, call.args
        # Whatever its class, an object that is made empty and then given keys is a mapping.
        if name in _DICTS or (call.pairs and not args):
            return self._dict(call, place, depth)
        if name in _SETS:
            return self._set(call, depth)
        if name in _NAMESPACES and not args:
            attributes = {} if call.state is None else fields(call.state)
            return StoredNamespace(self._items(attributes.items(), place, depth), _NAMESPACES[name])
        if name == "collections.deque":
            children = self._sequence(_members(call), place, depth)
            maxlen = count(args[1]) if len(args) > 1 and args[1] is not None else None
            if maxlen is not None and maxlen < len(children):
                raise ValueError("a deque is longer than its maxlen")
            return StoredDeque(children, maxlen)
        if name == "torch.Size":
            return tuple(self._sequence(_members(call), place, depth))
        if (cls := trusted_class(name)) and issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return tuple(self._sequence(args, place, depth))
        return None

    def _sequence(self, values: Iterable[Any], place: Place | None, depth: int) -> list[Any]:
        nodes = [self._node(child, Place(place, at), depth) for at, child in enumerate(values)]
        return [None if node is SKIPPED else node for node in nodes]  # Positions stay true.

    def _dict(self, call: Call, place: Place | None, depth: int) -> dict[Any, Any]:
        entries: Iterable[Any] = call.entries()
        match call.args:
            case (Call() as first,) if call.name == "collections.Counter":
                entries = first.entries()
            case (list(pairs),):  # Python 2's OrderedDict.
                if not all(type(pair) in (list, tuple) for pair in pairs):
                    raise ValueError("a dict's items are not pairs")
                entries = pairs
        items = self._items(entries, place, depth)
        if type(call.state) is Call:
            for key, value in call.state.entries():
                self._enter(depth)
                if key == "_metadata" and type(value) is Call and value.name in _DICTS:
                    return with_metadata(items, self._node(value, Place(place, key), depth))
        return dict(items)

    def _items(
        self, entries: Iterable[Any], place: Place | None, depth: int
    ) -> list[tuple[Any, Any]]:
        items = []
        for at, (key, value) in enumerate(entries):
            if type(key) is not str:
                try:
                    key = self._hashable(key, depth)
                except Skip as skip:
                    self.skip(Place(place, f"<key {at}>"), f"under a key that is {skip}")
                    continue
                key = int(key) if isinstance(key, np.integer) else key
                if type(key) not in (str, int, tuple):
                    self.skip(Place(place, repr(key)), f"under a key of type {type(key).__name__}")
                    continue
            if (node := self._node(value, Place(place, key), depth)) is not SKIPPED:
                items.append((key, node))
        _check_hashes([key for key, _ in items])
        return items

    def _set(self, call: Call, depth: int) -> Any:
        try:
            members = [self._hashable(member, depth) for member in _members(call)]
        except Skip as skip:
            raise Skip(f"a set that holds {skip}") from None
        _check_hashes(members)
        return _SETS[call.name](members)

    def _hashable(self, value: Any, depth: int) -> Any:
        """Return a key, or a member of a set."""
        depth = self._enter(depth)
        if type(value) is tuple:
            return tuple(self._hashable(part, depth) for part in value)
        if type(value) is list or self._arrays.find(value):
            raise Skip("a list or a tensor")
        if type(value) is Call and value.name == "builtins.frozenset":
            return self._set(value, depth)
        if type(value) is Call and value.name == "torch.Size":
            return self._hashable(tuple(_members(value)), depth)
        if type(value) not in _PRIMITIVES:
            value = plain.rebuild(value, self._arrays, self._spend)
        # Each use of a long one costs its length again, to hash or to spell.
        size = value.bit_length() // 8 if type(value) is int else 0
        self._spend(max(0, (len(value) if isinstance(value, str | bytes) else size) - MAX_NAME))
        return value

    def _tensor(self, found: Found, place: Place | None) -> StoredTensor:
        view = found.view
        try:
            spec = make_spec(found.kind, found.dtype, view.shape)
        except ValueError as error:
            raise Skip(str(error)) from None
        tie = (spec, found.origin, view[1:]) if spec.nbytes else object()
        if tie not in self._ties:
            storage = view.storage
            size = storage.size if isinstance(storage, ZipRecord) else len(storage)
            self._expansion_left -= max(0, spec.nbytes - size)
            self._overlap_left += MAX_OVERLAP * size * (id(storage) not in self._storages)
            self._overlap_left -= min(spec.nbytes, size)
            self._storages.add(id(storage))
            if min(self._expansion_left, self._overlap_left) < 0:
                raise DataLoss(
                    f"{str(place or 'tensor')!r:.200} expands its storage, over the limit of "
                    f"{MAX_EXPANDED_SIZE} bytes"
                )
            self._ties[tie] = StoredTensor("tensor", spec, ())
            self.views[self._ties[tie]] = view
        return self._ties[tie]


def _members(call: Call) -> list[Any]:
    """Return what a container is made with, and what is then added to it."""
    first = call.args[0] if call.args else ()
    if type(first) not in (list, tuple):
        raise ValueError(f"a {call.name} is made from what is no sequence")
    return [*first, *call.items]


def _check_hashes(keys: list[Any]) -> None:
    """Refuse numbers chosen to collide, which would take quadratic time to put in a dict."""
    if len(keys) > _MAX_EQUAL_HASHES:
        hashes = Counter(map(hash, keys))
        if max(hashes.values()) > _MAX_EQUAL_HASHES:
            raise DataLoss(
                f"the keys of a dict or set collide, over the limit of {_MAX_EQUAL_HASHES}"
            )
