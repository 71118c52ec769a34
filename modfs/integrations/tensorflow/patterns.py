"""TensorFlow's patterns, which are those of the C library's `fnmatch`."""

from __future__ import annotations

import os
import re

import modfs
from modfs import uri as uris
from modfs.integrations.tensorflow.libraries import libc

_FNM_PATHNAME = 1
# The scheme, the authority, and the levels before the first that has a wildcard; then the rest.
_PARTS = re.compile(r"(?s)([^/]*//[^/]*(?:[^*?[\\]*/)?)(.*)")
# A set or an escape takes the rest of its level with it, so that neither has to be parsed here.
_WILDCARDS = re.compile(r"(?:[*?]|[\[\\][^/]*)+")


def matching(pattern: str) -> list[str]:
    """Return the URIs that match. modfs finds those that might, and `fnmatch` picks among them."""
    ((directory, rest),) = _PARTS.findall(pattern)
    if not _WILDCARDS.search(rest):
        origin, path = uris.split(pattern)  # TensorFlow cleans it, so `a/` may name a file.
        return [pattern] if modfs.glob(origin + uris.clean(path)) else []
    rest = rest.removesuffix("/")  # To TensorFlow, a final slash matches files too.
    if {"", ".", ".."}.intersection(rest.split("/")):  # It looks for each level in a listing.
        return []
    candidates = modfs.glob(directory + _WILDCARDS.sub("*", rest))
    return [uri for uri in candidates if _matches(rest, uri[len(directory) :])]


def _matches(pattern: str, path: str) -> bool:
    return not libc.fnmatch(os.fsencode(pattern), os.fsencode(path), _FNM_PATHNAME)
