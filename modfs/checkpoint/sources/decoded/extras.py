"""The libraries that only some formats need."""

from __future__ import annotations

import importlib
from typing import Any

from modfs.errors import Unimplemented


def library(module: str, purpose: str, extra: str) -> Any:
    """Import a module, or say which of modfs's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unimplemented(
            f"reading {purpose} needs the extra modfs[{extra}], which brings {module}: {error}"
        ) from error
