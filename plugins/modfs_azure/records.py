"""What modfs keeps in a blob's metadata, and how it spells versions and conditions."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Hashable
from typing import Any

from azure.core import MatchConditions
from azure.storage.blob import BlobProperties, ContentSettings

from modfs.abi import Checksum, WriteMode, WriteOptions
from modfs.errors import AlreadyExists, Changed, Error
from modfs.object_store import content_type
from modfs_azure.folders import FOLDER_FLAGS

WRITE_ID = "modfs_write_id"
_CRC32C = "modfs_crc32c"


def description(key: str, size: int, crc: int, md5: bytes | None = None) -> dict[str, Any]:
    """Return the SDK's arguments that describe a new blob."""
    metadata = {_CRC32C: f"{crc:08x} {_seal(size, md5)}"}
    return {
        "metadata": {FOLDER_FLAGS[0]: "true"} if key.endswith("/") else metadata,
        "content_settings": ContentSettings(content_type(key), content_md5=md5 and bytearray(md5)),  # type: ignore[arg-type]
    }


def terms(options: WriteOptions, described: dict[str, Any]) -> dict[str, Any]:
    """Return the SDK's arguments that publish a blob so described, as `options` ask."""
    arguments = {**described, "metadata": {**described["metadata"], WRITE_ID: options.write_id}}
    if options.mode is WriteMode.CREATE:
        return {**arguments, "match_condition": MatchConditions.IfMissing}
    return arguments if options.if_version is None else arguments | matching(options.if_version)


def refusals(options: WriteOptions) -> dict[str, type[Error]]:
    """Return what the codes mean that depend on a write's condition."""
    if options.mode is WriteMode.CREATE:
        return {"ConditionNotMet": AlreadyExists}
    return {} if options.if_version is None else {"BlobNotFound": Changed}


def matching(version: Hashable) -> dict[str, Any]:
    """Return the SDK's arguments that hold a request to one version."""
    if not (isinstance(version, str) and re.fullmatch(r"[\w.:+=/-]+", version, re.ASCII)):
        raise Changed(f"{version!r} is not an ETag, so the file does not have that version")
    return {"etag": f'"{version}"', "match_condition": MatchConditions.IfNotModified}


def checksum_of(blob: BlobProperties) -> Checksum | None:
    md5 = blob.content_settings.content_md5
    crc, _, seal = (blob.metadata or {}).get(_CRC32C, "").partition(" ")
    if seal == _seal(blob.size, md5) and re.fullmatch("[0-9a-f]{8}", crc):
        return Checksum("crc32c", crc)
    return Checksum("md5", md5.hex()) if md5 else None


def md5_of(data: memoryview) -> tuple[bytes, dict[str, str]]:
    """Return the digest, and the header with which the server checks a request's body."""
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return digest, {"Content-MD5": base64.b64encode(digest).decode()}


def _seal(size: int, md5: bytes | bytearray | None) -> str:
    # Some tools change a blob and keep its metadata. Our checksum must not then cry damage.
    return f"{size}-{md5.hex()}" if md5 else str(size)
