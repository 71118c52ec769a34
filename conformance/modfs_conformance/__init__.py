"""The conformance suite: what every filesystem plugin must do."""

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
