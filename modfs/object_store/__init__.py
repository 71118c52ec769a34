"""The kit for flat stores. A store makes single requests, and the kit does all that is around them.

`ObjectStore` turns five calls on keys into a filesystem, with directories, parallel reads,
read-ahead and retries. `MultipartStore` takes four calls more, and streams its writes.
"""

from modfs.object_store import crc32c
from modfs.object_store.conditions import ConditionOptions, Conditions
from modfs.object_store.directories import ObjectStore
from modfs.object_store.media import content_type
from modfs.object_store.multipart import MultipartStore
from modfs.object_store.options import StoreOptions
from modfs.object_store.publishing import publish
from modfs.object_store.ranges import FileRange
from modfs.object_store.retries import Backoff, Retrier, Transient
from modfs.object_store.uploading import Upload

__all__ = [
    "Backoff",
    "ConditionOptions",
    "Conditions",
    "FileRange",
    "MultipartStore",
    "ObjectStore",
    "Retrier",
    "StoreOptions",
    "Transient",
    "Upload",
    "content_type",
    "crc32c",
    "publish",
]
