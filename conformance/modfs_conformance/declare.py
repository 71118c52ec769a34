"""How a check says when it applies."""

from __future__ import annotations

import pytest

from modfs import Capability
from modfs_conformance.results import LARGE


def needs(capability: Capability) -> pytest.MarkDecorator:
    """The check applies only where all of `capability` is declared."""
    return pytest.mark.modfs_needs(capability)


def lacks(capability: Capability) -> pytest.MarkDecorator:
    """The check applies only where `capability` is not declared."""
    return pytest.mark.modfs_lacks(capability)


def probed(name: str) -> pytest.MarkDecorator:
    """The check runs only where the author supplies this method of `Probes`."""
    return pytest.mark.modfs_aid(name)


def patience(factor: int) -> pytest.MarkDecorator:
    """The check does so much that it may take this many times the timeout."""
    return pytest.mark.modfs_patience(factor)


large = pytest.mark.modfs_aid(LARGE)
"""The check runs only with `--large`."""
