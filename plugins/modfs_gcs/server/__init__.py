"""A local, in-memory Google Cloud Storage server, for trying and testing `gs://` offline.

A request passes down through layers: `network` speaks HTTP, `faults` breaks and logs, `access`
checks permissions, `apis` speaks JSON and XML, and `storage` holds the buckets.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .server import Server
else:

    def __getattr__(name: str) -> type:
        # `modfs --help` imports this package for its command, and should not pay for the server.
        if name == "Server":
            from .server import Server

            return Server
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["Server"]
