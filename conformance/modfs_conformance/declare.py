"""How a check says when it applies."""

from __future__ import annotations

import pytest

from modfs import Capability


def needs(capability: Capability) -> pytest.MarkDecorator:
    """The check applies only where all of `capability` is declared."""
    return pytest.mark.modfs_needs(capability)


def lacks(capability: Capability) -> pytest.MarkDecorator:
    """The check applies only where `capability` is not declared."""
    return pytest.mark.modfs_lacks(capability)
