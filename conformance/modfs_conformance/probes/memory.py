"""Probes for `memory://`, which has no back end to break or to measure."""

from __future__ import annotations

import uuid

from modfs import uri as uris
from modfs_conformance.probes.interface import Probes


class MemoryProbes(Probes):
    def spare_store(self, directory: str) -> str:
        return f"{uris.parse(directory)[0]}://{uuid.uuid4().hex}"
