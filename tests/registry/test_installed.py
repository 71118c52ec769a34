import os
import zipfile

import pytest

FILES = {
    "Acme_Store-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme.store\nVersion: 1.0\n",
    "Acme_Store-1.0.dist-info/entry_points.txt": (
        "[other]\nx = y:z\n\n[modfs.commands]\r\n# no = no\r\n a=os.path : join [extra]\r\n"
    ),
}
PROGRAM = """
import importlib.metadata, os
from modfs.registry.installed import entry_points
ours = entry_points("modfs.commands")
theirs = importlib.metadata.entry_points(group="modfs.commands")
assert {name: rivals[0].value for name, rivals in ours.items()} == {e.name: e.value for e in theirs}
print(ours["a"][0].load() is os.path.join)
"""


@pytest.mark.parametrize("zipped", [False, True])
def test_entry_points_are_those_that_importlib_finds(tmp_path, run_python, zipped):
    with zipfile.ZipFile(tmp_path / "site.zip", "w") as archive:
        for name, text in FILES.items():
            archive.writestr(name, text)
        archive.extractall(tmp_path / "site")
    place = tmp_path / ("site.zip" if zipped else "site")
    assert run_python(PROGRAM, env={**os.environ, "PYTHONPATH": str(place)}) == "True\n"
