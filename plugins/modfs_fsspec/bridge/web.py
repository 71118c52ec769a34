"""`http://` and `https://`: each URL is a file, and none is a directory.

fsspec supplies the session. Its own calls report every failure as a missing file, and take a whole
body for the range that was asked for, so the requests are made here.
"""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from io import BytesIO
from typing import IO, Any
from urllib.parse import quote, unquote

from fsspec.asyn import sync

from modfs.abi import Capability, Entry, FileStat, FileSystem, RandomAccessFile
from modfs.errors import Changed, Error, NotADirectory, NotFound, OutOfRange, Unimplemented
from modfs_fsspec.bridge.backend import SHORTEST_SECRET, Backend, error_for_status
from modfs_fsspec.bridge.readers import DescriptorReader, RangeReader

_SENT_AS_WRITTEN = "%/?:@!$&'()*+,;=[]"


class WebBridge(FileSystem):
    """One host, read-only."""

    capabilities = Capability.CROSS_PROCESS | Capability.FORK_SAFE
    concurrency = 8

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        super().__init__(scheme, authority, options)
        self._backend = Backend(scheme, authority, options)
        self._fs = self._backend.fs
        self._fs.encoded = True  # Encoding a signed URL again would break its signature.

    def normalize(self, path: str) -> str:
        name, mark, query = path.partition("?")
        clean = super().normalize(name)
        slash = "/" if name.endswith("/") and clean != "/" else ""
        return clean + slash + mark + query

    def stat(self, path: str) -> FileStat:
        if stat := self._probe(path)[0]:
            return stat
        with tempfile.TemporaryFile() as spool:
            return self._download(path, spool)

    def list_dir(self, path: str) -> Iterable[Entry]:
        self._probe(path)
        raise NotADirectory("a web server has no directories to list", self.uri(path))

    def open_read(self, path: str) -> RandomAccessFile:
        stat, has_ranges = self._probe(path)
        if stat and has_ranges:
            return RangeReader(stat, lambda start, end: self._fetch(path, stat, start, end))
        with ExitStack() as stack:
            spool = stack.enter_context(tempfile.TemporaryFile())
            reader = DescriptorReader(self._download(path, spool), spool)
            stack.pop_all()
            return reader

    def _probe(self, path: str) -> tuple[FileStat | None, bool]:
        """Return the stat, if the server gives a size, and whether it serves ranges."""
        try:
            reply = self._get(path, None, "0-0")  # A signed URL may be good for GET alone.
        except OutOfRange:  # The file is empty.
            return None, False
        return self._describe(path, reply), reply.status == HTTPStatus.PARTIAL_CONTENT

    def _download(self, path: str, spool: IO[bytes]) -> FileStat:
        reply = self._get(path, spool)
        spool.flush()
        return self._stat(path, reply, spool.tell())

    def _fetch(self, path: str, stat: FileStat, start: int, end: int) -> bytes:
        body = BytesIO()
        with suppress(NotFound, OutOfRange):
            reply = self._get(path, body, f"{start}-{end - 1}")
            now = self._describe(path, reply)
            if now and (now.size, now.version) == (stat.size, stat.version):
                if reply.status != HTTPStatus.PARTIAL_CONTENT:
                    return body.getvalue()[start:end]
                if not reply.headers["Content-Range"].startswith(f"bytes {start}-"):
                    raise Unimplemented("the server answered with another range than was asked")
                return body.getvalue()
        raise Changed("the file was replaced or deleted after it was opened")

    def _describe(self, path: str, reply: Any) -> FileStat | None:
        if reply.status == HTTPStatus.PARTIAL_CONTENT:
            size = reply.headers.get("Content-Range", "").rpartition("/")[2]
        else:
            size = reply.headers.get("Content-Length", "")
        return self._stat(path, reply, int(size)) if size.isdigit() else None

    def _stat(self, path: str, reply: Any, size: int) -> FileStat:
        modified, mtime_ns = reply.headers.get("Last-Modified"), 0
        with suppress(ValueError):
            mtime_ns = int(parsedate_to_datetime(modified).timestamp()) * 10**9
        version = reply.headers.get("ETag", modified)
        identity = self._backend.origin + path
        if "?" in path or "@" in self._backend.origin:  # These tell files apart, but are secret.
            identity = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()
        return FileStat(size, mtime_ns, False, version, identity)

    def _get(self, path: str, body: IO[bytes] | None, span: str | None = None) -> Any:
        try:
            with self._backend.translating():
                return sync(self._fs.loop, self._request, path, body, span)
        except Error as error:
            # The client's exceptions quote URLs, of redirects too, so none may stay in the chain.
            failure = type(error)(self._without_secrets(error.message, path), self.uri(path))
            failure.errno = error.errno
        raise failure

    def _without_secrets(self, message: str, path: str) -> str:
        """Take out every query, and whatever a server or the client repeated of this URL's."""
        login = self._backend.origin.partition("://")[2].rpartition("@")[0]
        query = path.partition("?")[2]
        values = [pair.partition("=")[2] for pair in query.split("&")]
        for secret in query, *values, login.partition(":")[2]:
            for form in {secret, unquote(secret)} if len(secret) >= SHORTEST_SECRET else ():
                message = message.replace(form, "***")
        return re.sub(r"\?[^\s'\"]+", "", message)

    async def _request(self, path: str, body: IO[bytes] | None, span: str | None) -> Any:
        url = self._fs.encode_url(self._backend.origin + quote(path, _SENT_AS_WRITTEN))
        arguments = self._fs.kwargs | {"auto_decompress": False}
        headers = {**arguments.pop("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        session = await self._fs.set_session()
        async with session.get(url, headers=headers, **arguments) as reply:
            if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise error_for_status(reply.status, f"the server said {reply.reason!r}")
            if body is not None:
                async for chunk in reply.content.iter_any():
                    body.write(chunk)
            return reply
