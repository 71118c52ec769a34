"""The ways in which people name a TensorFlow checkpoint."""

from __future__ import annotations

import re

from modfs.checkpoint.sources.formats import Folder, Format, Root, is_there
from modfs.checkpoint.sources.tensorflow.index import latest_prefix
from modfs.checkpoint.sources.tensorflow.source import INDEX_SUFFIX, TensorFlowSource
from modfs.errors import DataLoss

_SAVED_MODEL = "saved_model.pb"
_STATE = "checkpoint"
_DATA = re.compile(r"\.data-\d{5}-of-\d{5}$")
_WEIGHTS = re.compile(rb"PK\x03\x04|[\x80-\x9f\xdc\xde]")
"""How a zip, a pickle or a msgpack begins. Other tools call those `checkpoint` too."""


def _offers(folder: Folder) -> list[str]:
    return folder.first_of(_SAVED_MODEL, _STATE) or folder.ending_in(INDEX_SUFFIX)


def _leads_to(file: Root) -> Root | None:
    if not is_there(file.file):  # A prefix names no file.
        root = Root(file.directory, file.name + INDEX_SUFFIX)
        return root if is_there(root.file) else None
    if file.name == _SAVED_MODEL:
        name = "variables/variables.index"
    elif file.name == _STATE and not _WEIGHTS.match(file.head):
        name = latest_prefix(file.file.read_bytes(0, 1 << 20), file.file.uri) + INDEX_SUFFIX
    elif _DATA.search(file.name):
        name = _DATA.sub(INDEX_SUFFIX, file.name)
    else:
        return None
    root = Root(file.directory, name)
    if not root.file.stat_if_any():
        raise DataLoss("the TensorFlow checkpoint's index is missing", root.file.uri)
    return root


TENSORFLOW = Format(
    recognizes=lambda root: root.ends_in(INDEX_SUFFIX),
    open=lambda root, verify: TensorFlowSource(root.directory, root.name, root.data or b"", verify),
    offers=_offers,
    leads_to=_leads_to,
    markers=(_SAVED_MODEL, _STATE),
    is_index=lambda name: name.lower().endswith(INDEX_SUFFIX),
)
