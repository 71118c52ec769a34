"""Planting small trees, and describing what a tree holds."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Mapping

import modfs
from modfs.abi import COPY_BUFFER_SIZE

LONG = 2 * COPY_BUFFER_SIZE + 17
"""A size that no buffer swallows whole."""


def noise(size: int, seed: int = 0) -> bytes:
    """Return bytes that do not repeat, so that a misplaced run shows."""
    return random.Random(seed).randbytes(size)


def brief(data: bytes) -> bytes | str:
    """Stand for `data` in a comparison, in a form that a report can print."""
    if len(data) <= 64:
        return data
    return f"{len(data)} bytes with SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"


def plant(top: str, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        modfs.write_bytes(f"{top}/{name}", data, parents=True)


def files_in(top: str) -> dict[str, bytes | str]:
    """Return the content of each file below `top`, in brief, by relative name."""
    uris = [f"{directory}/{name}" for directory, _, names in modfs.walk(top) for name in names]
    return {uri.removeprefix(f"{top}/"): brief(modfs.read_bytes(uri)) for uri in uris}
