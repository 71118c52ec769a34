"""The entry points of installed packages.

Importing `importlib.metadata` takes as long as all the rest of a short script's use of modfs. So
ordinary installations are read directly, and it is left the others, such as zipped ones.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any, NamedTuple


class EntryPoint(NamedTuple):
    group: str
    name: str
    value: str
    distribution: str

    def load(self) -> Any:
        module, _, attributes = self.value.partition("[")[0].partition(":")
        names = filter(None, attributes.strip().split("."))
        return functools.reduce(getattr, names, importlib.import_module(module.strip()))


@functools.cache
def entry_points(group: str) -> dict[str, list[EntryPoint]]:
    """Return a group's entry points by name. Of several with one name, the first has it."""
    found: dict[str, dict[str, EntryPoint]] = {}
    # Every plugin depends on modfs, so the names that came with modfs were there first.
    for entry in sorted(_everything(), key=lambda entry: (entry.distribution != "modfs", entry)):
        if entry.group == group:
            found.setdefault(entry.name.lower(), {}).setdefault(entry.value, entry)
    return {name: list(rivals.values()) for name, rivals in found.items()}


@functools.cache
def _everything() -> list[EntryPoint]:
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    is_ordinary = finders == [PathFinder] and not any(
        os.path.isfile(place) or str(place).endswith(".egg") for place in sys.path
    )
    texts: dict[str, str] = {}
    for name, text in _read_directories() if is_ordinary else _ask_importlib():
        texts.setdefault(re.sub(r"[-_.]+", "-", name).lower(), text)  # The first hides the rest.
    return [entry for name, text in texts.items() for entry in _parse(text, name)]


def _read_directories() -> Iterator[tuple[str, str]]:
    for place in sys.path:
        try:
            names = os.listdir(place or ".")
        except OSError:
            continue
        for name in names:
            stem, _, suffix = name.rpartition(".")
            if suffix in ("dist-info", "egg-info"):
                text, path = "", os.path.join(place, name, "entry_points.txt")
                with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
                    text = file.read()
                yield stem.partition("-")[0], text


def _ask_importlib() -> Iterator[tuple[str, str]]:
    import importlib.metadata

    for distribution in importlib.metadata.distributions():
        if text := distribution.read_text("entry_points.txt"):
            yield distribution.name or "", text


def _parse(text: str, distribution: str) -> Iterator[EntryPoint]:
    group = ""
    for line in map(str.strip, text.splitlines()):
        name, equals, value = line.partition("=")
        if line.startswith("["):
            group = line.strip("[]")
        elif equals and group.startswith("modfs.") and not line.startswith(("#", ";")):
            yield EntryPoint(group, name.strip(), value.strip(), distribution)
