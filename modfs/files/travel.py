"""Carrying options and hand-loaded plugins to another process."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from modfs.errors import InvalidArgument
from modfs.files.mounts import configure
from modfs.registry import options, plugins


class Setup(NamedTuple):
    """What this process was told by `load_plugin` and `configure`, for another process to apply.

    It pickles. Options may hold credentials, so guard the pickle as you guard those.
    """

    plugins: tuple[str, ...]
    """The modules and files that `load_plugin` was given."""
    options: dict[tuple[str, str], bytes]
    """By scheme and authority. Pickled apart, since their classes may come from the plugins."""

    @classmethod
    def capture(cls, *, with_options: bool = True) -> Setup:
        """Return the setup of this process. Environment variables are no part of it.

        Args:
            with_options: False takes the plugins alone.

        Raises:
            InvalidArgument: An option cannot be pickled.
        """
        packed = {}
        for (scheme, authority), values in list(options.configured.items()) if with_options else ():
            try:
                packed[scheme, authority] = pickle.dumps(values)
            except Exception as error:
                raise InvalidArgument(
                    f"an option cannot be sent to another process: {error}",
                    f"{scheme}://{authority}",
                ) from error
        return cls(tuple(plugins.loaded_by_hand), packed)

    def apply(self) -> None:
        """Load the plugins here, and replace the options of each store that the setup has any for.

        A store whose options are unchanged since the last `apply` keeps its connections.

        Raises:
            Error: Whatever `load_plugin` or `configure` raises, as when a plugin's file is not
                at the same path here.
        """
        for source in self.plugins:
            plugins.load_plugin(source)
        for (scheme, authority), packed in self.options.items():
            current = options.configured.get((scheme, authority), {})
            if _applied.get((scheme, authority)) != (packed, current):
                values = {**dict.fromkeys(current), **pickle.loads(packed)}
                configure(f"{scheme}://{authority}", **values)
                _applied[scheme, authority] = packed, options.configured[scheme, authority]


_applied: dict[tuple[str, str], tuple[bytes, object]] = {}
