"""The conformance suite: what every filesystem plugin must do.

Run it with `modfs conformance`, or subclass `Suite` among your own tests. To make a filesystem
fail in a test, see `modfs_conformance.faults`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

__all__ = ["Suite"]

if TYPE_CHECKING:
    from modfs_conformance.suite import Suite
else:

    def __getattr__(name: str) -> type:
        # It needs pytest, which `modfs --help` must do without.
        if name == "Suite":
            from modfs_conformance.suite import Suite

            return Suite
        raise AttributeError(f"module 'modfs_conformance' has no attribute {name!r}")
