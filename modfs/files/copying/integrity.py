"""The rules by which a checkpoint's files prove themselves, for both loading and copying."""

from __future__ import annotations

from typing import Any

from modfs.files.copying.order import SHARD_NAME

INDEX_FORMAT = 2
"""The newest. The formats differ only in the values and dtypes that they can hold."""
CHUNK_SIZE = 1 << 20
"""The bytes under one checksum. Part of the format; small enough to stay in a core's cache."""
DIGEST_SIZE = 8
MAX_HEADER_SIZE = 100_000_000  # The safetensors library's own limit.

# A sealed file is JSON that begins with one of these, and then the checksum of all the rest.
INDEX_OPENING = b'{"modfs":{"checksum":"'
RECORD_OPENING = b'{"checksum":"'
BLANK_SEAL = "0" * 2 * DIGEST_SIZE


def checksum(data: bytes | memoryview) -> str:
    import xxhash  # Most programs that import modfs never meet a checkpoint.

    return xxhash.xxh3_64_hexdigest(data)


def seal(opening: bytes, data: bytes) -> bytes:
    """Put a file's checksum in place of the `BLANK_SEAL` that follows its opening."""
    body = memoryview(data)[len(opening) + len(BLANK_SEAL) :]
    return b"".join([opening, checksum(body).encode(), body])


def is_sealed(opening: bytes, data: bytes) -> bool:
    start = len(opening) + len(BLANK_SEAL)
    return data[:start] == opening + checksum(memoryview(data)[start:]).encode()


def is_our_index(document: dict[str, Any]) -> bool:
    """One changed byte must not be able to make ours look foreign, and so go unverified."""
    weight_map = document.get("weight_map")
    names = weight_map.values() if isinstance(weight_map, dict) else ()
    return "modfs" in document or any(SHARD_NAME.fullmatch(str(name)) for name in names)
