"""How large a checkpoint may be. Saving and loading agree, so whatever saves also loads."""

from __future__ import annotations

from modfs.errors import DataLoss
from modfs.files.copying import integrity

MAX_INDEX_SIZE = 1 << 30
MAX_HEADER_SIZE = integrity.MAX_HEADER_SIZE
MAX_DEPTH = 100
MAX_TENSORS = 2_000_000
# A pickle can hold one list in many places, and expand one element to any shape. These bound how
# far a torch.save file may unfold beyond its own size.
MAX_REPEATED_VALUES = 1_000_000
MAX_EXPANDED_SIZE = 1 << 30
# The index holds a key once, however many tied places lie below it. `inspect` spells their names
# at once if they take no more characters than this, in all and for each.
MAX_SPELT_TIES = 1 << 24
MAX_SPELT_TIE = 256
MAX_CONFIG_SIZE = 64 << 20
"""Of a model's config.json, which may name every one of its labels."""


def check_tensor_count(count: int, uri: str | None = None) -> None:
    """Refuse a file that lists too many tensors, before any work is done for each."""
    if count > MAX_TENSORS:
        raise DataLoss(f"it lists {count} tensors, over the limit of {MAX_TENSORS}", uri)
