"""The conformance suite: what every filesystem plugin must do.

Run it with `modfs conformance`, or subclass `Suite` among your own tests. `Probes` lets it test
outages, power loss and lost space too. To make a filesystem fail in a test of your own, see
`modfs_conformance.faults`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["DiskProbes", "Probes", "Suite"]

if TYPE_CHECKING:
    from modfs_conformance.probes.disk import DiskProbes
    from modfs_conformance.probes.interface import Probes
    from modfs_conformance.suite import Suite
else:
    _HOMES = {"DiskProbes": "probes.disk", "Probes": "probes.interface", "Suite": "suite"}

    def __getattr__(name: str) -> type:
        # `modfs --help` imports this package, and must do without pytest.
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'modfs_conformance' has no attribute {name!r}")
