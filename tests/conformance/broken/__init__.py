"""Plugins that are each broken in one realistic way, and the sound ones that they derive from."""

import re

import modfs
from modfs.abi import FileSystem
from tests.conformance.broken import (
    aftermath,
    cloning,
    conditions,
    differences,
    limits,
    listing,
    mishaps,
    naming,
    rare_races,
    reading,
    sharing,
    sound,
    writing,
)


def scheme_of(cls):
    """`LeavesOldTail` serves `leaves-old-tail://`."""
    return re.sub(r"\B(?=[A-Z])", "-", cls.__name__).lower()


def _filesystems(*modules):
    return [
        cls
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and issubclass(cls, FileSystem)
        if cls.__module__ == module.__name__ and not cls.__name__.startswith("_")
    ]


SOUND = _filesystems(sound)
BROKEN = _filesystems(
    writing, reading, listing, naming, sharing, conditions, limits, rare_races, mishaps, aftermath
) + _filesystems(differences, cloning)


@modfs.hookimpl
def modfs_filesystems():
    return {scheme_of(cls): cls for cls in SOUND + BROKEN}
