"""Carrying options and hand-loaded plugins to another process."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from modfs.errors import InvalidArgument
from modfs.files.mounts import configure
from modfs.registry import options, plugins


class Setup(NamedTuple):
    """What this process was told by `load_plugin` and `configure`. It pickles."""

    plugins: tuple[str, ...]
    options: dict[tuple[str, str], bytes]
    """Pickled apart, since their classes may come from the plugins."""

    @classmethod
    def capture(cls) -> Setup:
        packed = {}
        for (scheme, authority), values in list(options.configured.items()):
            try:
                packed[scheme, authority] = pickle.dumps(values)
            except Exception as error:
                raise InvalidArgument(
                    f"an option cannot be sent to another process: {error}",
                    f"{scheme}://{authority}",
                ) from error
        return cls(tuple(plugins.loaded_by_hand), packed)

    def apply(self) -> None:
        """Make this process the same. A store whose options are unchanged keeps its connections."""
        for source in self.plugins:
            plugins.load_plugin(source)
        for (scheme, authority), packed in self.options.items():
            current = options.configured.get((scheme, authority), {})
            if _applied.get((scheme, authority)) != (packed, current):
                values = {**dict.fromkeys(current), **pickle.loads(packed)}
                configure(f"{scheme}://{authority}", **values)
                _applied[scheme, authority] = packed, options.configured[scheme, authority]


_applied: dict[tuple[str, str], tuple[bytes, object]] = {}
