"""Keeping a URL's secrets out of whatever is shown: its password, and on the web its query."""

from __future__ import annotations

import re

# One slash is enough, since that is what pathlib leaves of a URL.
_WEB = r"https?:/+"
_WEB_USER = re.compile(rf"({_WEB})[^/?\s]{{1,8192}}@", re.IGNORECASE)
# A password may hold a slash by mistake. Then what follows the colon is no port.
_PASSWORD = re.compile(r"(://[^/?:\[\s]{0,256}:)(?:[^/?]{0,8192}|(?!\d*[/?])\S{1,8192}?)@")
_QUERY_IN_URI = re.compile(rf"({_WEB}[^/?][^?]{{0,8192}}+)\?.*", re.IGNORECASE | re.DOTALL)
_QUERY_IN_TEXT = re.compile(rf"({_WEB}[^/?\s][^?\s]{{0,8192}}+)\?\S*", re.IGNORECASE)


def redact_uri(uri: str) -> str:
    """Return a URI as it may be shown."""
    return _redact(uri, _QUERY_IN_URI) if ":/" in uri else uri


def redact_text(text: str) -> str:
    """Return a message with each URL in it as it may be shown."""
    return _redact(text, _QUERY_IN_TEXT) if ":/" in text else text


def _redact(text: str, query: re.Pattern[str]) -> str:
    if "@" in text:
        text = _WEB_USER.sub(r"\1***@", _PASSWORD.sub(r"\1***@", text))
    return query.sub(r"\1", text) if "?" in text else text
