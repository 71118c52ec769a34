"""The folders API of a bucket with a hierarchical namespace."""

from ..messages import Json, Request, Response, expect_string
from ..storage.listing import MAX_PAGE_SIZE, ListingQuery
from ..storage.store import Folder, Store
from .resources import page_resource, parse_page_token, timestamp


class FoldersApi:
    def __init__(self, store: Store) -> None:
        self._store = store

    def insert(self, request: Request, bucket: str) -> Json:
        name = _slashed(expect_string("The folder's name", request.json().get("name")))
        folder = self._store.create_folder(bucket, name, parents=request.flag("recursive"))
        return _resource(folder, request.origin)

    def get(self, request: Request, bucket: str, name: str) -> Json:
        return _resource(self._store.folder(bucket, _slashed(name)), request.origin)

    def delete(self, request: Request, bucket: str, name: str) -> Response:
        self._store.delete_folder(bucket, _slashed(name))
        return Response(204)

    def list(self, request: Request, bucket: str) -> Json:
        query = ListingQuery(
            prefix=request.query.get("prefix", ""),
            start=parse_page_token(request.query.get("pageToken", "")),
            page_size=min(request.integer("pageSize") or MAX_PAGE_SIZE, MAX_PAGE_SIZE),
        )
        page = self._store.list_folders(bucket, query)
        return page_resource("storage#folders", page, _resource, request.origin)


def _slashed(name: str) -> str:
    return name.removesuffix("/") + "/"


def _resource(folder: Folder, origin: str) -> Json:
    return {
        "kind": "storage#folder",
        "bucket": folder.bucket,
        "name": folder.name,
        "metageneration": "1",
        "createTime": timestamp(folder.created),
        "updateTime": timestamp(folder.created),
    }
