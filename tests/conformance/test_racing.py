"""The helpers that make calls overlap raise no alarm of their own."""

import subprocess
import sys

# An audit hook cannot be removed, so this needs a process of its own.
PACED_UNDER_AN_AUDIT_HOOK = """
import sys, time
from modfs_conformance.checks.stores._racing import at_once, jostled, slow_motion

def pace(number):
    for _ in range(10):
        with (jostled, slow_motion)[number % 2]():
            pass

sys.addaudithook(lambda event, _: event == "sys.setprofile" and time.sleep(0.001))
at_once(4, pace)
"""


def test_threads_may_change_their_pace_at_the_same_moment():
    command = [sys.executable, "-c", PACED_UNDER_AN_AUDIT_HOOK]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
