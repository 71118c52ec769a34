"""Probes for `sqlite://`, with which the conformance suite tests outages and lost space.

    export MODFS_SQLITE_DIRECTORY=/tmp
    modfs conformance sqlite://scratch --plugin examples/modfs_sqlite.py \\
        --probes examples/sqlite_probes.py:SQLiteProbes

There is no `power_cut`. SQLite syncs from C, out of Python's sight, so a model would only guess.
"""

from __future__ import annotations

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import modfs.uri
from modfs_conformance import Probes


class SQLiteProbes(Probes):
    """They open the database beside the plugin, as another program would."""

    untested = ("a database that cannot be read: the outage only keeps writers out",)

    @contextmanager
    def outage(self, directory: str) -> Iterator[None]:
        with closing(_connect(directory)) as database:
            database.execute("BEGIN EXCLUSIVE")
            yield

    def usage(self, directory: str) -> int:
        query = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        with closing(_connect(directory)) as database:
            return int(database.execute(query).fetchone()[0])

    def spare_store(self, directory: str) -> str:
        return f"sqlite://spare-{uuid.uuid4().hex}"


def _connect(directory: str) -> sqlite3.Connection:
    _, name, _ = modfs.uri.parse(directory)
    file = Path(os.environ.get("MODFS_SQLITE_DIRECTORY", "."), f"{name}.sqlite").absolute()
    return sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=60)
