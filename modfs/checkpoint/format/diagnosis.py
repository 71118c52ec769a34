"""Files that people find where they expected weights, known by their first bytes."""

from __future__ import annotations

import re

PREFIX_SIZE = 512

_SIGNS = {
    rb"\Z": "empty, as after a download that never began",
    rb"(\xef\xbb\xbf)?version https://git-lfs": (
        "a Git LFS pointer, not the file that it points to; run `git lfs pull`"
    ),
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, as when a download saves an error or a login",
    rb"\0{16}": "blank, as when a download reserved the space and never finished",
}


def identify(data: bytes) -> str | None:
    """Complete "the file is ...", if the data begins as something that is known."""
    return next((what for sign, what in _SIGNS.items() if re.match(sign, data)), None)


def is_safetensors(data: bytes) -> bool:
    """Whether the data begins with a length under 4 GiB, and then a JSON object."""
    return bool(re.match(rb'.{4}\0{4}\s*\{\s*["}]', data, re.DOTALL))
