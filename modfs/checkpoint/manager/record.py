"""The small file that says a step is a manager's. It is written before the step's shards."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from modfs.errors import DataLoss, Unimplemented
from modfs.files.copying.integrity import BLANK_SEAL, RECORD_OPENING, is_sealed, seal
from modfs.files.copying.order import RECORD_NAME
from modfs.files.location import Location

FORMAT = 1

_MAX_SIZE = 64 << 20


class StepRecord(NamedTuple):
    step: int
    metric: float | None
    removes: Mapping[int, str | None]
    """The steps to delete once this one has committed, with their save ids."""
    old_save_id: str | None
    """Of the save that this one replaces. While the index has that id, `old_metric` holds."""
    old_metric: float | None


def write(directory: Location, record: StepRecord) -> None:
    fields = {
        "checksum": BLANK_SEAL,
        "format": FORMAT,
        **record._asdict(),
        # As text, because JSON has neither NaN nor infinities.
        "metric": None if record.metric is None else repr(record.metric),
        "old_metric": None if record.old_metric is None else repr(record.old_metric),
    }
    data = seal(RECORD_OPENING, json.dumps(fields, separators=(",", ":")).encode())
    directory.child(RECORD_NAME).write_bytes(data, durable=True)


def read(directory: Location) -> StepRecord:
    location = directory.child(RECORD_NAME)
    data = location.read_bytes(0, _MAX_SIZE)
    if not is_sealed(RECORD_OPENING, data):
        raise DataLoss("the step's record does not match its checksum", location.uri)
    try:
        fields = json.loads(data)
        if fields["format"] > FORMAT:
            raise Unimplemented("the step's record has a newer format; upgrade modfs", location.uri)
        return StepRecord(
            int(fields["step"]),
            None if fields["metric"] is None else float(fields["metric"]),
            {int(step): save_id for step, save_id in fields["removes"].items()},
            fields["old_save_id"],
            None if fields["old_metric"] is None else float(fields["old_metric"]),
        )
    except Unimplemented:
        raise
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as e:
        raise DataLoss(f"the step's record is malformed: {e!r:.120}", location.uri) from e
