"""Finding the code for a library's arrays or ranks, and importing no library in vain."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from modfs.checkpoint.format.tensors import JAX_KEY_PREFIX
from modfs.checkpoint.frameworks.numpy import NUMPY
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.checkpoint.protocols.team import ALONE, Team
from modfs.errors import Unimplemented
from modfs.registry.installed import entry_points

ENTRY_POINT_GROUP = "modfs.array_kinds"


def kind_of(cls: type) -> ArrayKind | None:
    """Return the kind that owns a class, if any does."""
    return next((kind for kind in _candidates() if kind.owns(cls)), None)


@functools.cache
def kind_named(name: str) -> ArrayKind:
    """Return a built-in or installed kind. The name only picks among those, and is not imported."""
    if name == NUMPY.name:
        return NUMPY
    installed = entry_points(ENTRY_POINT_GROUP)
    try:
        if name == "torch":
            from modfs.checkpoint.frameworks.torch.arrays import TorchKind

            return TorchKind()
        if name == "jax" or name.startswith(JAX_KEY_PREFIX):
            from modfs.checkpoint.frameworks.jax.arrays import JaxKeyKind, JaxKind

            return JaxKind() if name == "jax" else JaxKeyKind(name)
        if name in installed:
            kind: ArrayKind = installed[name][0].load()()
            return kind
    except Exception as error:
        raise Unimplemented(
            f"{name} arrays are unavailable ({type(error).__name__}: {error}); "
            'framework="numpy" loads any checkpoint'
        ) from error
    known = ", ".join(sorted({"jax", "numpy", "torch", *installed}))
    raise Unimplemented(f"{name!r} is no installed kind of array; pass framework= one of {known}")


def _candidates() -> Iterator[ArrayKind]:
    yield NUMPY
    if sys.modules.get("torch"):  # Otherwise nobody holds a tensor, and importing takes seconds.
        yield kind_named("torch")
    if sys.modules.get("jax"):
        yield kind_named("jax")
    for name in sorted(entry_points(ENTRY_POINT_GROUP)):
        try:
            yield kind_named(name)
        except Unimplemented as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)


def team_for(group: Any, purpose: str = "foreground") -> Team:
    """Return the team for a call's `group=`. This is collective, the first time for each purpose.

    Each thread that saves in the background has a purpose, and so a team, of its own.
    """
    if group is None:
        return ALONE
    from modfs.checkpoint.frameworks.torch.team import torch_team

    return torch_team(group, purpose)
