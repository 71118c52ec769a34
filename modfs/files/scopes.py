"""URIs that have options of their own, on top of the process's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from modfs import uri as uris
from modfs.errors import InvalidArgument
from modfs.files import mounts
from modfs.files.mounts import Mount
from modfs.registry import options as registered_options

FindMount = Callable[[str, str, str], Mount]
OptionTable = dict[tuple[str, str], dict[str, Any]]

_MAX_KEPT = 16


class BoundURI(NamedTuple):
    """A URI that brings its own way to find its filesystem, in place of `mount_for`."""

    text: str
    find_mount: FindMount

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        raise InvalidArgument("this call would lose the options of the URI's scope", self.text)


class PrivateMounts:
    """The filesystems that were started with options that the process does not have."""

    def __init__(self) -> None:
        self._started: list[tuple[dict[str, Any], Mount]] = []

    def find(self, table: OptionTable, scheme: str, authority: str, uri: str) -> Mount:
        """Return the filesystem that serves `uri` with the options in `table`."""

        def in_force(table: OptionTable) -> dict[str, Any]:
            return table.get((scheme, ""), {}) | table.get((scheme, authority), {})

        if not (own := in_force(table)):
            return mounts.mount_for(scheme, authority, uri)
        values = in_force(registered_options.configured) | own
        for started_with, mount in self._started:
            if mount.key == (scheme, authority) and not mount.inherited and started_with == values:
                return mount
        mount = mounts.start(scheme, authority, values | {"stat_cache_max_age": 0})
        self._started = [(values, mount), *self._started[: _MAX_KEPT - 1]]
        return mount


_of_path_objects = PrivateMounts()


def bind(path: uris.URILike) -> BoundURI:
    """Return the URI of a path object, with whatever storage options it has."""
    text, options, are_fsspecs = uris.unpack(path)
    if not options:
        return BoundURI(text, mounts.mount_for)
    scheme = uris.parse(text)[0]
    if are_fsspecs:
        if "storage_options" not in registered_options.known_options(scheme):
            raise InvalidArgument(
                f"modfs does not reach {scheme}:// through fsspec, and so cannot use this path's "
                f"storage options ({', '.join(options)}); pass its str() after modfs.configure(), "
                f"or configure fsspec+{scheme}:// with them",
                text,
            )
        options = {"storage_options": options}
    table = {(scheme, ""): registered_options.merge(scheme, {}, options)}
    return BoundURI(text, partial(_of_path_objects.find, table))
