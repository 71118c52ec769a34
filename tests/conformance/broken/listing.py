"""Defects in listing, making and deleting."""

import os
from contextlib import suppress
from itertools import islice

from modfs.abi import WriteMode
from modfs.errors import AlreadyExists, NotFound
from tests.conformance.broken.sound import Disk, Flat, ReadOnly


class DropsSecondPage(Flat):
    def pages(self, prefix):
        return islice(super().pages(prefix), 1)


class SkipsKeyBetweenPages(Flat):
    def pages(self, prefix):
        for number, page in enumerate(super().pages(prefix)):
            yield page[1:] if number else page


class StaleListings(Disk):
    def __init__(self, *args):
        super().__init__(*args)
        self.listings = {}

    def list_dir(self, path):
        return self.listings.setdefault(path, super().list_dir(path))


class HidesDotFiles(Disk):
    def list_dir(self, path):
        return [entry for entry in super().list_dir(path) if not entry.name.startswith(".")]


class ListsMissingAsEmpty(Disk):
    def list_dir(self, path):
        return super().list_dir(path) if os.path.exists(path) else []


class ListsDirectoriesAsFiles(ReadOnly):
    def list_dir(self, path):
        return [entry._replace(is_dir=False) for entry in super().list_dir(path)]


class WalkOmitsEmptyDirectories(Flat):
    def list_tree(self, path):
        entries = list(super().list_tree(path))
        for entry in entries:
            if not entry.is_dir or any(e.name.startswith(f"{entry.name}/") for e in entries):
                yield entry


class PrefixIsDirectory(Flat):
    """`step-1` seems to be a directory when `step-10` is there."""

    def has_objects(self, prefix):
        stem = prefix.removesuffix("/")
        return any(entry.name != stem for entry in self.list_objects(stem, shallow=True))


class DeletesByPrefix(Flat):
    def delete_tree(self, path):
        super().delete_tree(path)
        for entry in list(self.list_objects(path[1:], shallow=False)):
            self.delete(entry.name)


class RmtreeLeavesMarkers(Flat):
    def delete_tree(self, path):
        if not self.stat(path).is_dir:
            self.delete_file(path)
        for entry in list(self.list_objects(f"{path[1:]}/", shallow=False)):
            if not entry.name.endswith("/"):
                self.delete(entry.name)


class RmdirTakesContents(Disk):
    def delete_dir(self, path):
        self.list_dir(path)
        self.delete_tree(path)


class RemoveIgnoresMissing(Flat):
    def delete_file(self, path):
        with suppress(NotFound):
            super().delete_file(path)


class MkdirIgnoresExisting(Disk):
    def create_dir(self, path):
        with suppress(AlreadyExists):
            super().create_dir(path)


class MarksEveryDirectory(Flat):
    """Leaves a marker for each directory that it writes in, so that none ever vanishes."""

    def put(self, key, data, options):
        super().put(key, data, options)
        super().put(f"{key.rpartition('/')[0]}/", b"", options._replace(mode=WriteMode.REPLACE))
