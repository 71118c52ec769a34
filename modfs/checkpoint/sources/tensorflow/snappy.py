"""Snappy's raw format, in which TensorFlow may keep the blocks of an index.

Malformed input raises `ValueError`.
"""

from __future__ import annotations

_LITERAL, _NEAR_COPY = 0, 1
_SHORT_LITERAL = 60


def decompress(data: bytes, size: int) -> bytes:
    """Return the `size` bytes that `data` stands for. It begins after the number that says so."""
    out, at = bytearray(), 0

    def take(count: int) -> bytes:
        nonlocal at
        at += count
        if at > len(data):
            raise ValueError("a compressed block is cut short")
        return data[at - count : at]

    while at < len(data) and len(out) <= size:
        high, kind = divmod(take(1)[0], 4)
        if kind == _LITERAL:
            if high >= _SHORT_LITERAL:
                high = int.from_bytes(take(high - _SHORT_LITERAL + 1), "little")
            out += take(high + 1)
            continue
        if kind == _NEAR_COPY:
            length, distance = high % 8 + 4, high // 8 * 256 + take(1)[0]
        else:
            length, distance = high + 1, int.from_bytes(take(2 * (kind - 1)), "little")
        if not 0 < distance <= len(out):
            raise ValueError("a compressed block refers to bytes before its start")
        start = len(out) - distance
        # A copy that reaches past the end repeats what it has written itself.
        out += (out[start : start + length] * -(-length // distance))[:length]
    if len(out) != size:
        raise ValueError(f"a compressed block does not hold the {size} bytes that it claims")
    return bytes(out)
