"""A manager's small files: JSON that begins with a checksum of the rest."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from modfs.errors import DataLoss, Unimplemented
from modfs.files.copying.integrity import BLANK_SEAL, RECORD_OPENING, is_sealed, seal
from modfs.files.location import Location
from modfs.files.rereading import read_settled

_T = TypeVar("_T")

FORMAT = 1
_MAX_SIZE = 64 << 20
_is_sealed = partial(is_sealed, RECORD_OPENING)


def encode(fields: Mapping[str, Any]) -> bytes:
    document = {"checksum": BLANK_SEAL, "format": FORMAT, **fields}
    return seal(RECORD_OPENING, json.dumps(document, separators=(",", ":")).encode())


def read(location: Location, decode: Callable[[dict[str, Any]], _T]) -> _T:
    """Return what `decode` makes of a file's fields. Damage is `DataLoss`."""
    data = read_settled(lambda: location.read_bytes(0, _MAX_SIZE), _is_sealed, location.uri)
    if not _is_sealed(data):
        raise DataLoss("the file does not match its checksum", location.uri)
    try:
        fields = json.loads(data)
        if fields["format"] <= FORMAT:
            return decode(fields)
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as e:
        raise DataLoss(f"the file is malformed: {e!r:.120}", location.uri) from e
    raise Unimplemented("the file has a newer format; upgrade modfs", location.uri)
