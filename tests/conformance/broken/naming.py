"""Defects in how names reach the store."""

import unicodedata
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

from tests.conformance.broken.sound import Flat


class DecodesPercent(Flat):
    def normalize(self, path):
        return super().normalize(unquote(path))


class CutsAtQuery(Flat):
    def normalize(self, path):
        return urlsplit(super().normalize(path)).path


class NormalisesUnicode(Flat):
    def normalize(self, path):
        return unicodedata.normalize("NFC", super().normalize(path))


class FoldsCase(Flat):
    def normalize(self, path):
        return super().normalize(path).lower()


class StripsSpaces(Flat):
    def normalize(self, path):
        return super().normalize(path).strip()


class BackslashSeparates(Flat):
    def normalize(self, path):
        return super().normalize(path.replace("\\", "/"))


class KeepsDots(Flat):
    def normalize(self, path):
        return path.rstrip("/") or "/"


class RemoveExpandsWildcards(Flat):
    def delete_file(self, path):
        super().delete_file(path)
        for entry in list(self.list_objects("", shallow=False)):
            if fnmatchcase(entry.name, path[1:]):
                self.delete(entry.name)


class PrefixIsLikePattern(Flat):
    """Lists with SQL's LIKE, in which `_` and `%` are wildcards."""

    def pages(self, prefix):
        pattern = prefix.translate(
            str.maketrans({"_": "?", "%": "*", "?": "[?]", "*": "[*]", "[": "[[]"})
        )
        for page in super().pages(""):
            yield [entry for entry in page if fnmatchcase(entry.name, f"{pattern}*")]
