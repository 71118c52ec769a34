import pytest

import modfs
from modfs.files.location import Location, locate
from modfs.files.mounts import Mount
from modfs.files.tuning import is_remote, local_threads, threads_for
from modfs_conformance import faults
from modfs_memory import MemoryFileSystem


@pytest.fixture(params=["class", "instance"])
def store(request):
    """Make a location in a store that has some attributes, on its class or on its instance."""

    def make(**attributes):
        on_class = attributes if request.param == "class" else {}
        fs = type("Store", (MemoryFileSystem,), on_class)("tuned", "", None)
        for name in attributes.keys() - on_class.keys():
            setattr(fs, name, attributes[name])
        return Location(Mount(("tuned", ""), fs, None), "/", "tuned:///")

    return make


@pytest.mark.parametrize(
    ("attributes", "remote", "threads"),
    [
        ({}, False, local_threads()),
        ({"concurrency": 20}, True, 20),
        ({"is_remote": True}, True, 1),
        ({"is_remote": False, "concurrency": 20}, False, 20),
        ({"is_remote": False, "concurrency": 2}, False, local_threads()),
    ],
)
def test_a_store_is_remote_if_it_says_so_or_else_if_it_is_concurrent(
    store, attributes, remote, threads
):
    location = store(**attributes)
    assert location.fs.is_remote is is_remote(location) is remote
    assert threads_for(location) == threads


@pytest.mark.parametrize("own", [lambda *args: False, "origin", None])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_plugins_unrelated_attribute_of_that_name_is_kept_and_not_heeded(store, own, concurrency):
    location = store(is_remote=own, concurrency=concurrency)
    assert getattr(location.fs.is_remote, "__func__", location.fs.is_remote) is own
    assert is_remote(location) is (concurrency > 1)


def test_a_bucket_is_remote_at_any_concurrency_and_under_injected_faults():
    modfs.configure("gs://one-at-a-time", concurrency=1)
    with faults.inject("gs://one-at-a-time"):
        location = locate("gs://one-at-a-time")
    assert (is_remote(location), threads_for(location)) == (True, 1)
