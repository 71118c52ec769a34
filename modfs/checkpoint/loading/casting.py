"""Changing an array's dtype: a float may be rounded, and no other value may change."""

from __future__ import annotations

import numpy as np

from modfs.dtypes import DTYPES, Array
from modfs.errors import InvalidArgument

_BLOCK = 1 << 18


def check_cast(cast: object, uri: str) -> None:
    if not isinstance(cast, bool | np.bool_):
        raise InvalidArgument("cast is True or False; the target gives the dtypes", uri)


def can_cast(saved: str, wanted: str) -> bool:
    """A dtype that packs several values into one element has none of its own to convert."""
    return all(
        name in DTYPES and not name.startswith("float4") and DTYPES[name].names is None
        for name in (saved, wanted)
    )


def cast(values: Array, dtype: str, name: str) -> Array:
    """Return the values in another dtype, or refuse the first that it cannot hold."""
    result = np.empty(values.shape, DTYPES[dtype])
    source, out = values.reshape(-1), result.reshape(-1)
    for start in range(0, len(source), _BLOCK):
        old, new = _widened(source[start : start + _BLOCK]), out[start : start + _BLOCK]
        drops_imaginary = old.dtype.kind == "c" and new.dtype.kind != "c"
        real = old.real if drops_imaginary else old
        with np.errstate(all="ignore"):
            new[...] = real
            fits = _is_kept(real, _widened(new), dtype)
        if drops_imaginary:
            fits &= old.imag == 0
        if not fits.all():
            raise InvalidArgument(f"{name!r} holds {old[fits.argmin()]}, which {dtype} cannot hold")
    return result


def _widened(values: Array) -> Array:
    """NumPy can compare only its own dtypes, and float32 holds every value of the others."""
    is_numpys = values.dtype.type.__module__ == np.__name__
    return values if is_numpys else np.asarray(values, np.float32)


def _is_kept(old: Array, new: Array, dtype: str) -> Array:
    if "float" in dtype or "complex" in dtype:
        kept = (np.isfinite(old) == np.isfinite(new)) & (np.isnan(old) == np.isnan(new))
    else:
        kept = old == new
        if old.dtype.kind == "f" and new.dtype.kind in "iu":  # Some processors saturate.
            kept &= old.astype(np.float64) < float(np.iinfo(new.dtype).max + 1)
    return np.asarray(kept)
