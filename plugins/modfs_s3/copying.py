"""Copies that the server makes, each of one version of its source."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from modfs.abi import WriteMode, WriteOptions
from modfs.errors import Changed, InvalidArgument, NotFound, OutOfRange, Unimplemented
from modfs.object_store import Conditions, MultipartStore, content_type, publish
from modfs_s3 import failures, reading, writing
from modfs_s3.client import Client

# One request could copy 5 GiB, but slowly, and with no way to follow or cancel it.
LARGEST_WHOLE = 256 * 1024 * 1024
SMALLEST_IN_PARTS = 8 * 1024 * 1024
_PART_SIZE = 64 * 1024 * 1024
_KEPT = "CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType"


class Copy:
    """From the object that `original`, a reply to HEAD, describes, to `key` in `store`."""

    def __init__(
        self,
        source: Client,
        source_key: str,
        original: Any,
        store: MultipartStore,
        conditions: Conditions,
        client: Client,
        key: str,
    ) -> None:
        self._store, self._client, self._key, self._original = store, client, key, original
        self._conditions, self._uri = conditions, store.uri(f"/{key}")
        crc, etag = None if client.is_amazon else reading.crc_in(original), original["ETag"]
        self._note = crc and " ".join([crc, etag.strip('"')])
        self._head_source = partial(source.request, "head_object", Key=source_key)
        self._has_crc = bool("ChecksumCRC32C" in original and client.checks_crc32c is not False)
        extra = source.extra_args
        self._source = {
            "CopySource": {"Bucket": source.bucket, "Key": source_key},
            "CopySourceIfMatch": original["ETag"],
            **{f"CopySource{name}": extra[name] for name in extra if "SSECustomer" in name},
            **{name: extra[name] for name in extra if name == "RequestPayer"},
        }

    def run(self, options: WriteOptions, progress: Callable[[int], None]) -> bool:
        """Return False, with nothing done, if the file is too small to hold to a condition."""
        size = self._original["ContentLength"]
        is_plain = options.mode is WriteMode.REPLACE and options.if_version is None
        step = self._sources_part_size()
        if is_plain and size <= LARGEST_WHOLE and not step:
            self._whole(options, progress)
        elif step or size >= SMALLEST_IN_PARTS:
            step = step or max(_PART_SIZE, -(-size // writing.MOST_PARTS))
            self._in_parts(options, progress, step)
        else:
            return False
        return True

    def _sources_part_size(self) -> int | None:
        """Return the size of part with which the copy gets the ETag that seals its checksum."""
        _, _, count = self._original["ETag"].strip('"').partition("-")
        if not self._note or not count.isdecimal():
            return None
        ask = partial(self._head_source, PartNumber=1)
        with suppress(InvalidArgument, OutOfRange, Unimplemented), _expecting_source():
            step: int = self._store.retrier.call(ask, self._uri)["ContentLength"]
            if step and -(-self._original["ContentLength"] // step) == int(count):
                return step
        return None

    def _whole(self, options: WriteOptions, progress: Callable[[int], None]) -> None:
        """Copy with one request, which no condition can be trusted to hold."""

        def attempt(options: WriteOptions) -> None:
            arguments = self._source | self._headers(options) | {"MetadataDirective": "REPLACE"}
            if self._has_crc:
                arguments["ChecksumAlgorithm"] = "CRC32C"
            with _expecting_source():
                writing.commit(self._client, "copy_object", self._key, options, **arguments)

        publish(self._store, self._key, options, attempt)
        progress(self._original["ContentLength"])

    def _in_parts(self, options: WriteOptions, progress: Callable[[int], None], step: int) -> None:
        self._conditions.require_in_parts(self._key, options)
        client, size, lock = self._client, self._original["ContentLength"], threading.Lock()
        spans = [range(start, min(start + step, size)) for start in range(0, size, step)]

        def start(options: WriteOptions) -> writing.S3Upload:
            # MinIO refuses to copy a part into an upload that has a checksum.
            headers, with_crc = self._headers(options), client.is_amazon
            return writing.S3Upload(client, self._key, options, headers, with_crc)

        def copy_part(upload: writing.S3Upload, number: int) -> writing.Part:
            with _expecting_source():
                part = upload.copy_part(number, spans[number], self._source)
                # A server that ignores the condition on a part would mix two versions.
                if not client.is_amazon and self._head_source()["ETag"] != self._original["ETag"]:
                    raise Changed("the source was replaced while it was copied")
            with lock:
                progress(part.size)
            return part

        self._store.assemble(self._key, options, start, copy_part, len(spans))

    def _headers(self, options: WriteOptions) -> dict[str, Any]:
        original, new = self._original, writing.headers_for(self._key, options)
        headers = {name: original[name] for name in _KEPT if name in original}
        if new["ContentType"] not in (
            content_type(""),
            headers.get("ContentType", "").split(";")[0],
        ):
            headers["ContentType"] = new["ContentType"]
        metadata = {k.lower(): v for k, v in original["Metadata"].items() if v.isascii()}
        if self._note:
            metadata[reading.COPIED_CRC] = self._note
        return headers | {"Metadata": metadata | new["Metadata"]}


@contextmanager
def _expecting_source() -> Iterator[None]:
    """The source was there a moment ago, and the copy is not expected to be."""
    try:
        yield
    except NotFound as error:
        if failures.code_of(error) in ("NoSuchBucket", "NoSuchUpload"):
            raise
        raise Changed("the source was deleted while it was copied") from error.__cause__
