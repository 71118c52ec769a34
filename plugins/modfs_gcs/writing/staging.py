"""Staging objects: the hidden sources of a compose, which lie beside their file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from modfs.errors import Error
from modfs_gcs.client.objects import LONGEST_KEY, new_id

STAGING_PREFIX = ".modfs-staging-"
_STAGING = re.compile(rf"(?:^|/){re.escape(STAGING_PREFIX)}[0-9a-f]{{32}}\Z")


def is_staging(key: str) -> bool:
    return STAGING_PREFIX in key and _STAGING.search(key) is not None


def staging_key(key: str) -> str:
    """Name a part beside `key`, where the account may write, or as near as the length allows."""
    name = STAGING_PREFIX + new_id()
    while True:
        key, slash, _ = key.rpartition("/")
        if len((key + slash + name).encode()) <= LONGEST_KEY:
            return key + slash + name


@contextmanager
def on_behalf_of(uri: str) -> Iterator[None]:
    """Make the block's errors name the file, since its user knows of no staging object."""
    try:
        yield
    except Error as error:
        error.uri = uri
        raise
