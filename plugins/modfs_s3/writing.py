"""The requests that publish an object, each with its condition and a checksum that is checked."""

from __future__ import annotations

import io
from contextlib import suppress
from typing import Any, NamedTuple

from modfs.abi import WriteMode, WriteOptions
from modfs.errors import (
    AlreadyExists,
    Changed,
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unimplemented,
)
from modfs.object_store import Conditions, FileRange, Upload, content_type, crc32c
from modfs_s3 import failures
from modfs_s3.client import Client, md5_of

MOST_PARTS = 10_000
WRITE_ID = "modfs-write-id"
_WHOLE_CRC32C = {"ChecksumAlgorithm": "CRC32C", "ChecksumType": "FULL_OBJECT"}


def headers_for(key: str, options: WriteOptions) -> dict[str, Any]:
    """Return what a new object is stored with."""
    metadata = {WRITE_ID: options.write_id} if options.write_id else {}
    return {"ContentType": content_type(key), "Metadata": metadata}


def etag_of(version: object) -> str:
    if not (isinstance(version, str) and version.isprintable() and version.strip("* ")):
        raise Changed(f"{version!r} is not an ETag, so the file does not have that version")
    return version


def commit(client: Client, operation: str, key: str, options: WriteOptions, **rest: Any) -> Any:
    """Make the request that publishes an object, on the terms in `options`."""
    try:
        if options.mode is WriteMode.CREATE:
            rest["IfNoneMatch"] = "*"
        elif options.if_version is not None:
            rest["IfMatch"] = etag_of(options.if_version)
            if not (client.is_amazon or Conditions.is_probe(key)):
                client.request("head_object", Key=key)  # For MinIO, a missing object matches.
        return client.request(operation, Key=key, **rest)
    except Changed as error:
        if options.mode is WriteMode.CREATE:
            raise AlreadyExists("a file has that name") from error.__cause__
        which = "source" if "CopySource" in rest else "file"
        raise Changed(f"the {which} was changed after its version was read") from error.__cause__
    except NotFound as error:
        if "IfMatch" in rest and failures.code_of(error) in ("404", "NoSuchKey"):
            raise Changed("the file was deleted after its version was read") from error.__cause__
        raise


def put(client: Client, key: str, data: memoryview, options: WriteOptions) -> None:
    """Send a CRC32C, and the much slower MD5 until the server has shown that it checks that."""

    def send(with_crc: bool) -> bool:
        arguments = headers_for(key, options)
        arguments |= _crc_argument(crc32c.extend(0, data) if with_crc else None)
        if not known:
            arguments["ContentMD5"] = md5_of(data)
        with _Body(data) as body:
            reply = commit(client, "put_object", key, options, Body=body, **arguments)
        return with_crc and "ChecksumCRC32C" in reply

    if (known := client.checks_crc32c) is not None:
        send(with_crc=known)
        return
    try:
        client.checks_crc32c = send(with_crc=True)
    except (InvalidArgument, Unimplemented) as error:
        if not _is_about_checksums(error):
            raise
        client.checks_crc32c = send(with_crc=False)


class Part(NamedTuple):
    etag: str
    size: int
    crc: int | None


class S3Upload(Upload):
    """A multipart upload. Making one is an attempt at starting it."""

    def __init__(
        self, client: Client, key: str, options: WriteOptions, headers: Any, with_crc: bool
    ) -> None:
        self._client, self._key, self._options = client, key, options
        self._has_crc = with_crc and self._start_with_crc(headers)
        if not self._has_crc:
            self._start(headers)
            client.joins_crc32c &= not with_crc

    def put_part(self, number: int, data: memoryview | FileRange) -> Part:
        if number >= MOST_PARTS:
            raise ResourceExhausted("10,000 parts are not enough: raise the option part_size")
        crc = data.crc32c() if isinstance(data, FileRange) else crc32c.extend(0, data)
        md5 = {} if self._has_crc else {"ContentMD5": md5_of(data)}
        checksum = md5 or _crc_argument(crc)
        with _Body(data) as body:
            reply = self._request("upload_part", PartNumber=number + 1, Body=body, **checksum)
        return Part(reply["ETag"], len(data), None if md5 else crc)

    def copy_part(self, number: int, span: range, source: Any) -> Part:
        source = source | {"CopySourceRange": f"bytes={span.start}-{span.stop - 1}"}
        reply = self._request("upload_part_copy", PartNumber=number + 1, **source)
        result = reply["CopyPartResult"]
        crc = result.get("ChecksumCRC32C") if self._has_crc else None
        return Part(result["ETag"], len(span), crc32c.decode(crc) if crc else None)

    def finish(self, parts: list[Part]) -> None:
        rows = [
            {"PartNumber": number, "ETag": part.etag, **_crc_argument(part.crc)}
            for number, part in enumerate(parts, 1)
        ]
        arguments = {"UploadId": self._id, "MultipartUpload": {"Parts": rows}}
        if all(part.crc is not None for part in parts):
            crc = 0
            for part in parts:
                crc = crc32c.combine(crc, part.crc or 0, part.size)
            arguments |= _crc_argument(crc) | {"ChecksumType": "FULL_OBJECT"}
        commit(self._client, "complete_multipart_upload", self._key, self._options, **arguments)

    def abort(self) -> None:
        self._request("abort_multipart_upload")

    def _request(self, operation: str, **arguments: Any) -> Any:
        return self._client.request(operation, Key=self._key, UploadId=self._id, **arguments)

    def _start(self, headers: Any) -> Any:
        reply = self._client.request("create_multipart_upload", Key=self._key, **headers)
        self._id = reply["UploadId"]
        return reply

    def _start_with_crc(self, headers: Any) -> bool:
        """Ask for a CRC32C of the whole object, which R2 refuses and some servers ignore."""
        if not self._client.joins_crc32c:
            return False
        try:
            reply = self._start(headers | _WHOLE_CRC32C)
        except (InvalidArgument, Unimplemented) as error:
            if self._client.is_amazon or not _is_about_checksums(error):
                raise
        else:
            if self._client.is_amazon or _WHOLE_CRC32C.items() <= reply.items():
                return True
            with suppress(Error):
                self.abort()
        return False


class _Body(io.RawIOBase):
    """A part as the file that botocore wants, read without a copy. Closing it lets go of it."""

    def __init__(self, data: memoryview | FileRange) -> None:
        self._data, self._position = data, 0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int = -1) -> Any:
        piece = self._data[self._position : self._position + size if size >= 0 else None]
        self._position += len(piece)
        return piece

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def close(self) -> None:
        self._data = memoryview(b"")


def _crc_argument(crc: int | None) -> dict[str, str]:
    return {} if crc is None else {"ChecksumCRC32C": crc32c.encode(crc)}


def _is_about_checksums(error: Error) -> bool:
    return isinstance(error, Unimplemented) or any(
        word in error.message.lower() for word in ("checksum", "crc32")
    )
