"""Finding the local files that a plugin makes, wherever it puts them."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_records: list[list[Path]] = []


@contextmanager
def files_made() -> Iterator[list[Path]]:
    """Yield a list that gains each file and directory that Python code makes during the block."""
    _install_hook()
    made: list[Path] = []
    _records.append(made)
    try:
        yield made
    finally:
        _records.pop()


def is_temporary(path: Path, made: list[Path]) -> bool:
    """Whether a file is in the system's temporary directory, or in one that was made there."""
    temporary = Path(tempfile.gettempdir()).absolute()
    return any(place.parent == temporary and place in made for place in (path, *path.parents))


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_note)  # It cannot be removed again.


def _note(event: str, args: tuple[Any, ...]) -> None:
    is_making = _records and (event == "os.mkdir" or (event == "open" and args[2] & os.O_CREAT))
    if is_making and not isinstance(args[0], int) and not os.path.lexists(args[0]):
        _records[-1].append(Path(os.fsdecode(args[0])).absolute())
