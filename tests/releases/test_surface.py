"""A program written against any release keeps working."""

import json
import subprocess
import sys

import pytest

from tests.releases.compatibility import breaks
from tests.releases.surface import CHECKOUT


@pytest.fixture(scope="module")
def today():
    # In a fresh process, since other tests load plugins and patch classes.
    command = [sys.executable, "-m", "tests.releases.surface"]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, timeout=120))


def test_public_surface_keeps_all_that_the_release_had(release, today):
    broken = breaks(json.loads((release / "surface.json").read_text()), today)
    assert not broken, "\n".join([f"Programs written for {release.name} would break:", *broken])
