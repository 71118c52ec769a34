import random
from types import SimpleNamespace

import pytest

from modfs.errors import InvalidArgument, Unavailable
from modfs_gcs.client import retry
from modfs_gcs.client.retry import Backoff, Transient
from modfs_gcs.options import Options


@pytest.fixture
def pauses(monkeypatch):
    """A clock that only sleeping moves."""
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(retry, "time", clock)
    return pauses


def fail(backoff, times, **details):
    for _ in range(times):
        backoff.wait(Transient("down", **details))


def test_pauses_double_with_jitter_up_to_a_limit(pauses):
    fail(Backoff(1, 1000, "gs://b/x"), 6)
    for pause, most in zip(pauses, [1, 2, 4, 8, 8, 8], strict=True):
        assert most / 2 <= pause <= most
    assert len(set(pauses[3:])) == 3


def test_retries_end_at_the_deadline(pauses):
    with pytest.raises(Unavailable, match=r"down; gave up after 20\.0 s"):
        fail(Backoff(1, 20, "gs://b/x"), 100)


def test_progress_renews_the_deadline(pauses):
    backoff = Backoff(1, 2, "gs://b/x")
    for _ in range(10):
        fail(backoff, 1)
        backoff.reset()
    assert sum(pauses) >= 5


def test_pause_that_the_service_asks_for_is_kept(pauses):
    fail(Backoff(1, 100, "gs://b/x"), 1, pause=30)
    assert pauses == [30]


def test_retry_leaves_a_seeded_programs_numbers_alone(pauses):
    state = random.getstate()
    fail(Backoff(1, 100, "gs://b/x"), 3)
    assert random.getstate() == state


@pytest.mark.parametrize("delay", [0, -1, float("nan"), float("inf")])
def test_senseless_delay_is_refused(delay):
    with pytest.raises(InvalidArgument, match="retry_delay"):
        Options(retry_delay=delay)
