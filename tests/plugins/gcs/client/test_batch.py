import pytest

import modfs
from modfs.files.location import locate
from modfs.threads import map_in_threads

KEYS = [f"tree/{number % 3}/é ?#{number}" for number in range(150)]


@pytest.fixture
def tree(site):
    map_in_threads(lambda key: modfs.write_bytes(site / key, b""), [*KEYS, "tree.txt"], 4)
    return site / "tree"


def test_rmtree_deletes_a_hundred_files_a_request(site, tree):
    with site.recording() as requests:
        modfs.rmtree(tree)
    assert site.keys() == ["tree.txt"]
    assert [request.method for request in requests if request.method != "GET"] == ["POST", "POST"]


@pytest.mark.parametrize("fault", [503, "reset", "lost-reply"])
def test_what_a_batch_did_not_confirm_is_deleted_singly(site, tree, fault):
    site.server.inject(fault, match="/batch/")
    with site.recording() as requests:
        modfs.rmtree(tree)
    assert site.keys() == ["tree.txt"]
    assert sum(request.method == "DELETE" for request in requests) in (50, 100)


def test_call_that_a_batch_refused_is_not_taken_for_done(site):
    site.server.create_bucket("locked", private=True)
    modfs.configure("gs://locked", concurrency=1)
    assert locate("gs://locked").fs.delete_many(KEYS[:3]) == KEYS[:3]


def test_server_takes_batches_from_googles_client(site):
    for key in "abc":
        site.put(key, b"x")
    with site.recording() as requests, site.google.client.batch():
        site.google.delete_blob("a")
        kept = site.google.blob("b")
        kept.content_type = "text/x-patched"
        kept.patch()
    assert (len(requests), site.keys()) == (1, ["b", "c"])
    assert site.google.get_blob("b").content_type == "text/x-patched"
