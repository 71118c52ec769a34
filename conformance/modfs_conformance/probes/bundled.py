"""The probes of the bundled plugins."""

from __future__ import annotations

import uuid
from contextlib import AbstractContextManager

from modfs_conformance.probes.disk import PosixProbes
from modfs_conformance.probes.interface import Probes
from modfs_conformance.probes.memory import MemoryProbes
from modfs_gcs.server import Server


class LocalServerProbes(Probes):
    """For `gs://` on the local server. That keeps nothing on disk, so its power is never cut."""

    untested = (
        "the space of an unfinished resumable upload: a killed writer leaves one, which no client "
        "can list or sweep, until the service expires it",
    )

    def __init__(self, server: Server) -> None:
        self._server = server

    def outage(self, directory: str) -> AbstractContextManager[object]:
        return self._server.outage()

    def usage(self, directory: str) -> int:
        return self._server.usage()

    def spare_store(self, directory: str) -> str:
        self._server.create_bucket(name := uuid.uuid4().hex)
        return f"gs://{name}"


def probes_for(scheme: str, server: Server | None = None) -> Probes | None:
    """Return the probes that fit a scheme. `server` is the local one, if `gs://` is on it."""
    if scheme in ("file", "fsspec+file"):
        return PosixProbes()
    if scheme == "memory":
        return MemoryProbes()
    return LocalServerProbes(server) if scheme == "gs" and server else None
