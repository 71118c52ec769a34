"""Discarding the uploads that killed writers left, which no listing shows and which are billed.

The bridge to s3fs shares this, so it imports no client.
"""

from __future__ import annotations

import logging
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote_plus

from modfs.abi import Entry, FileStat
from modfs.errors import NotFound, PermissionDenied, Unimplemented

__all__ = ["sweep"]

_log = logging.getLogger("modfs.s3")


def sweep(
    request: Callable[..., Any], prefix: str, min_age: float, dry_run: bool, is_amazon: bool
) -> Iterator[Entry]:
    """As `FileSystem.sweep`. An account that may not sweep finds nothing.

    Args:
        request: Is given the name and the arguments of one of botocore's operations on the bucket,
            and returns the reply. It makes its own retries.
        prefix: The directory's key with its final slash, or empty for the root.
        min_age: As for `FileSystem.sweep`.
        dry_run: As for `FileSystem.sweep`.
        is_amazon: Whether the server is Amazon's, which is known to list uploads by prefix.
    """
    try:
        uploads = list(_uploads(request, Prefix=prefix, Delimiter="/"))
        if prefix and not uploads and not is_amazon:  # MinIO takes a prefix for a whole key.
            uploads = list(_uploads(request))
        for key, upload in uploads:
            name = key.removeprefix(prefix)
            is_here = key.startswith(prefix) and "/" not in name
            if is_here and (stat := _discard(request, key, upload, min_age, dry_run)):
                # Not the file's own name, by which a caller would delete the file.
                mark = zlib.crc32(upload["UploadId"].encode())
                yield Entry(f".modfs-upload-{mark:08x}-{name}", is_dir=False, stat=stat)
    except (PermissionDenied, Unimplemented) as error:
        _log.info("unfinished uploads are left to the bucket's lifecycle rules: %s", error)


def _discard(
    request: Callable[..., Any], key: str, upload: Any, min_age: float, dry_run: bool
) -> FileStat | None:
    which = {"Key": key, "UploadId": upload["UploadId"]}
    try:
        page = request("list_parts", **which)
        parts = page.get("Parts", [])
        while page.get("IsTruncated"):
            page = request("list_parts", PartNumberMarker=page["NextPartNumberMarker"], **which)
            parts += page.get("Parts", [])
        # SeaweedFS does not say when an upload began.
        dates = [upload.get("Initiated"), *(part["LastModified"] for part in parts)]
        touched = max((date.timestamp() for date in dates if date), default=time.time())
        if max(time.time() - touched, 0) < min_age:
            return None
        if not dry_run:
            request("abort_multipart_upload", **which)
    except NotFound:  # It ended meanwhile.
        return None
    return FileStat(sum(part["Size"] for part in parts), int(touched) * 10**9, is_dir=False)


def _uploads(request: Callable[..., Any], **arguments: Any) -> Iterator[tuple[str, Any]]:
    arguments["EncodingType"] = "url"  # XML cannot hold every key.
    while True:
        page = request("list_multipart_uploads", **arguments)
        decode: Callable[[str], str] = unquote_plus if page.get("EncodingType") == "url" else str
        yield from ((decode(upload["Key"]), upload) for upload in page.get("Uploads", ()))
        if not page.get("IsTruncated"):
            return
        arguments["KeyMarker"] = decode(page.get("NextKeyMarker", ""))
        arguments["UploadIdMarker"] = page["NextUploadIdMarker"]
