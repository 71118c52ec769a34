"""Paths that a store may be unable to hold. It refuses them, or keeps them apart."""

from __future__ import annotations

from contextlib import suppress

import pytest

import modfs
from modfs_conformance.checks.stores._content import files_below


def _deep(length: int) -> list[str]:
    """Paths of about this length, of ordinary names, that differ in one place each."""
    way = ("d" * 99 + "/") * (length // 200)
    return [f"{a}/{way}{b}/{way}{c}" for a, b, c in ("aaa", "aab", "aba", "baa")]


def _long(length: int, letter: str = "n") -> list[str]:
    half = letter * (length // 2)
    return [f"{half}{half}", f"{half}{half}a", f"{half}{half}b", f"{half}a{half}", f"{half}b{half}"]


_LONG = {
    **{f"path-{length}": _deep(length) for length in (400, 800, 1200, 2400, 3800, 5000)},
    **{f"name-{length}": _long(length) for length in (200, 256, 600, 1100, 5000)},
    "wide-name": _long(100, "字"),
    "40-levels": ["d/" * 40 + name for name in "ab"],
}
_ODD = {
    # Pairs with one CRC-32, one polynomial hash and one Adler-32.
    "same-hash": ["plumless", "buckeroo", "Aa", "BB", "bdb", "cbc"],
    "control": ["a", "a\n", "a\nb", "a\tb", "a\rb", "a\x01", "a\x7f", "\ufeffa", "\U0010ffffa"],
    "not-utf-8": ["a\udcfe", "a\udcff", "a\ufffd", "a?"],
    "numbers": ["1", "01", "1.0", "1e0", "-1", "null"],
    "side-files": ["a", *(f"a{end}" for end in (".part", ".lock", ".meta", ".bak", ".0", "~"))],
    "separators": ["a/b", "a_b", "a__b", "a:b", "a|b", "a%2Fb", "a-b", "a.b"],
}


_FAMILIES = _LONG | _ODD


@pytest.mark.parametrize(
    "family", [*(pytest.param(name, marks=pytest.mark.modfs_safety) for name in _LONG), *_ODD]
)
def test_path_is_its_own_or_refused(root: str, family: str) -> None:
    """However long or odd a path is, it is refused, or is its own file and listed as written."""
    top, files = f"{root}/top", {}
    modfs.write_bytes(f"{top}/ordinary", b"", parents=True)
    for number, path in enumerate(_FAMILIES[family]):
        with suppress(modfs.Error):
            assert not modfs.exists(f"{top}/{path}"), "the path was taken for an earlier one"
        with suppress(modfs.Error):
            modfs.write_bytes(f"{top}/{path}", b"%d" % number, parents=True)
            files[path] = b"%d" % number
    assert {path: modfs.read_bytes(f"{top}/{path}") for path in files} == files
    assert files_below(top) == {"ordinary": b"", **files}
    if files:
        modfs.remove(f"{top}/{(first := next(iter(files)))}")
        del files[first]
        assert {path: modfs.read_bytes(f"{top}/{path}") for path in files} == files
    modfs.rmtree(top)
    assert modfs.listdir(root) == []
