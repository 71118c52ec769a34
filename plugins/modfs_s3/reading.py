"""Asking what an object is, and for its bytes."""

from __future__ import annotations

import http.client
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from botocore.response import StreamingBody

from modfs.abi import Checksum, FileStat
from modfs.errors import InvalidArgument, NotFound, OutOfRange, PermissionDenied, Unimplemented
from modfs.object_store import Transient, crc32c
from modfs_s3 import failures
from modfs_s3.client import Client

COPIED_CRC = "modfs-crc32c"
"""In a copy's metadata, with its ETag. MinIO keeps no checksum of a copy."""
_SLICE = 1024 * 1024  # At most this much is fetched again after a connection breaks.


def crc_in(reply: Any) -> str | None:
    """Return the whole object's CRC32C: the server's, or else the one that a copy was given."""
    crc = reply.get("ChecksumCRC32C")
    if crc and "-" not in crc and reply.get("ChecksumType") != "COMPOSITE":
        return f"{crc32c.decode(crc):08x}"
    noted = (text for name, text in reply.get("Metadata", {}).items() if name.lower() == COPIED_CRC)
    match = re.fullmatch("([0-9a-f]{8}) (.+)", next(noted, ""))
    # Another tool may have rewritten the object, and kept its metadata.
    return match[1] if match and match[2] == reply["ETag"].strip('"') else None


def describe(client: Client, key: str, size: int, reply: Any) -> FileStat:
    """Return the stat in a reply, or in a row of a listing."""
    crc = crc_in(reply)
    checksum = Checksum("crc32c", crc) if crc else None
    # Whole seconds, which is all that a header has, so that listings agree with `stat`.
    mtime_ns = int(reply["LastModified"].timestamp()) * 10**9
    return FileStat(size, mtime_ns, False, reply["ETag"], client.identity(key), checksum)


def head(client: Client, key: str) -> Any:
    # An account may lack the KMS key that guards the checksum, and still see the rest.
    for arguments in {"ChecksumMode": "ENABLED"}, {}:
        try:
            return client.request("head_object", Key=key, **arguments)
        except (InvalidArgument, PermissionDenied) as error:
            if not failures.code_of(refusal := error).isdigit():
                raise
    # A refusal of HEAD has no body. That of a GET says why.
    with suppress(OutOfRange), get(client, key, 0, 1):
        pass
    raise refusal


@contextmanager
def get(
    client: Client, key: str, offset: int, length: int | None, **arguments: Any
) -> Iterator[tuple[FileStat, Callable[[memoryview], int]]]:
    """Open a range, or without `length` the whole object: only then does the checksum come."""
    if length:
        arguments["Range"] = f"bytes={offset}-{offset + length - 1}"
    else:
        arguments["ChecksumMode"] = "ENABLED"
    try:
        reply = client.request("get_object", Key=key, **arguments)
    except PermissionDenied as error:
        if failures.code_of(error) == "AccessDenied" and _is_unlisted(client, key):
            raise NotFound("no such file") from error
        raise
    with closing(reply["Body"]) as body:
        if reply.get("ETag") == '""':  # SeaweedFS answers so for a directory.
            raise NotFound("no such file")
        found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.get("ContentRange", ""))
        if "ETag" not in reply or (int(found[1]) if found else 0) != offset:
            raise Unimplemented("the server's reply lacks an ETag, or is of another range")
        size = int(found[2]) if found else reply.get("ContentLength")
        if size is None:  # The reply comes in chunks.
            size = client.request("head_object", Key=key, IfMatch=reply["ETag"])["ContentLength"]
        yield describe(client, key, size, reply), partial(_receive, body, length or size)


def _receive(body: Any, size: int, buffer: memoryview) -> int:
    read_into, done = _direct_reader(body) or body.readinto, 0
    try:
        with failures.translating():
            while done < len(buffer) and (count := read_into(buffer[done : done + _SLICE])):
                done += count
            if done == size and read_into == body.readinto:
                body.read(1)  # At the end, botocore checks the checksums that other tools leave.
    except Transient as error:
        if error.damaged or not done:
            raise
    return done


def _direct_reader(body: Any) -> Callable[[memoryview], int] | None:
    """Go round urllib3's copy of every byte, if it has the usual insides and nothing is checked."""
    raw: Any = getattr(body, "_raw_stream", None)
    reply = getattr(raw, "_fp", None)
    if type(body) is not StreamingBody or not isinstance(reply, http.client.HTTPResponse):
        return None

    def read_into(buffer: memoryview) -> int:
        try:
            count = reply.readinto(buffer)
        except (OSError, http.client.HTTPException) as error:
            raise Transient(f"the reply broke off: {error!r}") from error
        if reply.length == 0:
            raw.release_conn()
        return count

    return read_into


def _is_unlisted(client: Client, key: str) -> bool:
    """Amazon hides that a key is missing from an account that may list only some prefixes."""
    with suppress(InvalidArgument, PermissionDenied):
        page = client.request("list_objects_v2", Prefix=key, MaxKeys=1)
        keys = [item["Key"] for item in page.get("Contents", ())]
        return key not in keys and bool(keys or page.get("IsTruncated") is False)
    return False
