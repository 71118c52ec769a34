"""s3fs as an object store.

s3fs supplies the session and the credentials. Its path-taking calls cut names at `?versionId=` and
hide directory markers, so requests go through `call_s3`, which takes keys.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from fsspec.asyn import sync

from modfs.abi import Capability, Entry, FileStat, WriteMode, WriteOptions
from modfs.errors import (
    Changed,
    Error,
    InvalidArgument,
    NotFound,
    OutOfRange,
    Unimplemented,
)
from modfs.object_store import MultipartStore, Transient, Upload
from modfs_fsspec.bridge.backend import Backend, class_for, reply_of
from modfs_fsspec.bridge.creating import WRITE_ID, creating
from modfs_s3 import sweeping

_KEYS_IN_A_REQUEST = 1000


def is_amazon(endpoint: str) -> bool:
    """Whether an endpoint is S3 itself, rather than another service on Amazon's domain."""
    host = urlsplit(endpoint).hostname or ""
    return host.startswith(("s3.", "s3-")) and host.endswith(
        (".amazonaws.com", ".amazonaws.com.cn")
    )


class S3Bridge(MultipartStore):
    """One bucket."""

    capabilities = (
        Capability.WRITE
        | Capability.ATOMIC_REPLACE
        | Capability.PINNED_READ
        | Capability.IMPLICIT_DIRECTORIES
        | Capability.CROSS_PROCESS
        | Capability.FORK_SAFE
    )
    retried_errors = (Transient,)

    def __init__(self, scheme: str, authority: str, options: Any) -> None:
        super().__init__(scheme, authority, options)
        if not authority:
            raise InvalidArgument(f"name a bucket, as in {scheme}://bucket/")
        if not class_for(scheme).async_impl:  # pip settles on 0.4 beside a boto3 that is too new.
            raise Unimplemented("this s3fs is too old: pip install 's3fs>=2025'")
        self._backend = Backend(scheme, authority, options)
        self._fs = self._backend.fs
        # A retry by s3fs or botocore would hide that the first attempt may have landed.
        self._fs.retries = 1
        self._fs.config_kwargs = {
            "connect_timeout": options.timeout,
            "read_timeout": options.timeout,
            "max_pool_connections": options.concurrency * 8,
            **self._fs.config_kwargs,
            "retries": {"total_max_attempts": 1},
        }
        with self._backend.translating(otherwise=InvalidArgument):
            # The client knows, whether an option, a variable or a profile chose the endpoint.
            endpoint = self._fs.connect().meta.endpoint_url
        self._service = "amazon" if is_amazon(endpoint) else endpoint.rstrip("/")
        self._server = "AmazonS3" if is_amazon(endpoint) else None
        trusted = options.exclusive_create
        if trusted or (trusted is None and is_amazon(endpoint)):
            self.capabilities |= Capability.EXCLUSIVE_CREATE

    def confirm_capabilities(self, wanted: Capability, path: str) -> Capability:
        found, hiding = wanted & self.capabilities, wanted & Capability.FILES_HIDE_DIRECTORIES
        return found | hiding if hiding and self._is_minio(path) else found

    def request(self, operation: str, **arguments: Any) -> Any:
        """Make one attempt at an operation on the bucket."""
        key = arguments.get("Key")
        with self._backend.attempting(key and self.uri(f"/{key}")):
            try:
                reply = self._fs.call_s3(operation, Bucket=self.authority, **arguments)
            except Exception as error:
                self._note_server(reply_of(error))
                raise
        self._note_server(reply)
        return reply

    # The object store.

    def head(self, key: str) -> FileStat:
        reply = self.request("head_object", Key=key)
        return self._describe(key, reply["ContentLength"], reply)

    def write_id_of(self, key: str) -> str | None:
        found: str | None = self.request("head_object", Key=key).get("Metadata", {}).get(WRITE_ID)
        return found

    def list_objects(self, prefix: str, shallow: bool) -> Iterator[Entry]:
        arguments = {"Delimiter": "/"} if shallow else {}
        for page in self._pages(Prefix=prefix, **arguments):
            for item in page.get("Contents", ()):
                key = item["Key"]
                yield Entry(key, is_dir=False, stat=self._describe(key, item["Size"], item))
            for item in page.get("CommonPrefixes", ()):
                yield Entry(item["Prefix"], is_dir=True)

    def has_objects(self, prefix: str) -> bool:
        page = self.request("list_objects_v2", Prefix=prefix, MaxKeys=1)
        if not page.get("Contents") and page.get("IsTruncated"):
            return super().has_objects(prefix)
        return bool(page.get("Contents"))

    def read_range(self, key: str, stat: FileStat, offset: int, buffer: memoryview) -> int:
        with (
            suppress(NotFound, OutOfRange, Changed),
            self._get(key, offset, len(buffer), IfMatch=stat.version) as (now, receive),
        ):
            if now.version == stat.version:  # Some stores ignore the condition.
                return receive(buffer)
        raise Changed("the file was replaced or deleted after it was opened")

    @contextmanager
    def open_latest(
        self, key: str, offset: int, length: int
    ) -> Iterator[tuple[FileStat, Callable[[memoryview], int]] | None]:
        with ExitStack() as stack:
            opened = None
            with suppress(OutOfRange):
                opened = stack.enter_context(self._get(key, offset, length))
            # An empty reply may stand for a directory, on a server that has real ones.
            yield opened if opened and opened[0].size else None

    def put(self, key: str, data: memoryview, options: WriteOptions) -> None:
        self.publish("put_object", options, Key=key, Body=bytes(data), **self._metadata(options))

    def start_upload(self, key: str, options: WriteOptions) -> Upload:
        reply = self.request("create_multipart_upload", Key=key, **self._metadata(options))
        return _Upload(self, options, {"Key": key, "UploadId": reply["UploadId"]})

    def part_size(self, number: int, size_hint: int | None) -> int:
        """R2 wants parts of one size, which s3fs has an option for."""
        is_fixed = getattr(self._fs, "fixed_upload_size", False)
        return 2 * super().part_size(0 if is_fixed else number, size_hint)

    def publish(self, operation: str, options: WriteOptions, **arguments: Any) -> None:
        """Make one attempt at the request that ends a write."""
        condition = {"IfNoneMatch": "*"} if options.mode is WriteMode.CREATE else {}
        with creating(self, arguments["Key"], options):
            self.request(operation, **arguments, **condition)

    def delete(self, key: str) -> None:
        self.request("delete_object", Key=key)

    def delete_many(self, keys: list[str]) -> list[str]:
        left = []
        for start in range(0, len(keys), _KEYS_IN_A_REQUEST):
            batch = keys[start : start + _KEYS_IN_A_REQUEST]
            # XML would refuse a control character, or turn it into another.
            left += [key for key in batch if not key.isprintable()]
            if objects := [{"Key": key} for key in batch if key.isprintable()]:
                try:
                    reply = self.request("delete_objects", Delete={"Objects": objects})
                except Error:
                    return left + [item["Key"] for item in objects] + keys[start + len(batch) :]
                left += [failure["Key"] for failure in reply.get("Errors", ())]
        return left

    def directory_identity(self, prefix: str) -> Hashable:
        return "s3", self._service, self.authority, prefix

    def sweep(self, path: str, min_age: float, dry_run: bool) -> list[Entry]:
        prefix, is_amazon = f"{path}/".lstrip("/"), self._service == "amazon"
        return list(sweeping.sweep(self._retried, prefix, min_age, dry_run, is_amazon))

    # Requests and replies.

    def _retried(self, operation: str, **arguments: Any) -> Any:
        uri = self.uri(f"/{arguments.get('Key') or arguments.get('Prefix', '')}")
        return self.retrier.call(functools.partial(self.request, operation, **arguments), uri)

    def _pages(self, **arguments: Any) -> Iterator[Any]:
        while True:
            yield (page := self._retried("list_objects_v2", **arguments))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    @contextmanager
    def _get(
        self, key: str, offset: int, length: int, **condition: Any
    ) -> Iterator[tuple[FileStat, Callable[[memoryview], int]]]:
        span = f"bytes={offset}-{offset + length - 1}"
        reply = self.request("get_object", Key=key, Range=span, **condition)
        size = reply.get("ContentRange", "").rpartition("/")[2]
        body, skipped = reply["Body"], 0 if size else offset  # A server may ignore the range.

        def receive(buffer: memoryview) -> int:
            with self._backend.attempting(self.uri(f"/{key}")):
                count: int = sync(self._fs.loop, _read_into, body, skipped, buffer)
            return count

        try:
            yield self._describe(key, int(size or reply["ContentLength"]), reply), receive
        finally:
            self._fs.loop.call_soon_threadsafe(body.close)

    def _metadata(self, options: WriteOptions) -> dict[str, Any]:
        theirs = self._fs.s3_additional_kwargs.get("Metadata", {})
        return {"Metadata": {**theirs, WRITE_ID: options.write_id}} if options.write_id else {}

    def _describe(self, key: str, size: int, reply: Any) -> FileStat:
        # Whole seconds, which is all that a header has, so that listings agree with `stat`.
        mtime_ns = int(reply["LastModified"].timestamp()) * 10**9
        return FileStat(size, mtime_ns, False, reply["ETag"], self.directory_identity(key))

    def _note_server(self, reply: Any) -> None:
        if reply and reply["ResponseMetadata"]["HTTPStatusCode"] < 429:  # Or it may be a gateway.
            self._server = reply["ResponseMetadata"]["HTTPHeaders"].get("server", "")

    def _is_minio(self, path: str) -> bool:
        if self._server is None:
            with suppress(Error):  # A refusal names the server too.
                self._retried("list_objects_v2", Prefix=f"{path}/".lstrip("/"), MaxKeys=1)
        return self._server == "MinIO"


async def _read_into(body: Any, skipped: int, buffer: memoryview) -> int:
    while skipped and (chunk := await body.read(min(skipped, 1 << 20))):
        skipped -= len(chunk)
    done = 0
    while done < len(buffer) and (chunk := await body.read(len(buffer) - done)):
        buffer[done : done + len(chunk)] = chunk
        done += len(chunk)
    return done


class _Upload(Upload):
    def __init__(self, store: S3Bridge, options: WriteOptions, which: dict[str, str]) -> None:
        self._store = store
        self._options = options
        self._which = which

    def put_part(self, number: int, data: memoryview) -> Any:
        part = {"PartNumber": number + 1}
        reply = self._store.request("upload_part", Body=bytes(data), **part, **self._which)
        return part | {"ETag": reply["ETag"]}

    def finish(self, parts: list[Any]) -> None:
        arguments = {"MultipartUpload": {"Parts": parts}, **self._which}
        self._store.publish("complete_multipart_upload", self._options, **arguments)

    def abort(self) -> None:
        self._store.request("abort_multipart_upload", **self._which)
