"""How an adapter reaches its stores, with options that no other user of the scheme sees."""

from __future__ import annotations

import pickle
from typing import Any

from modfs import uri as uris
from modfs.errors import InvalidArgument
from modfs.files import mounts
from modfs.files.location import Location, locate
from modfs.files.travel import Setup
from modfs.registry import options, plugins


class Stores:
    """Resolves the URIs of one scheme. Without options it uses the stores that `modfs` does."""

    def __init__(self, scheme: str, own: dict[str, Any], sent: bytes | None) -> None:
        known = options.known_options(scheme)
        self._scheme = scheme
        self._own = {
            name: options.convert(scheme, known, name, value, name)
            for name, value in own.items()
            if value is not None
        }
        self._sent: dict[str, dict[str, Any]] = pickle.loads(sent) if sent else {}
        self._mounts: dict[str, tuple[dict[str, Any], mounts.Mount]] = {}

    def locate(self, uri: str) -> Location:
        if not (self._own or self._sent):
            return locate(uri)
        _, authority, path = uris.parse(uri)
        return _PrivateLocation(self, self._mount(authority), path, uri)

    def pack(self) -> tuple[Setup, bytes | None]:
        """Return the hand-loaded plugins, and what `configure` was told of this scheme alone."""
        table = configured(self._scheme)
        for authority, values in self._sent.items():
            table[authority] = {**table.get(authority, {}), **values}
        try:
            packed = pickle.dumps(table) if table else None
        except Exception as error:
            raise InvalidArgument(
                f"an option cannot be sent to another process: {error}", f"{self._scheme}://"
            ) from error
        return Setup(tuple(plugins.loaded_by_hand), {}), packed

    def _mount(self, authority: str) -> mounts.Mount:
        values: dict[str, Any] = {}
        for table in (configured(self._scheme), self._sent):
            values |= table.get("", {}) | table.get(authority, {})
        values |= self._own
        started_with, mount = self._mounts.get(authority, (None, None))
        if mount is None or mount.inherited or started_with != values:
            mount = mounts.start(self._scheme, authority, values | {"stat_cache_max_age": 0})
            self._mounts[authority] = values, mount
        return mount


def configured(scheme: str) -> dict[str, dict[str, Any]]:
    """Return what `modfs.configure` was told of one scheme, by authority."""
    rows = list(options.configured.items())
    return {key[1]: values for key, values in rows if key[0] == scheme and values}


class _PrivateLocation(Location):
    __slots__ = ("_stores",)

    def __init__(self, stores: Stores, mount: mounts.Mount, path: str, uri: str) -> None:
        super().__init__(mount, path, uri)
        self._stores = stores

    def remounted(self) -> Location:
        return self._stores.locate(self.uri)

    def forget(self) -> None:
        # The shared instance may be the same store, and `modfs.stat` must see this change.
        shared = mounts.mounts.get(self.mount.key)
        if shared and shared.cache:
            shared.cache.invalidate(self.path)
