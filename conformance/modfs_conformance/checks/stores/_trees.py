"""Planting small trees, and describing what a tree holds."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import modfs
from modfs.abi import COPY_BUFFER_SIZE
from modfs_conformance.checks.stores._content import files_below

LONG = 2 * COPY_BUFFER_SIZE + 17
"""A size that no buffer swallows whole."""


def digest(data: bytes) -> bytes | str:
    """Stand for `data` in a comparison, in a form that a report can print."""
    if len(data) <= 64:
        return data
    return f"{len(data)} bytes with SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"


def write_files(top: str, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        modfs.write_bytes(f"{top}/{name}", data, parents=True)


def files_in(top: str) -> dict[str, bytes | str]:
    """Return the content of each file below `top`, as a digest, by relative name."""
    return {name: digest(data) for name, data in files_below(top).items()}
