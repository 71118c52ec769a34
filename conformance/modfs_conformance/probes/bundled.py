"""The probes of the bundled plugins. A store in memory has no back end, and so has none."""

from __future__ import annotations

from contextlib import AbstractContextManager

from modfs_conformance.probes.disk import DiskProbes
from modfs_conformance.probes.interface import Probes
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


def probes_for(scheme: str, server: Server | None = None) -> Probes | None:
    """Return the probes that fit a scheme. `server` is the local one, if `gs://` is on it."""
    if scheme in ("file", "fsspec+file"):
        return DiskProbes()
    return LocalServerProbes(server) if scheme == "gs" and server else None
